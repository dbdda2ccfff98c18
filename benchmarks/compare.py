"""Step time and memory of truezero, DeepSpeed, FSDP2 and a floor with no communication, on CPU ranks.

An engine's name may end in +auto (a memory budget of 4 GB), +fast and +compile. The workloads sft, dpo and grpo have
padded batches, whose rows +flat lays end to end, as trl's padding_free does.
Engines take turns, round after round, so that the ratios survive a noisy machine. Run nothing else meanwhile.
"""

import argparse
import ctypes
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ENGINES = ("floor", "deepspeed", "fsdp2", "truezero", "truezero+auto")
PADDED_WORKLOADS, ENGINES_FOR_PADDING = ("sft", "dpo", "grpo"), ("fsdp2", "fsdp2+flat", "truezero+fast")
WARM_UP_STEPS = 3
# glibc then keeps freed memory, as a GPU's allocator does. Otherwise page faults would be most of what is timed.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}


def peak_mib(action):
    """The heap's peak while `action` runs, plus this rank's share of shared memory."""
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = type("Info", (ctypes.Structure,), {"_fields_": [("counts", ctypes.c_size_t * 10)]})
    worker, peak = threading.Event(), [0]

    def watch():
        while not worker.wait(0.002):
            counts = libc.mallinfo2().counts
            peak[0] = max(peak[0], counts[4] + counts[7])  # Mapped blocks, and the rest in use.

    watcher = threading.Thread(target=watch)
    watcher.start()
    action()
    worker.set()
    watcher.join()
    rollup = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
    return peak[0] / 2**20 + int(rollup["Pss_Shmem"].split()[0]) / 2**10


def measure_on_this_rank(engine, workload, tokens, products, report):
    import contenders
    import torch
    import torch.distributed as dist
    import wide_products

    dist.init_process_group("gloo")
    work = contenders.WORKLOADS[workload]
    work = dataclasses.replace(work, tokens=int(tokens) or work.tokens)
    _kernels = wide_products.install() if products == "fp32" and work.dtype == torch.bfloat16 else None
    step = contenders.build_step(engine, work)
    steps = WARM_UP_STEPS + work.timed_steps + 1
    batches = contenders.load_batches(work, steps * work.accumulation)
    *windows, last = (batches[at : at + work.accumulation] for at in range(0, len(batches), work.accumulation))
    seconds = []
    for window in windows:
        dist.barrier()
        start = time.perf_counter()
        loss = step(window).item()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    memory = torch.tensor(peak_mib(lambda: step(last)) / dist.get_world_size())
    dist.all_reduce(memory)
    if dist.get_rank() == 0:
        typical = statistics.fmean if work.job else statistics.median  # Padded batches differ in size.
        row = {"seconds": typical(seconds[WARM_UP_STEPS:]), "mib": memory.item(), "loss": loss}
        Path(report).write_text(json.dumps(row))
    dist.destroy_process_group()


def measure(engine, workload, args):
    env = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", **KEEP_FREED_MEMORY}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        task = [engine, workload, str(args.tokens), "fp32" if args.wide_products else "native", str(report)]
        job = [f"--nproc-per-node={args.ranks}", __file__, "--as-rank", *task]
        done = subprocess.run(launcher + job, env=os.environ | env, capture_output=True, text=True)
        if not report.exists():
            sys.exit(f"{engine} failed on {workload}:\n{done.stderr[-3000:]}")
        return json.loads(report.read_text())


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    columns = 3 if len(results) == 3 else min(len(results), 2)
    shape = -(-len(results) // columns), columns
    figure = plt.figure(figsize=(5 * columns, 3 * shape[0]), layout="tight")
    for place, (workload, rows) in enumerate(results.items(), 1):
        names = sorted(rows, key=lambda name: ("+compile" in name, rows[name]["seconds"]), reverse=True)
        colours = ["tab:blue" if name.startswith("truezero") else "tab:gray" for name in names]
        panel = figure.add_subplot(*shape, place, title=workload, xlabel="seconds per step")
        panel.bar_label(panel.barh(names, [rows[name]["seconds"] for name in names], color=colours), fmt="%.3g")
        panel.margins(x=0.2)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["full", "accum", "lora", "bert"], help="or sft, dpo, grpo")
    parser.add_argument("--engines", nargs="+", help=f"by default {' '.join(ENGINES)}")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=0, help="tokens in a row, in place of the workload's")
    parser.add_argument("--wide-products", action="store_true", help="for a CPU without bf16: multiply in fp32")
    parser.add_argument("--chart", type=Path, help="write a bar chart here")
    parser.add_argument("--as-rank", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        measure_on_this_rank(*args.as_rank)
        return

    results = {}
    print("| Workload | Engine | s/step | Range | Ratio to the first | MiB/rank | Loss |\n" + "|---" * 7 + "|")
    for workload in args.workloads:
        engines = args.engines or (ENGINES_FOR_PADDING if workload in PADDED_WORKLOADS else ENGINES)
        rounds = [{engine: measure(engine, workload, args) for engine in engines} for _ in range(args.rounds)]
        rows = results[workload] = {
            engine: {key: statistics.median(each[engine][key] for each in rounds) for key in rounds[0][engine]}
            for engine in engines
        }
        for engine, row in rows.items():
            ratio = row["seconds"] / rows[engines[0]]["seconds"]
            times = [each[engine]["seconds"] for each in rounds]
            spread = f"{min(times):.3f} to {max(times):.3f}"
            cells = f"{row['seconds']:.3f} | {spread} | {ratio:.2f} | {row['mib']:.0f} | {row['loss']:.3f}"
            print(f"| {workload} | {engine} | {cells} |", flush=True)
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
