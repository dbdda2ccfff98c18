import copy
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.checkpoints import FIXTURES, Tiny, assert_same, flip_byte, own_batch, tiny_engine, whole_state
from support.ranks import run_ranks
from support.training import GLOO, config, masters, seeded, start, train
from truezero.checkpoint import folder
from truezero.errors import CheckpointError, RankError, UsageError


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


def test_damage_that_one_rank_meets_is_refused_on_all_and_changes_nothing(tmp_path):
    def main():
        trained().save_checkpoint(tmp_path, "a")
        engine, victim = trained(seed=1), next(tmp_path.glob("a/rank00001*"))
        data = victim.read_bytes()
        last_moment = data.rindex(b"tree") - 300  # just before the encoded values, which come last
        for damage in (lambda: flip_byte(victim, last_moment), lambda: victim.write_bytes(data[:-9]), victim.unlink):
            on_first_rank(damage)
            assert_refused(engine, tmp_path, victim.name)
        assert_refused(engine, tmp_path, "directly inside", tag="../a")
        assert_refused(engine, tmp_path, "no checkpoint", tag="b")
        assert_refused(engine, tmp_path, "different tags", tag=dist.get_rank())
        assert_refused(engine, tmp_path, "different options", load_module_only=dist.get_rank())
        train(engine, range(1), own_batch)

    run_ranks(main, env=GLOO)


def altered(change):
    model = seeded(Tiny, 1)
    change(model)
    return model


def test_a_model_or_optimizer_that_does_not_match_is_refused_by_name(tmp_path):
    changes = {
        "It lacks extra.weight, extra.bias": lambda m: setattr(m, "extra", nn.Linear(2, 2)),
        "The model has no norm.bias, norm.weight": lambda m: setattr(m, "norm", nn.Identity()),
        r"fc1.weight has the shape \[25, 13\] .* but \[13, 25\]": lambda m: setattr(m, "fc1", nn.Linear(25, 13)),
        "calls is torch.int64 .* but torch.float32": lambda m: setattr(m, "calls", torch.zeros(())),
        "ties frozen.bias, fc2.bias, but they differ": lambda m: setattr(m.fc2, "bias", m.frozen.bias),
    }

    def main():
        schedule = torch.optim.lr_scheduler
        trained(lr_scheduler=lambda optimizer: schedule.StepLR(optimizer, 1)).save_checkpoint(tmp_path)
        for words, change in changes.items():
            assert_refused(tiny_engine(config(2), model=altered(change)), tmp_path, words)
        assert_refused(start(nn.Linear(2, 2), config(2)), tmp_path, "does not match", load_module_strict=False)
        sgd = tiny_engine(config(2), optimizer=torch.optim.SGD)
        assert_refused(sgd, tmp_path, "state of Adam, but the engine has SGD.*load_optimizer_states=False")
        assert_refused(sgd, FIXTURES / "deepspeed" / "zero1_fp32_2ranks", "another optimizer")
        assert_refused(start(Tiny(), config(2), lambda m: torch.optim.AdamW(m.parameters())), tmp_path, "one group")
        cosine = tiny_engine(config(2), lr_scheduler=lambda optimizer: schedule.CosineAnnealingLR(optimizer, 5))
        assert_refused(cosine, tmp_path, "StepLR.*load_lr_scheduler_states=False")
        with pytest.raises(UsageError, match="custom_load_fn"):
            sgd.load_checkpoint(tmp_path, custom_load_fn=print)

    run_ranks(main)


class WithExtraState(Tiny):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]
        assert self.note != "bad", "a bad note"


def test_extra_state_comes_back_and_a_module_that_rejects_it_changes_nothing(tmp_path):
    def main():
        engine, other = trained(model=WithExtraState()), trained(model=WithExtraState(), seed=1)
        for engine.module.note in ("good", "bad"):
            engine.save_checkpoint(tmp_path, engine.module.note)
        assert_refused(other, tmp_path, "a bad note")
        assert other.module.note is None
        other.load_checkpoint(tmp_path, "good")
        assert other.module.note == "good"

    run_ranks(main)


def test_options_load_less(tmp_path, capfd):
    def main():
        engine = trained()
        engine.save_checkpoint(tmp_path)
        saved = whole_state(engine)
        for option, steps in (({"load_module_only": True}, 1), ({"load_optimizer_states": False}, 2)):
            other = trained(seed=1)
            expected = whole_state(other) | {key: value for key, value in saved.items() if key.startswith("weight/")}
            other.load_checkpoint(tmp_path, **option)
            assert_same(whole_state(other), expected)
            assert other.global_steps == steps
        larger = tiny_engine(config(1), model=altered(lambda m: setattr(m, "extra", nn.Linear(2, 2))))
        larger.load_checkpoint(tmp_path, load_module_strict=False)
        assert_same(masters(larger.module)["fc1.weight"], saved["weight/fc1.weight"])
        for_inference = tiny_engine(config(3), seed=1, optimizer=None, model=None)
        for_inference.load_checkpoint(tmp_path)
        assert_same(masters(for_inference.module), masters(engine.module))

    run_ranks(main, env=GLOO)
    assert "lacks extra.weight, extra.bias, which keep their present values" in capfd.readouterr().err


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


def test_bad_saves_are_refused_on_all_ranks_and_write_nothing(tmp_path):
    def main():
        engine = tiny_engine(config(1) | {"checkpoint": {"tag_validation": "Fail"}})
        for arguments, words in [
            ((tmp_path, None, {"hook": print} if dist.get_rank() else {}), r"On rank 1: .*client_state\['hook'\]"),
            ((tmp_path, None, [1]), "Pass a dict"),
            ((tmp_path, f"rank{dist.get_rank()}"), "rank 1 under 'rank1'"),
            ((tmp_path, "../up"), "directly inside"),
            (("",), "Give a path"),
            (("s3://bucket/run",), "is a URL"),
        ]:
            with pytest.raises(CheckpointError, match=words):
                engine.save_checkpoint(*arguments)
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
