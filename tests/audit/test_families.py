"""No model family raises a false alarm, in any precision, eager or compiled."""

import itertools

import pytest
import torch

from support import auditing
from support.families import FAMILIES
from support.training import adamw, config, on_ranks, seeded, start, train

PRECISIONS = {"fp32": None, "bf16": "bf16", "fp16": "fp16"}
# Generating code takes minutes on CPU, so most families go through the compiler's other half only.
WITH_INDUCTOR = {"llama", "bert", "mixtral"}
SAMPLE = {("llama", "bf16", "eager"), ("bert", "fp16", "eager"), ("resnet", "fp32", "eager")}


def cases():
    for case in itertools.product(FAMILIES, PRECISIONS, ("eager", "compiled")):
        yield pytest.param(*case, marks=() if case in SAMPLE else pytest.mark.slow, id="-".join(case))


@pytest.mark.parametrize(("name", "precision", "mode"), list(cases()))
def test_no_false_alarm(tmp_path, warm_compiler, name, precision, mode):
    family, turn = FAMILIES[name], list(FAMILIES).index(name) + list(PRECISIONS).index(precision)
    family.load()

    def loss_of(engine, rank, step):
        torch.manual_seed(1000 * step + rank)
        dtype, batch = engine.settings.dtype, family.batch(rank, step)
        cast = {
            key: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
            for key, value in batch.items()
        }
        return engine(**cast).loss

    def run():
        model = seeded(family.build)
        if model.supports_gradient_checkpointing and mode == "eager":
            model.gradient_checkpointing_enable({"use_reentrant": turn % 3 == 0})
        engine = start(model, auditing.audited(config(3, clip=1.0, precision=PRECISIONS[precision]), tmp_path), adamw)
        if mode == "compiled":
            engine.compile(backend="inductor" if name in WITH_INDUCTOR else "aot_eager")
        train(engine, range(2), loss_of)
        for finding in auditing.findings(tmp_path):
            # True of this model, which takes its features from before the last layer of its vision tower.
            assert (finding["severity"], finding["problem"]) == (
                "warning",
                "This parameter got no gradient on any rank.",
            )
            assert name == "llava", finding
        counts = auditing.report(tmp_path)["steps"][0]["checks"]["compilation"]["counts"]
        assert (mode == "compiled") == ("in their gradients too" in counts)
        assert "not checked" not in counts

    # What is compared when compiled stays on one rank, and each rank compiles for itself.
    ranks = 1 if mode == "compiled" else 2
    on_ranks(run, ranks, seconds=900)
