"""SIMULATED: a training step of a full-size Llama on H100s, for several engines. No GPU is involved.

    python benchmarks/timeline.py 8b-node --engines floor fsdp2 truezero

Every engine gets bf16 weights, fp32 masters, gradient checkpointing, a fused AdamW and clipping. `floor` computes the
same step with no communication, and updates 1/N of the weights. With `+bf16` gradients travel and are summed in bf16.
`+auto` gives truezero a memory budget of 72 GB. The Muon and ZeRO++ jobs are for truezero alone.

`step ms` assumes a host that is never late, and repeats exactly. `with host` is the step when the host takes as long as
this machine's CPU does, which is `host ms`; both are noisy. `peak GB` counts tensors, and `reserved` the allocator's
cache too. `retries` is how often a step had to free that cache. `rounds` counts collectives between hosts, for
at most 8 ranks.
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
_TIMED_STEPS = 2


def play(job, name):
    """One row of the table. It makes this process a simulated rank for good."""
    if reason := cost_model.start_simulator(None, job.ranks, job.link):
        raise SystemExit(reason)
    import simulator

    os.environ["TRUEZERO_LOG_LEVEL"] = "error"
    engine, *options = name.split("+")
    step = timeline_engines.ENGINES[engine](timeline_engines.build(job), job, options)
    simulator.use_card(enforce=False)  # A real job never holds the whole model, so drop the holes that it left.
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

    run(4 if "auto" in options else 2)
    torch.accelerator.reset_peak_memory_stats()
    each = run(_TIMED_STEPS)
    peak, reserved = torch.accelerator.max_memory_allocated(), torch.accelerator.max_memory_reserved()
    torch.ops.sim.time_host(True)
    with_host = run(1)
    return {
        "step ms": 1e3 * each["step"],
        "with host": 1e3 * with_host["step"],
        "host ms": 1e3 * with_host["host"],
        "peak GB": peak / 1e9,
        "reserved GB": reserved / 1e9,
        "sent GB": each.get("bytes sent", 0) / 1e9,
        **{title: each.get(key, 0) for title, key in COUNTS.items()},
        "retries": each["retries"],
        "races": len(simulator.faults()),
    }


def alone(function, *args):
    """Call `function` in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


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
    if unknown := sorted(
        (set(args.jobs) - (jobs := JOBS | LONG_JOBS).keys()) | (engines - timeline_engines.ENGINES.keys())
    ):
        parser.error(f"there is no job or engine called {unknown[0]}")
    print("SIMULATED.")
    results = {}
    for job in args.jobs:
        is_ours = jobs[job].muon or jobs[job].zeropp
        rows = results[job] = {}
        for name in (name for name in args.engines if name.startswith("truezero") or not is_ours):
            row = rows[name] = alone(play, jobs[job], name)
            if len(rows) == 1:
                print(f"\n{job:14}", *(f"{title:>11}" for title in row))
            print(f"{name:14}", *(f"{value:11.{int('GB' in title)}f}" for title, value in row.items()), flush=True)
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()
