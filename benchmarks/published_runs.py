"""The cost model's error: FSDP2 on the simulator, beside runs that were measured on H100s.

    python benchmarks/published_runs.py

Each run is rebuilt from transformers' models with the published sizes. OPT stands in for MPT, since both have
LayerNorm, a plain MLP and no rotary embedding. The sources are:

- llm-foundry: github.com/mosaicml/llm-foundry, scripts/train/benchmarking/README.md, "H100 80GB BF16"
- fms-fsdp: pytorch.org/blog/maximizing-training, table 1
- torchtitan: github.com/pytorch/torchtitan, its performance.md, table 1, on H100s with 500 W and 2.4 TB/s
- gpu-check: docs/benchmarks.md, "One GPU"
"""

import itertools
import warnings
from typing import NamedTuple

import cost_model
import timeline
import timeline_engines
import torch
import transformers
from shapes import sizes_of
from timeline_engines import Job
from torch.utils.checkpoint import create_selective_checkpoint_contexts


class Run(NamedTuple):
    source: str
    model: str
    rows: int
    tokens: int
    recomputes: str
    # For each GPU.
    tokens_per_second: int
    ranks: int = 8
    link: float = 350e9


RUNS = [
    Run("gpu-check", "TinyLlama 1.1B", 4, 2048, "nothing", 41100, ranks=1),
    Run("llm-foundry", "MPT 7B", 6, 2048, "nothing", 10643),
    Run("llm-foundry", "MPT 7B", 16, 4096, "blocks", 8611),
    Run("fms-fsdp", "Llama 2 7B", 2, 4096, "nothing", 7500, ranks=96, link=100e9),
    Run("fms-fsdp", "Llama 2 70B", 2, 4096, "blocks", 800, ranks=96, link=100e9),
    Run("torchtitan", "Llama 3.1 8B", 2, 8192, "every other product", 5762),
    Run("llm-foundry", "MPT 7B", 8, 8192, "blocks", 6935),
    Run("llm-foundry", "MPT 7B", 2, 32768, "blocks", 3318),
    Run("llm-foundry", "MPT 7B", 1, 65536, "blocks", 1956),
]


def build(run):
    sizes = sizes_of(run.model) | {"max_position_embeddings": run.tokens, "use_cache": False}
    if run.model.startswith("MPT"):
        del sizes["num_key_value_heads"]
        config = transformers.OPTConfig(ffn_dim=sizes.pop("intermediate_size"), dropout=0.0, **sizes)
    else:
        config = transformers.LlamaConfig(**sizes)
    with torch.device("sim"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    if run.recomputes != "nothing":
        selective = {} if run.recomputes == "blocks" else {"context_fn": keep_attention_and_every_other_product}
        model.gradient_checkpointing_enable({"use_reentrant": False, **selective})
    return model.train()


def keep_attention_and_every_other_product():
    """torchtitan's selective checkpointing."""
    turns = {is_recompute: itertools.cycle([True, False]) for is_recompute in (False, True)}

    def keeps(context, operator, *args, **kwargs):
        if operator == torch.ops.aten.mm.default:
            return next(turns[context.is_recompute])
        return operator == torch.ops.aten._flash_attention_forward.default

    return create_selective_checkpoint_contexts(keeps)


def tokens_per_second(run):
    """It makes this process a simulated rank for good."""
    if reason := cost_model.start_simulator(None, run.ranks, run.link):
        raise SystemExit(reason)
    import simulator

    warnings.simplefilter("ignore")
    step = timeline_engines.fsdp2(build(run), Job(ranks=run.ranks), ["bf16"])
    ids = torch.empty(run.rows, run.tokens, dtype=torch.int64, device="sim")
    simulator.use_card(1e12)  # Only time is compared, and the real runs had losses that need less memory.
    return run.rows * run.tokens / cost_model.simulated_seconds(lambda: step(ids), steps=1)


def table():
    """For each run: what it is, its measured and simulated tokens a second on each GPU, and their ratio."""
    rows = []
    for run in RUNS:
        speed, batch = timeline.alone(tokens_per_second, run), f"{run.rows} \N{MULTIPLICATION SIGN} {run.tokens:,}"
        speeds = f"{run.tokens_per_second:,}", f"{speed:,.0f}", f"{speed / run.tokens_per_second:.2f}"
        rows.append([run.source, run.model, str(run.ranks), batch, run.recomputes.capitalize(), *speeds])
        print(*rows[-1], sep=" | ", flush=True)
    return rows


if __name__ == "__main__":
    print("Source | Model | GPUs | Batch | Recomputes | Measured | Simulated | Ratio")
    table()
