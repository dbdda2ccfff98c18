"""SIMULATED: a training step of a full-size Llama on H100s, for several engines. No GPU is involved.

    python benchmarks/timeline.py 8b-node --engines floor fsdp2 truezero

Every engine gets bf16 weights, fp32 masters, gradient checkpointing, a fused AdamW and clipping. `floor` computes the
same step with no communication, and updates 1/N of the weights; `floor+keep` also recomputes nothing. With `+bf16`
gradients travel and are summed in bf16. `+auto` gives truezero a memory budget of 72 GB. The Muon and ZeRO++ jobs are
for truezero alone.

`step ms` assumes a host that is never late, and repeats exactly. `with host` is the step when the host takes as long as
this machine's CPU does, and `host ms` that time; both are noisy, and the least of three. From the first step on, `peak
GB` counts tensors, and `reserved GB` the allocator's cache too. `fits` is 0 if the card would have run out of memory,
and `retries` is how often a step had to free the cache. `rounds` counts collectives between hosts, for at most 8 ranks.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import cost_model
import timeline_engines
import torch
from timeline_engines import Job

JOBS = {
    "8b-node": Job(),
    "8b-short": Job(tokens=1024),
    "8b-lora": Job(tokens=2048, lora=True),
    "8b-stage2": Job(stage=2, tokens=2048, accumulation=4),
    "8b-pcie": Job(link=20e9, accumulation=4),
    "1b-stage1": Job(width=2048, inner=8192, depth=16, stage=1),
    "8b-long": Job(tokens=32768),
    "70b-cluster": Job(width=8192, inner=28672, depth=80, ranks=64, link=150e9),
    "8b-muon": Job(muon=True),
    "8b-zeropp": Job(link=20e9, accumulation=4, zeropp=True),
}
# Only truezero+auto fits these.
LONG_JOBS = {"8b-256k": Job(tokens=1 << 18), "8b-4m": Job(tokens=1 << 22, sequence=8)}
COUNTS = {"kernels": "kernels", "collectives": "collectives", "host waits": "host waits", "rounds": "host collectives"}


def play(job, name, with_host=False):
    """One row of the table. It makes this process a simulated rank for good."""
    if reason := cost_model.start_simulator(None, job.ranks, job.link):
        raise SystemExit(reason)
    import simulator

    os.environ["TRUEZERO_LOG_LEVEL"] = "error"
    engine, *options = name.split("+")
    step = timeline_engines.ENGINES[engine](timeline_engines.build(job), job, options)
    # This drops the holes that building the whole model has left. The floor, which keeps it whole, gets room for that.
    simulator.use_card(1e12 if engine == "floor" else simulator.H100, enforce=False)
    ids = torch.empty(1, job.tokens, dtype=torch.int64, device="sim")

    def run(count):
        """What each of `count` steps counted and took."""
        before = readings()
        for _ in range(count):
            step(ids)
        torch.accelerator.synchronize()
        each = {key: (value - before.get(key, 0)) / count for key, value in readings().items()}
        each["host waits"] -= 1 / count
        return each

    def readings():
        retries = torch.accelerator.memory_stats()["num_alloc_retries"]
        return simulator.counts() | dict(zip(("step", "host"), torch.ops.sim.seconds(), strict=False), retries=retries)

    peaks = follow_peaks()
    is_long = job.tokens // job.sequence > 1 << 16  # Steps are slow to play, and a budget has little to choose.
    run(2 if is_long else 4)
    each = run(1 if is_long else 2)
    row = {
        "step ms": 1e3 * each["step"],
        **peaks(),
        "fits": fits(peaks()["reserved GB"]),
        "sent GB": each.get("bytes sent", 0) / 1e9,
        **{title: each.get(key, 0) for title, key in COUNTS.items()},
        "retries": each["retries"],
        "races": len(simulator.faults()),
    }
    if with_host:
        torch.ops.sim.time_host(True)
        each = min((run(1) for _ in range(1 if is_long else 3)), key=lambda each: each["host"])
        row |= {"with host": 1e3 * each["step"], "host ms": 1e3 * each["host"]}
    return row


def fits(reserved_gb):
    """Whether the context and NCCL leave that much for torch's allocator."""
    free = torch.accelerator.get_memory_info()[0]
    return free > 0 and reserved_gb <= (free + torch.accelerator.memory_reserved()) / 1e9


def follow_peaks():
    """A function that gives the peaks since this call. A budget resets torch's own whenever it measures."""
    accelerator, reset = torch.accelerator, torch.accelerator.reset_peak_memory_stats
    readers = {"peak GB": accelerator.max_memory_allocated, "reserved GB": accelerator.max_memory_reserved}
    peaks = dict.fromkeys(readers, 0)

    def update():
        peaks.update({name: max(peaks[name], read() / 1e9) for name, read in readers.items()})
        return peaks

    accelerator.reset_peak_memory_stats = lambda *args: (update(), reset(*args))[1]
    return update


def alone(function, *args):
    """Call `function` in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def compare(jobs, engines, with_host=False):
    """Print and return the rows, by job and engine."""
    print("SIMULATED.")
    results = {}
    for title in jobs:
        job, rows = (JOBS | LONG_JOBS)[title], results.setdefault(title, {})
        for name in (name for name in engines if name.startswith("truezero") or not (job.muon or job.zeropp)):
            row = rows[name] = alone(play, job, name, with_host)
            if len(rows) == 1:
                print(f"\n{title:14}", *(f"{column:>11}" for column in row))
            print(f"{name:14}", *(f"{value:11.{int('GB' in key)}f}" for key, value in row.items()), flush=True)
    return results


def chart(results, path):
    """Each engine's speed as a multiple of the first engine's."""
    import matplotlib.pyplot as plt

    jobs = {job: rows for job, rows in results.items() if len(rows) == max(map(len, results.values()))}
    engines = list(next(iter(jobs.values())))
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "timeline"}):
        figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
        for at, engine in enumerate(engines):
            speeds = [rows[engines[0]]["step ms"] / rows[engine]["step ms"] for rows in jobs.values()]
            places = [index + 0.8 * ((at + 0.5) / len(engines) - 0.5) for index in range(len(jobs))]
            axes.bar_label(axes.bar(places, speeds, 0.8 / len(engines), label=engine), fmt="%.2f", fontsize=7)
        axes.set_xticks(range(len(jobs)), jobs)
        axes.set(title="Simulated H100s", ylabel=f"Speed, with {engines[0]} as 1")
        axes.legend()
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS | LONG_JOBS))
    parser.add_argument("--engines", nargs="+", default=["fsdp2+bf16", "truezero", "truezero+auto"])
    parser.add_argument("--chart", metavar="FILE.svg", help="draw the speeds too; needs matplotlib")
    args = parser.parse_args()
    engines = {name.split("+")[0] for name in args.engines}
    if unknown := sorted((set(args.jobs) - (JOBS | LONG_JOBS).keys()) | (engines - timeline_engines.ENGINES.keys())):
        parser.error(f"there is no job or engine called {unknown[0]}")
    results = compare(args.jobs, args.engines, with_host=True)
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()
