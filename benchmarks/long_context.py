"""Peak memory against sequence length, with and without the long-sequence settings.

    python benchmarks/long_context.py --chart docs/images/long-context.svg

MEASURED on CPU: SmolLM2-135M in fp32 with LoRA and gradient checkpointing, on one rank with two threads. Each run is a
process of its own, and its memory is that process's peak resident size, Python and torch included.
SIMULATED for 8 H100s: `timeline.py`'s Llama 8B, plain and with a memory budget of 72 GB.
"""

import argparse
import multiprocessing
import os
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import peft
import timeline
import torch
import transformers
from timeline_engines import Job

import truezero

# On CPU each of the settings makes glibc return freed memory. `offload_activations` does nothing else there.
ON_CPU = {
    "plain": {},
    "plain, freed memory returned": {"offload_activations": True},
    "chunked_loss, tiled_mlp": {"chunked_loss": True, "tiled_mlp": True},
}
# Peak GB by tokens, as last measured. `simulated_figures.py` draws these beside new simulated figures.
LAST_MEASURED = {
    "plain": {1024: 3.44, 4096: 8.1, 8192: 13.99},
    "plain, freed memory returned": {1024: 2.44, 4096: 4.46, 8192: 7.18},
    "chunked_loss, tiled_mlp": {1024: 1.99, 4096: 2.57, 8192: 2.92},
}
# By name: the engine, the ranks that share a sequence, and the lengths as powers of two.
SIMULATED = {
    "plain": ("truezero", 1, (13, 14, 15)),
    "memory_budget": ("truezero+auto", 1, (15, 17, 19)),
    "memory_budget, sequence_parallel 8": ("truezero+auto", 8, (18, 20, 22)),
}


def on_cpu(tokens, settings, steps):
    """Peak GB, and the seconds of the fastest step."""
    torch.set_num_threads(2)
    os.environ["TRUEZERO_LOG_LEVEL"] = "error"
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M", dtype=torch.float32, use_cache=False
    )
    with warnings.catch_warnings(action="ignore"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    config = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}, "truezero": settings}
    engine, seconds = truezero.initialize(model=model, config=config)[0], []
    for _ in range(steps):
        start, ids = time.perf_counter(), torch.randint(model.config.vocab_size, (1, tokens))
        loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        seconds.append(time.perf_counter() - start)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, min(seconds), loss.item()


def alone(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def simulate():
    """The rows of `timeline.play`, by settings and tokens."""
    results = {name: {} for name in SIMULATED}
    for name, (engine, sequence, powers) in SIMULATED.items():
        for tokens in (1 << power for power in powers):
            row = results[name][tokens] = timeline.alone(timeline.play, Job(tokens=tokens, sequence=sequence), engine)
            figures = f"{row['peak GB']:6.1f} GB {row['step ms'] / 1e3:8.1f} s"
            print(f"SIMULATED {tokens:9,} {name:36} {figures}", "" if row["fits"] else "out of memory", flush=True)
    return results


def chart(measured, simulated, path):
    import matplotlib.pyplot as plt

    peaks = {name: {tokens: row["peak GB"] for tokens, row in rows.items()} for name, rows in simulated.items()}
    panels = {"SmolLM2-135M, measured on CPU": measured, "Llama 8B, simulated on 8 H100s": peaks}
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "long"}):
        figure, all_axes = plt.subplots(1, len(panels), figsize=(9, 3.4), layout="constrained", squeeze=False)
        for axes, (title, lines) in zip(all_axes[0], panels.items(), strict=True):
            for name, points in lines.items():
                axes.plot(list(points), list(points.values()), marker="o", label=name)
            axes.set_xscale("log", base=2)
            axes.set(title=title, xlabel="Tokens in the sequence", ylabel="Peak GB on a rank", ylim=(0, None))
            axes.legend(fontsize=8)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="*", default=[1024, 4096, 8192], help="the lengths on CPU")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--no-simulation", action="store_true")
    parser.add_argument("--chart", metavar="FILE.svg", help="needs matplotlib")
    args = parser.parse_args()
    measured = {name: {} for name in ON_CPU}
    for tokens in args.tokens:
        for name, settings in ON_CPU.items():
            measured[name][tokens], seconds, loss = peak, *_ = alone(on_cpu, tokens, settings, args.steps)
            print(f"MEASURED  {tokens:9,} {name:36} {peak:6.2f} GB {seconds:8.1f} s  loss {loss:.5f}", flush=True)
    simulated = {} if args.no_simulation else simulate()
    if args.chart:
        chart(measured, simulated, args.chart)


if __name__ == "__main__":
    main()
