import copy
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.checkpoints import FIXTURES, Tiny, assert_same, flip_byte, own_batch, tiny_engine, whole_state
from support.pool import pooled
from support.ranks import run_ranks
from support.training import config, masters, seeded, start, train
from truezero.checkpoint import folder
from truezero.errors import CheckpointError, RankError


def trained(settings=None, seed=0, **arguments):
    engine = tiny_engine(settings or config(3), seed, **arguments)
    train(engine, range(2 - seed), own_batch)
    return engine


def on_first_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def assert_refused(engine, path, words, **options):
    def state():
        moments = [dict(state) for state in engine.optimizer.state.values()]
        values = masters(engine.module), dict(engine.module.named_buffers()), moments, torch.get_rng_state()
        return copy.deepcopy([*values, engine.get_lr(), engine.global_steps])

    before = state()
    with pytest.raises(CheckpointError, match=words):
        engine.load_checkpoint(path, **options)
    assert_same(state(), before)


DAMAGES = {
    # The last moment lies just before the encoded values, which come last.
    "a flipped byte": lambda path: flip_byte(path, path.read_bytes().rindex(b"tree") - 300),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pooled
def test_damage_that_one_rank_meets_is_refused_on_all_and_changes_nothing(tmp_path, damage):
    trained().save_checkpoint(tmp_path, "a")
    engine, victim = trained(seed=1), next(tmp_path.glob("a/rank00001*"))
    on_first_rank(lambda: DAMAGES[damage](victim))
    assert_refused(engine, tmp_path, victim.name)
    train(engine, range(1), own_batch)


BAD_LOADS = {
    "directly inside": lambda rank: {"tag": "../a"},
    "no checkpoint": lambda rank: {"tag": "b"},
    "different tags": lambda rank: {"tag": rank},
    "different options": lambda rank: {"load_module_only": rank},
}


@pytest.mark.parametrize("words", BAD_LOADS)
@pooled
def test_bad_loads_are_refused_on_all_ranks_and_change_nothing(tmp_path, words):
    trained().save_checkpoint(tmp_path, "a")
    engine = trained(seed=1)
    assert_refused(engine, tmp_path, words, **BAD_LOADS[words](dist.get_rank()))
    train(engine, range(1), own_batch)


def altered(change):
    model = seeded(Tiny, 1)
    change(model)
    return model


def save_with_a_schedule(path):
    trained(lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1)).save_checkpoint(path)


CHANGES = {
    "added": (lambda m: setattr(m, "extra", nn.Linear(2, 2)), "It lacks extra.weight, extra.bias"),
    "removed": (lambda m: setattr(m, "norm", nn.Identity()), "The model has no norm.bias, norm.weight"),
    "shape": (lambda m: setattr(m, "fc1", nn.Linear(25, 13)), r"fc1.weight has the shape \[25, 13\] .* but \[13, 25\]"),
    "dtype": (lambda m: setattr(m, "calls", torch.zeros(())), "calls is torch.int64 .* but torch.float32"),
    "tied": (lambda m: setattr(m.fc2, "bias", m.frozen.bias), "ties frozen.bias, fc2.bias, but they differ"),
}


@pytest.mark.parametrize("name", CHANGES)
@pooled
def test_a_model_that_does_not_match_is_refused_by_name(tmp_path, name):
    change, words = CHANGES[name]
    save_with_a_schedule(tmp_path)
    assert_refused(tiny_engine(config(2), model=altered(change)), tmp_path, words)


@pooled
def test_a_model_with_nothing_in_common_is_refused_even_when_not_strict(tmp_path):
    save_with_a_schedule(tmp_path)
    assert_refused(start(nn.Linear(2, 2), config(2)), tmp_path, "does not match", load_module_strict=False)


@pooled
def test_another_optimizer_is_refused(tmp_path):
    save_with_a_schedule(tmp_path)
    sgd = tiny_engine(config(2), optimizer=torch.optim.SGD)
    assert_refused(sgd, tmp_path, "state of Adam, but the engine has SGD.*load_optimizer_states=False")


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adafactor])
@pooled
def test_another_optimizer_than_deepspeed_saved_is_refused(kind):
    engine = tiny_engine(config(2), optimizer=kind)
    assert_refused(engine, FIXTURES / "deepspeed" / "zero1_fp32_2ranks", "another optimizer")


@pooled
def test_other_parameter_groups_are_refused(tmp_path):
    save_with_a_schedule(tmp_path)
    assert_refused(start(Tiny(), config(2), lambda m: torch.optim.AdamW(m.parameters())), tmp_path, "one group")


@pooled
def test_another_schedule_is_refused(tmp_path):
    save_with_a_schedule(tmp_path)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR
    cosine = tiny_engine(config(2), lr_scheduler=lambda optimizer: schedule(optimizer, 5))
    assert_refused(cosine, tmp_path, "StepLR.*load_lr_scheduler_states=False")


class WithExtraState(Tiny):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]
        assert self.note != "bad", "a bad note"


@pooled
def test_extra_state_comes_back(tmp_path):
    engine, other = trained(model=WithExtraState()), trained(model=WithExtraState(), seed=1)
    engine.module.note = "good"
    engine.save_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path)
    assert other.module.note == "good"


@pooled
def test_a_module_that_rejects_its_extra_state_changes_nothing_and_can_load_another(tmp_path):
    engine, other = trained(model=WithExtraState()), trained(model=WithExtraState(), seed=1)
    for engine.module.note in ("good", "bad"):
        engine.save_checkpoint(tmp_path, engine.module.note)
    assert_refused(other, tmp_path, "a bad note")
    assert other.module.note is None
    other.load_checkpoint(tmp_path, "good")
    assert other.module.note == "good"


