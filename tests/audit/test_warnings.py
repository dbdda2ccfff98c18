"""What may be meant only warns, and the run goes on."""

import pytest
import torch
import torch.distributed as dist

from support import auditing
from support.auditing import Net, audited, findings
from support.pool import pooled
from support.training import config, on_ranks, seeded, sgd, squared, start, train, trainable


def warnings_of(folder, build=Net, optimizer=sgd, loss_of=squared):
    """By parameter or module."""
    train(start(seeded(build), audited(config(3), folder), optimizer), range(3), loss_of)
    assert auditing.report(folder)["passed"]
    return {each["parameter"] or each["module"]: f"{each['problem']} {each['cause']}" for each in findings(folder)}


def test_adapters_behind_a_reentrant_checkpoint_with_frozen_inputs(tmp_path, capfd):
    def build():
        model = Net(around=auditing.reentrant)
        model.requires_grad_(False)
        for module in (model.blocks[1].up, model.head):
            module.requires_grad_(True)
        return model

    def run():
        found = warnings_of(tmp_path, build)
        assert set(found) == {"blocks.1.up.weight", "blocks.1.up.bias"}
        assert "no gradient" in found["blocks.1.up.weight"]
        assert "reentrant checkpoint" in found["blocks.1.up.weight"]

    on_ranks(run)
    assert capfd.readouterr().err.count("Try: pass use_reentrant=False") == 1


@pooled
def test_parameters_that_the_optimizer_lacks_or_leaves_alone(tmp_path):
    class Lazy(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.grad = None if param.shape == (3,) else param.grad
            super().step()

    def optimizer(model):
        rest = [param for name, param in model.named_parameters() if not name.startswith("stem")]
        return Lazy([{"params": rest}, {"params": [model.stem.bias], "lr": 0.0}], lr=0.1)

    found = warnings_of(tmp_path, optimizer=optimizer)
    assert set(found) == {"stem.weight", "stem.bias", "head.bias"}
    assert "not in the optimizer" in found["stem.weight"]
    assert "learning rate is 0" in found["stem.bias"]
    assert "has a gradient, but did not move" in found["head.bias"]


@pooled
def test_unused_module_and_zero_gradient(tmp_path):
    def build():
        model = Net()
        model.blocks[0].noise = torch.round
        return model

    found = warnings_of(tmp_path, build, loss_of=lambda *args: squared(*args, path=[0, 1]))
    assert "not used" in found["blocks.2.up.weight"]
    assert "zero throughout" in found["blocks.0.up.weight"]
    assert not any(name.startswith(("blocks.1", "head", "stem")) for name in found)


@pytest.mark.parametrize(("rate", "path", "warns"), [(0.1, [0, 2], False), (0.1, [], False), (0.0, [], True)])
@pooled
def test_layers_that_are_dropped_at_random(tmp_path, rate, path, warns):
    def build():
        model = Net()
        model.layerdrop = rate
        return model

    found = warnings_of(tmp_path, build, loss_of=lambda *args: squared(*args, path=path))
    assert ("blocks.1.up.weight" in found) == bool(found) == warns


def test_ranks_fed_identical_batches(tmp_path):
    def run():
        found = warnings_of(tmp_path, loss_of=lambda engine, rank, step: squared(engine, rank % 2, step))
        assert list(found) == ["model"]
        assert "same batches as rank 0" in found["model"]
        assert {each["rank"] for each in findings(tmp_path)} == {2}

    on_ranks(run, 3)


@pooled
def test_leftovers_of_a_ddp_script(tmp_path):
    model = seeded(Net)
    engine = start(model, audited(config(1, accumulation=2), tmp_path))
    engine.backward(squared(engine, dist.get_rank(), 0))
    if dist.get_rank() == 1:
        model.head.bias.grad = None
    engine.step()
    engine.backward(squared(engine, dist.get_rank(), 1))
    trainable(model)[0].grad /= dist.get_world_size()
    engine.step()
    found = {each["parameter"]: each["problem"] for each in findings(tmp_path)}
    assert found == {
        "stem.weight": "The script multiplied this gradient by 0.5, and there are 2 ranks.",
        "head.bias": "The script cleared this gradient on some ranks only.",
    }
