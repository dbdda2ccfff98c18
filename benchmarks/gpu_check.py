"""Checks truezero on this machine's GPUs, with no network: results, memory and speed, beside FSDP2.

The parts run in the order below, the most telling first, and each stops itself after --minutes. Every run of a part has
a process of its own, so a failure stops no other. The status is 0 only if every part that was asked for has passed.
Speeds are only reported.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("hjson", "numpy", "psutil", "pydantic", "rich", "safetensors", "torch", "transformers", "typer", "xxhash")


class Part(NamedTuple):
    """`function` names one in `gpu_runs.py`, which is called with each of `runs` and gives a dict of figures.

    Speeds are compared with the first run's. With no function, the runs are back ends for the cases in tests/device.
    """

    about: str
    function: str | None
    runs: tuple[str, ...]
    needs: tuple[str, ...] = ()


ON_REAL_LENGTHS = ("fsdp2", "fsdp2+flat", "truezero", "truezero+fast", "truezero+fast+balanced")
PARTS = {
    "node": Part(
        "Llama 8B as one rank of eight, on 4 rows of 1,400 to 2,048 tokens, with and without a budget of 90%",
        "node",
        ("fsdp2", "truezero", "truezero+budget"),
    ),
    "ranks": Part(
        "The quick cases of tests/device, on up to four ranks that share a card", None, ("gloo",), ("pytest",)
    ),
    "nccl": Part("The same cases on NCCL, with a card for each rank", None, ("nccl",), ("pytest",)),
    "varlen": Part(
        "Gradients without padding and with shared prompts, on the variable-length kernel, against the padded batch's",
        "varlen",
        ("causal", "window", "compiled"),
    ),
    "sft": Part("SFT of Llama 8B as one rank of eight, on 8 rows of real lengths", "sft", ON_REAL_LENGTHS),
    "dpo": Part("The same for DPO, with LoRA", "dpo", ON_REAL_LENGTHS),
    "grpo": Part("The same for GRPO, with LoRA", "grpo", ON_REAL_LENGTHS),
    "experts": Part(
        "24 layers of Qwen3-30B-A3B as one rank of eight, on 4,096 tokens",
        "experts",
        ("fsdp2", "truezero+experts", "truezero+experts+budget"),
    ),
    "long": Part(
        "Llama 8B as one rank of eight, on 65,536 tokens, under a budget and with offloaded activations",
        "long_sequence",
        ("truezero+budget", "truezero+offload"),
    ),
    "transport": Part(
        "Llama 8B as one rank of eight on a link of 20 GB/s, where gradients must switch to 16 bits",
        "transport",
        ("fsdp2", "truezero+fp32", "truezero"),
    ),
    "1B": Part(
        "A 1.1B Llama on a single NCCL rank, also with weights and optimizer on the host",
        "single_rank",
        ("fsdp2", "plain", "truezero", "fsdp2+host", "truezero+host"),
    ),
    "7B": Part("Llama 2 7B with zero.Init, LoRA, checkpointing and compilation", "compiled_lora", ("truezero",)),
    "qlora": Part(
        "QLoRA of Llama 8B on a single NCCL rank, against the unsharded model, also with its weights on the host",
        "qlora",
        ("plain", "truezero", "truezero+budget", "truezero+host"),
        ("bitsandbytes", "peft"),
    ),
    "70B": Part(
        "QLoRA of Llama 2 70B as one rank of two, on 2,048 tokens, which must fit 40 GB",
        "large_qlora",
        ("truezero",),
        ("bitsandbytes", "peft"),
    ),
    "costs": Part("The constants of the simulator's cost model", "costs", ("device",)),
    "variants": Part("The slow variants of tests/device", None, ("gloo+slow", "nccl+slow"), ("pytest",)),
}
# Relative. Later steps magnify the rounding of 16 bits, so only the first few are compared.
TOLERANCES, COMPARED_STEPS = {"losses": 0.02, "norms": 0.05}, 4


def how_to_install(packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return f"Packages are missing. Run: {sys.executable} -m pip install {' '.join(missing)}" if missing else None


def describe_machine():
    import torch

    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    torch.ones(1, device="cuda" if cards else "cpu", requires_grad=True).backward()
    return {"python": sys.version.split()[0], "torch": torch.__version__, "cuda": torch.version.cuda, "gpus": cards}


def measure(function, name, dry_run):
    import gpu_runs
    import gpu_training

    return getattr(gpu_runs, function)(name, gpu_training.Machine.start(dry_run))


def answer(connection, function, arguments):
    """A run's whole process."""
    os.setpgid(0, 0)
    try:
        connection.send(function(*arguments))
    except Exception as error:
        traceback.print_exc()
        connection.send({"error": f"{type(error).__name__}: {error}"[:2000]})


