"""Reports the proof of the transforms, which an audited step repeats on its first batch."""

from truezero.features.audit.findings import Finding, Tally
from truezero.transforms.base.proof import Proof


def report_proof(proof: Proof, tally: Tally) -> None:
    """A transform that differed is off by now, so this step's numbers are right. Earlier ones may not be."""
    tally.counts["splitting", "parts of the model compared with the plain way"] += proof.segments_compared
    if proof.has_run and not proof.segments_compared:
        tally.skip("splitting", "no proof has run in this step", ["model"])
    for setting, module, difference, was_in_use in proof.refusals:
        problem = f"With {setting}, {difference}. It runs the plain way from this step on."
        cause = "a layer in it mixes tokens outside attention, counts positions, or adds a gradient in its backward."
        advice = f"remove {setting}, or make that layer treat each token alone."
        if was_in_use:
            problem += " It passed an earlier check, so the steps since then may be wrong."
            advice = f"resume from a checkpoint of before that change, and {advice}"
        severity = "failure" if was_in_use else "warning"
        tally.findings.append(Finding("splitting", problem, cause, advice, module, severity=severity))
    proof.refusals, proof.segments_compared = [], 0
