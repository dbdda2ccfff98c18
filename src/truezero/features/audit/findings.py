"""The audit's findings, and their reports: a table, a message for each finding, and JSON."""

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truezero import log
from truezero.checkpoint import disk
from truezero.core.flat_param import ParamInfo
from truezero.errors import CheckpointError, RankError

# In the order of causes before effects: wrong weights also make a recomputation differ.
CHECKS = ("weights", "splitting", "recomputation", "gradients", "compilation", "update", "learning")
DEFAULT_OUTPUT = "truezero-audit.json"
_MOST_SHOWN = 3
# The step records written so far, by report path. Engines of this process that write to one file share its list.
_written: dict[Path, list[dict[str, Any]]] = {}


class Uncheckable(Exception):
    """Says why a call or an update cannot be run again."""


@dataclass
class Finding:
    check: str
    problem: str
    cause: str
    advice: str
    module: str
    parameter: str | None = None
    # None if it concerns all ranks alike.
    rank: int | None = None
    difference: float | None = None
    severity: str = "failure"

    def describe(self, step: int) -> str:
        where = [f"step {step}", "all ranks" if self.rank is None else f"rank {self.rank}", f"module {self.module}"]
        where += [f"parameter {self.parameter}"] * bool(self.parameter)
        return f"{self.check}: {', '.join(where)}\n  {self.problem}\n  Likely cause: {self.cause}\n  Try: {self.advice}"


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0] or "model"


@dataclass
class Tally:
    """The outcome of one step's checks, on one rank or on all."""

    findings: list[Finding] = field(default_factory=list)
    # By check and by what was counted.
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    # The names of what could not be checked, by check and by reason.
    skipped: dict[tuple[str, str], set[str]] = field(default_factory=dict)

    def skip(self, check: str, reason: str, names: Iterable[str]) -> None:
        for name in names:
            self.skipped.setdefault((check, reason), set()).add(name)

    @contextlib.contextmanager
    def skipping_on_error(self, check: str, names: Iterable[str]) -> Iterator[None]:
        """Turn an error in a repetition into a skipped check. The real call works, so the run must go on."""
        try:
            yield
        except RankError:
            raise
        except Exception as error:
            self.skip(
                check, str(error) if isinstance(error, Uncheckable) else f"repeating it raised {error!r:.200}", names
            )

    def report(
        self,
        check: str,
        where: ParamInfo | str,
        problem: str,
        cause: str,
        advice: str,
        rank: int | None = None,
        size: float | None = None,
    ) -> None:
        """Add a finding on a parameter or a module. With the `size` of a difference it is a failure, else a warning."""
        module, parameter = (where, None) if isinstance(where, str) else (module_of(where.name), where.name)
        severity = "warning" if size is None else "failure"
        self.findings.append(Finding(check, problem, cause, advice, module, parameter, rank, size, severity))

    def add(self, other: "Tally") -> None:
        self.findings += other.findings
        self.counts.update(other.counts)
        for key, names in other.skipped.items():
            self.skip(*key, names)

    def of(self, severity: str) -> list[Finding]:
        chosen = (finding for finding in self.findings if finding.severity == severity)
        return sorted(chosen, key=lambda finding: CHECKS.index(finding.check))

    def result(self, check: str) -> str:
        severities = {finding.severity for finding in self.findings if finding.check == check}
        if severities:
            return "FAILED" if "failure" in severities else "warning"
        if not any(name == check and count for (name, _), count in self.counts.items()):
            return "-"
        return "partial" if self.not_checked(check) else "ok"

    @property
    def checks(self) -> list[str]:
        """The checks to report. `splitting` is left out if it had nothing to check."""
        return [check for check in CHECKS if check != "splitting" or self.counted(check) or self.result(check) != "-"]

    def counted(self, check: str) -> dict[str, int]:
        counts = {what: count for (name, what), count in self.counts.items() if name == check}
        counts["not checked"] = len({name for names in self.not_checked(check).values() for name in names})
        return {what: count for what, count in counts.items() if count}

    def not_checked(self, check: str) -> dict[str, list[str]]:
        return {reason: sorted(names) for (name, reason), names in self.skipped.items() if name == check}


def table(step: int, tally: Tally) -> str:
    verdict = "FAILED" if tally.of("failure") else "passed" + ", as far as it could be checked" * bool(tally.skipped)
    lines = [f"Audit of step {step}: {verdict}"]
    for check in tally.checks:
        counts = tally.counted(check) | dict(Counter("found" for each in tally.findings if each.check == check))
        counted = ", ".join(f"{count:,} {what}" for what, count in counts.items())
        lines.append(f"  {check:<14} {tally.result(check):<8} {counted or 'nothing to check'}")
        lines += [f"    not checked ({why}): {_first_of(names)}" for why, names in tally.not_checked(check).items()]
    return "\n".join(lines)


def _first_of(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_SHOWN]) + ", ..." * (len(names) > _MOST_SHOWN)


def summarize(step: int, findings: Sequence[Finding]) -> str:
    """Describe the first few findings in full, one for each cause, and count the rest."""
    shown = list({finding.cause: finding for finding in reversed(findings)}.values())
    shown = sorted(shown, key=findings.index)[:_MOST_SHOWN]
    others = [finding for finding in findings if finding not in shown]
    names = list(dict.fromkeys(finding.parameter or finding.module for finding in others))
    more = f"{len(others)} more like this: {_first_of(names)}"
    return "\n".join([finding.describe(step) for finding in shown] + [more] * bool(others))


def write(path: Path, step: int, tally: Tally) -> None:
    """Add this step to the JSON report. A failed write only warns, so it neither stops a run nor hides a failure."""
    record = {
        "step": step,
        "passed": not tally.of("failure"),
        "checks": {
            check: {
                "result": tally.result(check),
                "counts": tally.counted(check),
                "not_checked": tally.not_checked(check),
            }
            for check in tally.checks
        },
        "findings": [{"step": step, **dataclasses.asdict(each)} for each in tally.of("failure") + tally.of("warning")],
    }
    # JSON has no infinity.
    steps = _written.setdefault(path, [])
    steps.append(json.loads(json.dumps(record), parse_constant=lambda _: None))
    report = {"passed": all(each["passed"] for each in steps), "steps": steps}
    try:
        with disk.explained("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_durably(path, (json.dumps(report, indent=1) + "\n").encode())
    except CheckpointError as error:
        log.warn_once(
            f"Cannot write the audit's report to {path} ({error.__cause__ or error}). Set audit.output to another file."
        )