class Runner:
    """Starts the processes. Each method gives a run's figures, among which "error" marks a failure."""

    def __init__(self, dry_run):
        self._dry_run = dry_run
        paths = filter(None, (ROOT / "src", ROOT / "benchmarks", os.environ.get("PYTHONPATH")))
        os.environ.update(PYTHONPATH=os.pathsep.join(map(str, paths)), HF_HUB_OFFLINE="1")
        os.environ.update({"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""} if dry_run else {})
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        # Imports take longer than many runs, so one server does them. With this, they leave CUDA unstarted.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        sys.path.insert(0, str(ROOT / "src"))
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["gpu_runs"])

    def describe(self):
        with contextlib.suppress(EOFError, OSError):
            if "error" not in (machine := self._call(describe_machine, (), 120)):
                return machine
        self._context = multiprocessing.get_context("spawn")  # Some import has started CUDA, which survives no fork.
        return self._call(describe_machine, (), 120)

    def run(self, part, name, seconds):
        if seconds < 1:
            return {"error": "No time was left. Raise --minutes."}
        if part.function is None:
            return self._cases(name, seconds)
        return self._call(measure, (part.function, name, self._dry_run), seconds)

    def _call(self, function, arguments, seconds):
        ours, theirs = self._context.Pipe()
        child = self._context.Process(target=answer, args=(theirs, function, arguments))
        child.start()
        theirs.close()
        try:
            if not ours.poll(seconds):
                return {"error": "Ran out of time. Raise --minutes."}
            child.join(5)
            return ours.recv()
        except EOFError:
            return {"error": f"Crashed with status {child.exitcode}."}
        finally:
            end_group(child.pid)
            child.kill()
            child.join()

    def _cases(self, name, seconds):
        backend, _, slow = name.partition("+")
        chosen = {"TRUEZERO_TEST_DEVICE": "cpu" if self._dry_run else "cuda", "TRUEZERO_TEST_BACKEND": backend}
        chosen |= {"TRUEZERO_TEST_STRIDE": "20" if slow else "4"} if self._dry_run else {}
        with tempfile.TemporaryDirectory() as folder:
            report, fault = Path(folder, "cases.xml"), None
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/device"]
            command += ["-m", slow or "not slow", f"--junitxml={report}"]
            # Ranks mostly wait for their start or for each other, so several cases share a card well.
            if importlib.util.find_spec("xdist") and (workers := min(4, os.cpu_count() // 4)) > 1:
                command += ["-n", str(workers), "--dist", "worksteal"]
            with subprocess.Popen(command, cwd=ROOT, env=os.environ | chosen, process_group=0) as child:
                try:
                    fault = child.wait(seconds) and f"pytest ended with status {child.returncode}"
                except subprocess.TimeoutExpired:
                    fault = "Ran out of time. Raise --minutes"
                    child.send_signal(signal.SIGINT)  # pytest then reports the cases that it has finished.
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.wait(5)
                finally:
                    end_group(child.pid)
            cases = read_cases(report)
        if fault or not cases["passed"]:
            cases["error"] = ". ".join([fault or "No case has passed", *list(cases["failed"])[:3]])
        return cases


def end_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def read_cases(report):
    cases = {"passed": 0, "skipped": 0, "failed": {}}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        if faults := [each for each in case if each.tag in ("failure", "error")]:
            cases["failed"][f"{case.get('classname')}.{case.get('name')}"] = faults[0].get("message", "")[-2000:]
        elif case.get("name"):
            cases["passed" if case.find("skipped") is None else "skipped"] += 1
    return cases


def run_part(runner, part, seconds):
    """Each run but the last gets at most half of the time left, so one that hangs leaves some for the others."""
    runs, start = {}, time.monotonic()
    for name in part.runs:
        print(f"-- {name}", flush=True)
        left = start + seconds - time.monotonic()
        runs[name] = runner.run(part, name, left if name == part.runs[-1] else left / 2)
    compare_results(runs)
    errors = [f"{name}: {figures['error']}" for name, figures in runs.items() if "error" in figures]
    status = "failed" if errors else "passed"
    return {"status": status, "note": " ".join(errors), "seconds": round(time.monotonic() - start), "runs": runs}


def compare_results(runs):
    """A run fails unless it has the losses and the gradient norms of the first run with its "weights"."""
    firsts = {}
    for name, figures in runs.items():
        first = firsts.setdefault(figures.get("weights"), name)
        for key in TOLERANCES.keys() & figures.keys() if "weights" in figures else ():
            got, want = figures[key][:COMPARED_STEPS], runs[first][key][:COMPARED_STEPS]
            if not all(math.isclose(*pair, rel_tol=TOLERANCES[key]) for pair in zip(got, want, strict=True)):
                figures["error"] = f"Its {key} are {got}, and those of {first} are {want}."


def print_table(rows):
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")


def print_figures(runs):
    if timed := {name: figures for name, figures in runs.items() if "tokens_per_second" in figures}:
        base, base_figures = next(iter(timed.items()))
        rows = [
            {
                "Run": name,
                "Step, ms": f"{1e3 * figures['step_seconds']:,.0f}",
                "Tokens per second": f"{figures['tokens_per_second']:,.0f}",
                f"Over {base}": f"{base_figures['step_seconds'] / figures['step_seconds']:.2f}",
                "Peak, GB": f"{figures['peak_gb']:.1f}",
                "Reserved, GB": f"{figures['reserved_gb']:.1f}",
                "Allocator retries": figures["retries"],
            }
            for name, figures in timed.items()
        ]
        print_table(rows)
    for name, figures in runs.items():
        numbers = [f"{key} {value:.3g}" for key, value in figures.items() if isinstance(value, int | float)]
        if numbers and name not in timed:
            print(f"{name}: {', '.join(numbers)}")


def conclude(options, machine, outcomes):
    for name, outcome in outcomes.items():
        if "runs" in outcome:
            print(f"\n{name}: {PARTS[name].about}")
            print_figures(outcome["runs"])
    print()
    print_table(
        [
            {"Part": name, "Status": each["status"], "Seconds": each.get("seconds", ""), "Note": each["note"][:300]}
            for name, each in outcomes.items()
        ]
    )
    if len(machine.get("gpus", ())) == 1:
        print("\nWith one GPU, NCCL had a single rank.")
    if options.dry_run:
        print("\nThis was a dry run of toy models on CPU. Its figures mean nothing.")
    print(f"Attach {options.json} to a report.")
    if lacking := [name for name, outcome in outcomes.items() if outcome["status"] != "passed"]:
        sys.exit(f"NOT PASSED: {' '.join(lacking)}")
    print(f"Passed: {' '.join(outcomes)}")


def main():
    listing = "parts:\n" + "\n".join(f"  {name:11}{part.about}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART", help="default: all")
    parser.add_argument("--minutes", type=float, default=8.5, help="the limit of each part (default: 8.5)")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), help="where to write the report")
    parser.add_argument("--dry-run", action="store_true", help="toy models on CPU, to check this script")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")

    runner = Runner(options.dry_run)
    machine = runner.describe()
    obstacles = [f"torch fails to start: {machine['error']}"] if "error" in machine else []
    if machine.get("gpus") == [] and not options.dry_run:
        obstacles.append(f"torch {machine['torch']} sees no CUDA GPU.")
    outcomes = {name: {"status": "not run", "note": "The check was stopped."} for name in options.parts}
    for name in outcomes:
        part = PARTS[name]
        if reasons := list(filter(None, (how_to_install((*NEEDED, *part.needs)), *obstacles))):
            outcomes[name]["note"] = " ".join(reasons)
        else:
            print(f"\n== {name}: {part.about}", flush=True)
            outcomes[name] = run_part(runner, part, 60 * options.minutes)
            print_figures(outcomes[name]["runs"])  # Again at the end, beside the others.
        # After each part, so that a check which is cut short leaves its report.
        report = {"machine": machine, "dry_run": options.dry_run, "parts": outcomes}
        options.json.write_text(json.dumps(report, indent=1))
    conclude(options, machine, outcomes)


if __name__ == "__main__":
    main()
