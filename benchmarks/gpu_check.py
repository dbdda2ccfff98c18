"""Checks the CUDA path on this machine's GPUs, with no network: parity, a 7B fine-tune, and speed beside PyTorch.

Every part runs in a process of its own, and a failure stops no other. The status is 0 only if every part that was asked
for has run and passed. A missed speed target is only reported.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
NEEDED = (
    "hjson",
    "numpy",
    "psutil",
    "pydantic",
    "pytest",
    "rich",
    "safetensors",
    "torch",
    "transformers",
    "typer",
    "xxhash",
)
CONTENDERS = ("plain", "fsdp2", "truezero", "fsdp2+offload", "truezero+offload")
USUAL_PARTS = ("costs", "parity", "7B", *CONTENDERS)
# The simulator builds on only one version of torch, so its part runs when it is asked for.
PARTS = (*USUAL_PARTS, "simulated")
# A contender, its baseline, and the least ratio of their speeds.
TARGETS = (("truezero", "plain", 0.98), ("truezero+offload", "fsdp2+offload", 1.5))
DESCRIBE = """
import json, torch
cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(json.dumps({"torch": torch.__version__, "cuda": torch.version.cuda, "gpus": cards}))
"""


def inspect_machine(dry_run):
    """Its description, and all that keeps the parts from running."""
    machine, obstacles = {"python": sys.version.split()[0]}, []
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        obstacles.append(f"Install these, or put them on PYTHONPATH: {' '.join(missing)}.")
    if "torch" not in missing:
        answer = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True)
        if answer.returncode:
            obstacles.append(f"torch fails to start: {last_line(answer.stderr)}")
        else:
            machine |= json.loads(last_line(answer.stdout))
            if not machine["gpus"] and not dry_run:
                obstacles.append(f"torch {machine['torch']} sees no CUDA GPU.")
    return machine, obstacles


def last_line(text):
    return text.strip().rpartition("\n")[2]


class Check:
    """`outcomes` has, for each part, its "status" ("passed", "failed" or "not run"), a "note" and its figures."""

    def __init__(self, options, folder):
        self.options, self.folder, self.outcomes = options, folder, {}
        self.deadline = time.monotonic() + options.seconds
        paths = filter(None, (str(ROOT / "src"), os.environ.get("PYTHONPATH")))
        self.env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
        self.env |= {"DS_ACCELERATOR": "cpu"} if options.dry_run else {}
        self.env["TRUEZERO_TEST_DEVICE"] = "cpu" if options.dry_run else "cuda"
        self.env.setdefault("GLOO_SOCKET_IFNAME", "lo")

    def run(self, part, share):
        """Within that share of the time that is left."""
        if (seconds := share * (self.deadline - time.monotonic())) < 1:
            self.outcomes[part] = {"status": "not run", "note": "No time was left. Raise --seconds."}
            return
        print(f"\n== {part}", flush=True)
        self.outcomes[part] = self.parity(seconds) if part == "parity" else self.measure(part, seconds)

    def python(self, arguments, seconds, env=None):
        """What went wrong, or None."""
        with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=env or self.env, process_group=0) as child:
            try:
                return f"Ended with status {child.returncode}." if child.wait(seconds) else None
            except subprocess.TimeoutExpired:
                child.send_signal(signal.SIGINT)  # pytest then prints the failures that it has so far.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(5)
                return "Ran out of time. Raise --seconds."
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)

    def parity(self, seconds):
        report = self.folder / "parity.xml"
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "", f"--junitxml={report}"]
        # Ranks mostly wait for their start or for each other, so several cases share a card well.
        if importlib.util.find_spec("xdist") and (workers := min(4, os.cpu_count() // 4)) > 1:
            options += ["-n", str(workers), "--dist", "worksteal"]
        fault = self.python(["-m", "pytest", *options, "tests/device"], seconds)
        cases = {"passed": [], "failed": {}, "skipped": {}}
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            name = f"{case.get('classname')}.{case.get('name')}"
            if (end := next((each for each in case if each.tag in ("failure", "error", "skipped")), None)) is not None:
                cases["skipped" if end.tag == "skipped" else "failed"][name] = end.get("message", "")[-2000:]
            elif case.get("name"):
                cases["passed"].append(name)
        counts = ", ".join(f"{len(found)} {kind}" for kind, found in cases.items())
        is_good = cases["passed"] and not fault
        return {"status": "passed" if is_good else "failed", "note": f"{counts}. {fault or ''}".strip(), "cases": cases}

    def measure(self, part, seconds):
        report, costs = self.folder / f"{part}.json", self.figures("costs")
        arguments = [__file__, "--part", part, "--json", report, "--sequences", str(self.options.sequences)]
        arguments += ["--costs", json.dumps(costs), *["--dry-run"] * self.options.dry_run]
        # Torch has room for one accelerator.
        fault = self.python(
            arguments, seconds, self.env | {"CUDA_VISIBLE_DEVICES": ""} if part == "simulated" else None
        )
        figures = json.loads(report.read_text()) if report.exists() else {}
        if fault:
            return {"status": "failed", "note": figures.get("error", fault)}
        if "not_run" in figures:
            return {"status": "not run", "note": figures["not_run"]}
        return {"status": "passed", "note": "", "figures": figures}

    def figures(self, part):
        return self.outcomes.get(part, {}).get("figures")

    def compare(self):
        """Print the figures. A contender fails if its losses are not its baseline's."""
        print(
            "\n| Run | Tokens per second | Step, ms (quartiles) | Peak, GB | First loss | Last loss |\n"
            + "|---" * 6
            + "|"
        )
        for name in ("7B", *CONTENDERS):
            if result := self.figures(name):
                label = f"7B, LoRA, {result['graphs']} graphs" if name == "7B" else f"1B, {name}"
                first, *_, last = result["losses"]
                speed, peak = result["tokens_per_second"], result["peak_gb"]
                step = "{:.0f} ({:.0f} to {:.0f})".format(
                    *(1e3 * each for each in (result["step_seconds"], *result["quartiles"]))
                )
                print(f"| {label} | {speed:,.0f} | {step} | {peak:.1f} | {first:.3f} | {last:.3f} |")
        print()
        for name, baseline, least in TARGETS:
            if (ours := self.figures(name)) and (theirs := self.figures(baseline)):
                ratio = ours["tokens_per_second"] / theirs["tokens_per_second"]
                verdict = "met" if ratio >= least else "MISSED"
                print(f"{name} runs at {ratio:.2f} times the speed of {baseline}. The target of {least} is {verdict}.")
                # Later steps on one repeated batch magnify the rounding of 16 bits.
                pairs = zip(ours["losses"][:3], theirs["losses"][:3], strict=True)
                if not all(abs(our - their) <= 0.02 * their for our, their in pairs):
                    self.outcomes[name] |= {"status": "failed", "note": f"Its losses are not those of {baseline}."}
        if costs := self.figures("costs"):
            print("The cost model's constants here:", ", ".join(f"{key} {value:.3g}" for key, value in costs.items()))
        if (real := self.figures("truezero")) and (simulated := self.figures("simulated")):
            constants = "these constants" if simulated["is_calibrated"] else "the default constants"
            print(
                f"A step of the 1B model: {1e3 * real['step_seconds']:.0f} ms measured, "
                f"{1e3 * simulated['step_seconds']:.0f} ms simulated with {constants}."
            )


