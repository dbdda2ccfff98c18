"""SIMULATED: SFT, DPO and GRPO of Llama 8B on 8 H100s, with real lengths. No GPU is involved.

    python benchmarks/timeline_padded.py sft --engines fsdp2 fsdp2+flat truezero+compact+balance+auto

Each step draws a batch for all ranks, and plays the one that the engine takes longest for. `+flat` lays its rows end to
end, with variable-length attention. `+compact` is remove_padding with share_prefixes, and `+auto` a budget of 72 GB.
`+balance` plays the rows that balance_tokens' planner gives the busiest rank, and the head of the rank with the most
labels. The planning and the rows' journey are not played. Every engine scores only labelled tokens, as trl does.
"""

import argparse
import os
from unittest import mock

import cost_model
import numpy as np
import padded_jobs
import timeline
import timeline_engines
import torch
from timeline_engines import Job
from torch import nn
from torch.nn.attention.varlen import varlen_attn

from truezero.transforms.balance.planner import Costs, Row, plan_rows
from truezero.transforms.tokens.inputs import HostBatch
from truezero.transforms.tokens.kernels import upload

# The job, and its longest row.
JOBS = {"sft": (Job(), 4096), "dpo": (Job(lora=True), 1024), "grpo": (Job(lora=True), 4096)}
ENGINES = ["fsdp2", "fsdp2+flat", "truezero+compact", "truezero+compact+balance", "truezero+compact+balance+auto"]
_ROWS, _TIMED_STEPS = 8, 8


class Scorer(nn.Module):
    """A hollow device has no values to select by, so the host says which tokens have labels."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, scored, **inputs):
        hidden = self.model.get_decoder()(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        logits = self.model.get_output_embeddings()(hidden.index_select(0, scored)).float()
        return nn.functional.cross_entropy(logits, torch.zeros_like(scored))


def slowest(batches, job, options):
    """The ids and the mask of the slowest of the ranks' `batches`, and the number of its labels."""
    ids, real = ([batch[name].numpy() for batch in batches] for name in ("input_ids", "attention_mask"))
    labels = [int((batch["labels"] != padded_jobs.NO_LABEL).sum()) for batch in batches]
    is_padded = not {"flat", "compact"} & set(options)
    rows = [
        [Row(int(mask.argmax()), row if is_padded else row[mask != 0]) for row, mask in zip(*each, strict=True)]
        for each in zip(ids, real, strict=True)
    ]
    plan = plan_rows(rows, Costs(12 * job.width, "compact" in options), [0] * job.ranks)
    if "balance" not in options:
        rank = np.argmax(plan.home_loads)
        return ids[rank], real[rank], labels[rank]
    guests = [np.equal(hosts, np.argmax(plan.loads)) for hosts in plan.hosts]
    width = max(each.shape[1] for each, chosen in zip(ids, guests, strict=True) if chosen.any())

    def hosted(arrays):
        parts = (array[chosen] for array, chosen in zip(arrays, guests, strict=True) if chosen.any())
        return np.concatenate([np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])

    return hosted(ids), hosted(real), max(labels)


def inputs_of(ids, real, labels, options):
    device = torch.device("sim")
    inputs = {"input_ids": ids, "attention_mask": real}
    if "flat" in options:
        bounds = np.cumsum([0, *real.sum(1)], dtype=np.int32)
        inputs = {"input_ids": ids[real != 0][None], "position_ids": (real.cumsum(1) - 1)[real != 0][None]}
        inputs |= {"cu_seq_lens_q": bounds}
    longest = {"max_length_q": int(real.sum(1).max())} if "flat" in options else {}
    return {name: upload(each, device) for name, each in (inputs | {"scored": np.arange(labels)}).items()} | longest


def attend_flat(module, query, key, value, mask, *, cu_seq_lens_q, max_length_q, **kwargs):
    tensors = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    sizes = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
    return varlen_attn(*tensors, *sizes, window_size=(-1, 0), enable_gqa=True).unsqueeze(0), None


def play(name, engine_name):
    """The mean step in ms, and the peak in GB. It makes this process a simulated rank for good."""
    (job, longest), (engine, *options) = JOBS[name], engine_name.split("+")
    if reason := cost_model.start_simulator(None, job.ranks, job.link):
        raise SystemExit(reason)
    import transformers

    import simulator

    os.environ["TRUEZERO_LOG_LEVEL"] = "warning"
    text, played = torch.randint(3, 1 << 16, (1 << 20,), generator=torch.Generator().manual_seed(0)), []
    for step in range(_TIMED_STEPS):
        seeds = (f"{rank} {step}" for rank in range(job.ranks))
        batches = [padded_jobs.make_batch(padded_jobs.JOBS[name], text, _ROWS, longest, seed, 1) for seed in seeds]
        played.append(slowest(batches, job, options))

    def read(inputs, **_):
        inputs.real.cpu()  # The wait is real, though nothing arrives.
        return HostBatch(running[1] != 0, running[0], None, None, None)

    # Plain functions, since a mock would keep the tensors of its calls alive.
    mock.patch("truezero.transforms.tokens.inputs.DecoderInputs.read", read).start()
    mock.patch("truezero.transforms.tokens.kernels.has_varlen_kernel", lambda *_: True).start()
    mock.patch("truezero.transforms.base.proof.Proof.check", lambda *_: None).start()
    mock.patch("timeline_engines.loss_of", lambda model, inputs: model(**inputs)).start()
    if "flat" in options:
        transformers.AttentionInterface.register("sdpa", attend_flat)
    if "compact" in options:  # It recognises the mask that the model makes, which `start_simulator` has taken away.
        transformers.AttentionMaskInterface.register("sdpa", transformers.masking_utils.sdpa_mask)
        mock.patch("transformers.masking_utils._ignore_causal_mask_sdpa", lambda *_, **__: False).start()
    model = Scorer(timeline_engines.build(job))
    step = timeline_engines.ENGINES[engine](model, job, [*options, "bf16"] if engine == "fsdp2" else options)
    simulator.use_card(enforce=False)
    for batches in (played[: 4 if "auto" in options else 2], played):
        torch.accelerator.synchronize()
        torch.accelerator.reset_peak_memory_stats()
        start = torch.ops.sim.seconds()[0]
        for running in batches:
            step(inputs_of(*running, options))
    torch.accelerator.synchronize()
    return 1e3 * (torch.ops.sim.seconds()[0] - start) / _TIMED_STEPS, torch.accelerator.max_memory_allocated() / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--engines", nargs="+", default=ENGINES)
    args = parser.parse_args()
    if unknown := sorted(set(args.jobs) - JOBS.keys()):
        parser.error(f"there is no job called {unknown[0]}")
    print("SIMULATED.")
    for job in args.jobs:
        print(f"\n{job:30} {'step ms':>8} {'peak GB':>8}")
        for engine in args.engines:
            print("{:30} {:8.0f} {:8.1f}".format(engine, *timeline.alone(play, job, engine)), flush=True)


if __name__ == "__main__":
    main()