@pytest.mark.parametrize(("option", "steps"), [({"load_module_only": True}, 1), ({"load_optimizer_states": False}, 2)])
@pooled
def test_options_load_less(tmp_path, option, steps):
    engine, other = trained(), trained(seed=1)
    engine.save_checkpoint(tmp_path)
    saved = whole_state(engine)
    expected = whole_state(other) | {key: value for key, value in saved.items() if key.startswith("weight/")}
    other.load_checkpoint(tmp_path, **option)
    assert_same(whole_state(other), expected)
    assert other.global_steps == steps


def test_a_larger_model_loads_with_a_warning_when_not_strict(tmp_path, capfd):
    def main():
        engine = trained()
        engine.save_checkpoint(tmp_path)
        larger = tiny_engine(config(1), model=altered(lambda m: setattr(m, "extra", nn.Linear(2, 2))))
        larger.load_checkpoint(tmp_path, load_module_strict=False)
        assert_same(masters(larger.module)["fc1.weight"], masters(engine.module)["fc1.weight"])

    run_ranks(main)
    assert "lacks extra.weight, extra.bias, which keep their present values" in capfd.readouterr().err


@pooled
def test_an_engine_without_an_optimizer_loads_the_weights(tmp_path):
    engine = trained()
    engine.save_checkpoint(tmp_path)
    for_inference = tiny_engine(config(3), seed=1, optimizer=None, model=None)
    for_inference.load_checkpoint(tmp_path)
    assert_same(masters(for_inference.module), masters(engine.module))


def test_excluded_frozen_weights_are_left_out_and_left_alone(tmp_path):
    def main():
        engine, other = trained(), trained(seed=1)
        engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)
        expected = whole_state(engine) | {"weight/frozen.weight": masters(other.module)["frozen.weight"]}
        other.load_checkpoint(tmp_path)
        assert_same(whole_state(other), expected)

    run_ranks(main)
    assert "weight/frozen.weight" not in (tmp_path / "global_step2" / "manifest.json").read_text()


def test_a_compiled_model_and_an_eager_one_share_checkpoints(tmp_path):
    def main():
        model = seeded(Tiny)
        model.fc1 = torch.compile(model.fc1, backend="eager")
        tiny_engine(config(1), model=model).save_checkpoint(tmp_path)
        other = tiny_engine(config(1), seed=1)
        other.load_checkpoint(tmp_path)
        assert_same(other.module.fc1.weight, model.fc1.weight)

    run_ranks(main, 1)


def test_an_empty_folder_gives_none_with_a_warning(tmp_path, capfd):
    def main():
        engine = tiny_engine(config(1))
        return [engine.load_checkpoint(path) for path in (tmp_path, tmp_path / "absent")]

    assert run_ranks(main) == [[(None, None)] * 2] * 2
    assert capfd.readouterr().err.count("warning: Nothing was loaded") == 2


BAD_SAVES = {
    "a function in the client state": (
        lambda path, rank: (path, None, {"hook": print} if rank else {}),
        r"On rank 1: .*client_state\['hook'\]",
    ),
    "a list as client state": (lambda path, rank: (path, None, [1]), "Pass a dict"),
    "another tag on each rank": (lambda path, rank: (path, f"rank{rank}"), "rank 1 under 'rank1'"),
    "a tag outside the folder": (lambda path, rank: (path, "../up"), "directly inside"),
    "no path": (lambda path, rank: ("",), "Give a path"),
    "a URL": (lambda path, rank: ("s3://bucket/run",), "is a URL"),
}


@pytest.mark.parametrize("name", BAD_SAVES)
@pooled
def test_bad_saves_are_refused_on_all_ranks_and_write_nothing(tmp_path, name):
    arguments, words = BAD_SAVES[name]
    engine = tiny_engine(config(1) | {"checkpoint": {"tag_validation": "Fail"}})
    with pytest.raises(CheckpointError, match=words):
        engine.save_checkpoint(*arguments(tmp_path, dist.get_rank()))
    dist.barrier()
    assert not list(tmp_path.iterdir())


def test_a_save_on_one_rank_is_refused_on_all_and_writes_nothing(tmp_path):
    def main():
        engine = tiny_engine(config(1) | {"checkpoint": {"tag_validation": "Fail"}})
        with pytest.raises(RankError, match="saving a checkpoint"):
            engine.save_checkpoint(tmp_path) if dist.get_rank() == 0 else engine.step()

    run_ranks(main)
    assert not list(tmp_path.iterdir())


def test_the_settings_keep_the_last_few_under_rank_0s_tags(tmp_path):
    def main():
        engine = tiny_engine(config(1) | {"checkpoint": {"keep_last": 2, "async_save": True}})
        for step in range(4):
            engine.save_checkpoint(tmp_path, f"step{step + 10 * dist.get_rank()}")
        engine.wait_for_checkpoint()
        return folder.tags_in(tmp_path)

    assert run_ranks(main) == [["step2", "step3"]] * 2


def test_saving_over_a_tag_of_deepspeeds_replaces_it(tmp_path):
    root = shutil.copytree(FIXTURES / "deepspeed" / "zero1_fp32_2ranks", tmp_path / "saved")

    def main():
        engine = tiny_engine(config(1))
        engine.load_checkpoint(root)
        engine.save_checkpoint(root)

    run_ranks(main, 1)
    assert sorted(path.suffix for path in (root / "global_step3").iterdir()) == [".json", ".safetensors"]