def run_part_here(options):
    try:
        import gpu_runs

        options.json.write_text(json.dumps(gpu_runs.run(options)))
    except Exception as error:
        options.json.write_text(json.dumps({"error": f"{type(error).__name__}: {error}"[:2000]}))
        raise


def conclude(options, machine, outcomes):
    print("\n| Part | Status | Note |\n|---|---|---|")
    for part, outcome in outcomes.items():
        print(f"| {part} | {outcome['status']} | {outcome['note'].partition(chr(10))[0][:200]} |")
    if len(machine.get("gpus", ())) == 1 and outcomes["parity"]["status"] == "passed":
        print("\nWith one GPU, `parity` called NCCL on a single rank, and ran several ranks only over gloo.")
    if options.dry_run:
        print("\nThis was a dry run of toy models on CPU. Its figures mean nothing.")
    options.json.write_text(json.dumps({"machine": machine, "dry_run": options.dry_run, "parts": outcomes}, indent=1))
    print(f"Attach {options.json} to a report.")
    if lacking := [part for part in options.parts if outcomes[part]["status"] != "passed"]:
        sys.exit(f"NOT PASSED: {' '.join(lacking)}")
    print(f"Passed: {' '.join(options.parts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "parts",
        nargs="*",
        default=USUAL_PARTS,
        metavar="PART",
        help=f"default: {' '.join(USUAL_PARTS)}; also: simulated",
    )
    add("--sequences", type=int, default=4, help="of 2,048 tokens, in the 1B batch; lower it on a small card")
    add("--seconds", type=float, default=900, help="the time for everything")
    add("--json", type=Path, default=Path("gpu-check.json"), help="where to write the outcome")
    add("--dry-run", action="store_true", help="toy models on CPU, to check this script")
    add("--part", help=argparse.SUPPRESS)
    add("--costs", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return run_part_here(options)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    machine, obstacles = inspect_machine(options.dry_run)
    outcomes = {
        part: {"status": "not run", "note": " ".join(obstacles) if part in options.parts else "Not asked for."}
        for part in PARTS
    }
    if not obstacles:
        with tempfile.TemporaryDirectory() as folder:
            check, parts = Check(options, Path(folder)), [part for part in PARTS if part in options.parts]
            for part in parts:
                check.run(part, 1.0 if part == parts[-1] else 0.5)  # A part that hangs leaves time for the others.
            check.compare()
        outcomes |= check.outcomes
    return conclude(options, machine, outcomes)


if __name__ == "__main__":
    main()
