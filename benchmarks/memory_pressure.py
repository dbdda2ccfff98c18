"""SIMULATED: whether a 90% memory budget survives the caching allocator, on batches of varying length.

    python benchmarks/memory_pressure.py [JOB ...] [--seeds 10] [--steps 100] [--plain-segments]

Each seed trains one rank of a stage-3 job with gradient checkpointing, on a card that enforces its capacity. The status
is 0 only if the budget causes no out-of-memory error in any seed, and if each job keeps 90% of the time that its
budget saves on a card with no fragmentation. The runs that it compares with are kept few:

- Without a budget, a seed is run only if it has run out of memory with one.
- The time without a budget follows from the length alone, so it is interpolated between five lengths.
- With no fragmentation, only the first `--references` seeds are run. The others are held to the share that those save.

The simulator's cost is per kernel, so every `--fold` layers become one, with that many times the heads and the MLP's
width. Weights, arithmetic and most activations keep their total size, and come in larger blocks. A folded model can
miss an out-of-memory error that the real one has, so also run a few seeds with `--fold 1`.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import warnings
from typing import NamedTuple

import cost_model
import numpy as np
import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import simulator
import truezero

LEAST_KEPT = 0.9


class Job(NamedTuple):
    card: float
    ranks: int
    link: float  # Bytes a second.
    # Width, the MLP's width and depth.
    model: tuple[int, int, int]
    lora: bool
    rows: int
    lengths: tuple[int, int]


LLAMA_8B, LLAMA_1B = (4096, 14336, 32), (2048, 8192, 16)
JOBS = {
    "80gb-full": Job(simulator.H100, 8, 350e9, LLAMA_8B, False, 4, (1400, 2048)),
    "80gb-lora": Job(simulator.H100, 8, 350e9, LLAMA_8B, True, 4, (1400, 2048)),
    "24gb-full": Job(simulator.RTX_4090, 4, 20e9, LLAMA_1B, False, 4, (700, 1024)),
    "24gb-lora": Job(simulator.RTX_4090, 4, 20e9, LLAMA_8B, True, 2, (700, 1024)),
}


class Run(NamedTuple):
    # Of each step that was finished.
    seconds: list[float]
    is_out_of_memory: bool
    retries: int


def build(job, fold):
    width, inner, depth = job.model
    sizes = {"hidden_size": width, "intermediate_size": inner * fold, "num_hidden_layers": depth // fold}
    heads = {"num_attention_heads": width // 128 * fold, "num_key_value_heads": width // 512 * fold, "head_dim": 128}
    with torch.device("sim"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, vocab_size=128256, use_cache=False))
    with warnings.catch_warnings(action="ignore"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model.train()


def train(job, fold, lengths, *, budget, fragmentation=True):
    """Makes this process a simulated rank for good."""
    if reason := cost_model.start_simulator(None, job.ranks, job.link):
        raise SystemExit(reason)
    config = {"gradient_clipping": 1.0, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    config |= {"train_micro_batch_size_per_gpu": job.rows, "truezero": {"memory_budget": "90%"} if budget else {}}
    # The whole fp32 model is built on the card, where a real job would load shards. So only training is held to it.
    simulator.use_card(job.card, fragmentation, enforce=False)
    model = build(job, fold)
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], fused=True)
    engine = truezero.initialize(model=model, optimizer=optimizer, config=config)[0]
    simulator.use_card(job.card, fragmentation)
    clock = [torch.ops.sim.seconds()[0]]
    try:
        for length in lengths:
            ids = torch.empty(job.rows, length, dtype=torch.int64, device="sim")
            engine.backward(engine(input_ids=ids, labels=ids).loss)
            engine.step()
            torch.accelerator.synchronize()
            clock.append(torch.ops.sim.seconds()[0])
    except RuntimeError as error:  # From torch, from NCCL, or passed on by the engine.
        if "out of memory" not in str(error):
            raise
    retries = torch.accelerator.memory_stats()["num_alloc_retries"]
    return Run(np.diff(clock).tolist(), len(clock) <= len(lengths), retries)


def check(name, args, pool):
    """Prints the job's row, and returns whether it passes."""
    job = JOBS[name]

    def start(lengths, **options):
        return pool.apply_async(train, (job, args.fold, lengths), options)

    batches = [
        random.Random(seed).choices(range(job.lengths[0], job.lengths[1] + 1), k=args.steps)
        for seed in range(args.seeds)
    ]
    samples = np.linspace(*job.lengths, 5).astype(int).tolist()
    plain = start(samples[:3] + samples, budget=False, fragmentation=False)  # After three steps to warm up.
    ideal = [start(lengths, budget=True, fragmentation=False) for lengths in batches[: args.references]]
    runs = [each.get() for each in [start(lengths, budget=True) for lengths in batches]]
    failed = [seed for seed, run in enumerate(runs) if run.is_out_of_memory]
    caused = [seed for seed in failed if not start(batches[seed], budget=False).get().is_out_of_memory]

    if plain.get().is_out_of_memory:
        sys.exit(f"{name} does not fit without a budget, so there is nothing to compare with.")

    def saved(run, lengths):
        """The share of the plain config's time."""
        if not run.seconds:
            return 0.0
        return 1 - sum(run.seconds) / np.interp(lengths[: len(run.seconds)], samples, plain.get().seconds[3:]).sum()

    best = [saved(each.get(), lengths) for each, lengths in zip(ideal, batches, strict=False)]
    best += [statistics.fmean(best)] * (args.seeds - len(best))
    gains = list(map(saved, runs, batches))
    kept = sum(gains) / sum(best)
    steps = ", ".join(f"seed {seed} at step {len(runs[seed].seconds) + 1}" for seed in caused)
    print(
        f"| {name} | {len(caused)} of {args.seeds}{f' ({steps})' * bool(caused)} | {sum(run.retries for run in runs)} "
        f"| {statistics.fmean(gains):.1%} | {statistics.fmean(best):.1%} | {kept:.0%} |",
        flush=True,
    )
    return not caused and min(best) > 0 and kept >= LEAST_KEPT


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--references", type=int, default=2, help="how many seeds also run with no fragmentation")
    parser.add_argument("--fold", type=int, default=4, choices=(1, 2, 4, 8), help="1 is the real model")
    parser.add_argument("--plain-segments", action="store_true", help="no expandable segments, as beside vLLM")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    if unknown := sorted(set(args.jobs) - JOBS.keys()):
        parser.error(f"there is no job called {unknown[0]}")
    if min(args.seeds, args.steps, args.references, args.processes) < 1:
        parser.error("every count must be at least 1")
    os.environ.setdefault("TRUEZERO_LOG_LEVEL", "error")
    if args.plain_segments:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    print(
        "SIMULATED.\n\n| Job | Out of memory | Retries | Time saved | With no fragmentation | Kept |\n"
        + "|---" * 6
        + "|"
    )
    with multiprocessing.get_context("fork").Pool(args.processes, maxtasksperchild=1) as pool:
        passed = [check(name, args, pool) for name in args.jobs]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
