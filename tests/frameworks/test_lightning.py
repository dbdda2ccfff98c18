import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from omegaconf import DictConfig, OmegaConf

from frameworks import lightning_job as job
from support.ranks import free_port, run_ranks
from support.slow_saves import write_only_when_awaited
from truezero.checkpoint import codec, writer
from truezero.errors import UsageError

STAGES = pytest.mark.parametrize("stage", [2, 3])
FIRST, LAST = "epoch=0.ckpt", "epoch=1.ckpt"


def launch(script):
    """Lightning starts no ranks of its own where it finds those of torchrun."""
    torchrun = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return run_ranks(script, env=torchrun)


def fit(folder, stage, model=lambda: job.Regression(job.Options()), start=None):
    """Each rank's losses, its validation loss at the end of `fit`, and that of a `validate` afterwards."""

    def script():
        trainer, module = job.trainer(folder, job.strategy(stage) if stage else "ddp"), model()
        trainer.fit(module, job.loader(), job.loader(1), ckpt_path=start)
        assert not stage or trainer.strategy.model.zero_optimization_stage() == stage
        result = {"losses": module.losses, "validation": trainer.callback_metrics["validation"].item()}
        return result | {"afterwards": trainer.validate(module, job.loader(2), verbose=False)}

    return launch(script)


def converted(folder):
    convert_zero_checkpoint_to_fp32_state_dict(folder / LAST, folder / "whole.ckpt")
    return folder / "whole.ckpt"


def weights(file):
    return dict(torch.load(file, weights_only=False)["state_dict"])


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder and the results of a whole run, by stage. DDP is under None."""
    done = {}

    def run(stage):
        if stage not in done:
            folder = tmp_path_factory.mktemp("run")
            done[stage] = folder, fit(folder, stage)
        return done[stage]

    return run


@STAGES
def test_fit_and_validate_give_the_losses_of_ddp(runs, stage):
    assert_same(runs(stage)[1], runs(None)[1])


def test_a_model_built_in_configure_model_trains_as_under_ddp(runs, tmp_path):
    assert_same(fit(tmp_path, 3, job.BuiltLate), runs(None)[1])


class ClipsItself(job.Regression):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        if self.global_step % 2:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)


VARIANTS = {
    "leftover batches": (job.Regression, {}, {"accumulate_grad_batches": 4}),
    "auto": (job.Regression, {"gradient_clipping": "auto"}, {"gradient_clip_val": 0.05}),
    "below the config's limit": (job.Regression, {"gradient_clipping": 1.0}, {"gradient_clip_val": 0.05}),
    "by value": (job.Regression, {}, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "in a hook": (ClipsItself, {}, {"gradient_clip_val": 0.05}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_accumulation_and_clipping_are_those_of_ddp(name, tmp_path):
    kind, config, options = VARIANTS[name]

    def losses(stage):
        module, strategy = kind(job.Options()), job.strategy(stage, **config) if stage else "ddp"
        job.trainer(tmp_path / str(stage), strategy, **options).fit(module, job.loader())
        return module.losses

    assert_same(launch(lambda: losses(2)), launch(lambda: losses(None)))


def test_the_strategy_refuses_to_train_on_deepspeed_itself(monkeypatch):
    strategy = job.strategy(2)
    monkeypatch.setattr("deepspeed.__version__", "0.20.3")
    with pytest.raises(UsageError, match="DeepSpeed itself was imported"):
        strategy.setup_environment()


@STAGES
def test_a_converted_checkpoint_has_the_weights_of_ddp(runs, stage):
    module = job.Regression.load_from_checkpoint(converted(runs(stage)[0]), weights_only=False)
    assert module.hparams.options == job.Options()
    assert_same(dict(module.state_dict()), weights(runs(None)[0] / LAST))


@STAGES
def test_a_resumed_run_goes_on_as_ddp_does(runs, stage, tmp_path):
    folder, results = runs(None)
    second_epoch = [result | {"losses": result["losses"][6:]} for result in results]
    assert_same(fit(tmp_path, stage, start=runs(stage)[0] / FIRST), second_epoch)
    assert_same(weights(converted(tmp_path)), weights(folder / LAST))


@STAGES
def test_validate_loads_a_checkpoint_into_a_new_model(runs, stage, tmp_path):
    path = runs(stage)[0] / LAST

    def script():
        trainer = job.trainer(tmp_path, job.strategy(stage))
        return trainer.validate(job.Regression(job.Options()), job.loader(2), ckpt_path=path, verbose=False)

    assert_same(launch(script), [result["afterwards"] for result in runs(None)[1]])


def test_plain_python_needs_no_launcher_and_no_switch(runs, tmp_path):
    environment = os.environ | {"PYTHONPATH": ""}
    subprocess.run([sys.executable, job.__file__, tmp_path], env=environment, check=True, timeout=300)
    state = convert_zero_checkpoint_to_fp32_state_dict(tmp_path / LAST, tmp_path / "whole.ckpt")
    assert_same(dict(state["state_dict"]), weights(runs(None)[0] / LAST))
    # The script's class was `__main__.Options`, which this process lacks.
    assert state["hyper_parameters"]["options"] == {"width": 7, "rate": 0.1}


def hydra_config():
    root = OmegaConf.create({"size": 7, "model": {"width": "${size}", "rate": 0.1, "betas": [0.9, "${size}"]}})
    OmegaConf.set_struct(root, True)
    return root.model


@pytest.mark.parametrize("make", [hydra_config, transformers.LlamaConfig], ids=["hydra", "transformers"])
def test_a_config_among_the_hyperparameters_comes_back(make, tmp_path):
    fit(tmp_path, 2, lambda: job.Regression(job.Options(), make()))
    got = job.Regression.load_from_checkpoint(converted(tmp_path), weights_only=False).hparams.more
    assert type(got) is type(make())
    assert got == make()


def test_hyperparameters_that_are_one_hydra_config_come_back(tmp_path):
    fit(tmp_path, 3, lambda: job.FromOneConfig(hydra_config()))
    got = job.FromOneConfig.load_from_checkpoint(converted(tmp_path), weights_only=False).hparams
    assert type(got) is DictConfig
    assert got == {"width": 7, "rate": 0.1, "betas": [0.9, 7]}


def test_save_top_k_keeps_a_whole_checkpoint_while_the_next_is_written(tmp_path):
    def script():
        write_only_when_awaited()
        trainer, seen = job.trainer(tmp_path, job.strategy(2, checkpoint={"async_save": True})), []
        trainer.checkpoint_callback.save_top_k, remove = 1, trainer.strategy.remove_checkpoint

        def remove_and_look(path):
            remove(path)
            seen.append([each.parts[-3] for each in tmp_path.glob("*.ckpt/*/manifest.json")])

        trainer.strategy.remove_checkpoint = remove_and_look
        trainer.fit(job.Regression(job.Options()), job.loader(), job.loader(1))
        writer.finish_background_save()
        return seen

    assert launch(script)[0] == [[LAST]]


def round_trip(value):
    return codec.decode(codec.encode(value, "client_state"), "client_state")


def test_a_hydra_config_keeps_its_flags_and_missing_values():
    config = OmegaConf.create({"later": "???", "items": [{"a": None}]}, flags={"struct": True, "readonly": True})
    got = round_trip(config)
    assert OmegaConf.to_container(got) == OmegaConf.to_container(config)
    assert OmegaConf.is_missing(got, "later") and OmegaConf.is_struct(got) and OmegaConf.is_readonly(got)


@pytest.mark.parametrize("text", ["${oc.env:HOME}", r"\${oc.env:HOME}", r"a\\${b} \ ${c}"])
def test_no_interpolation_comes_back_live(text):
    data = ["dict", [["text", text], ["nested", ["tuple", [text]]]]]
    tree = codec.bytes_tensor(json.dumps(["omegaconf", [data, None, None]]).encode())
    got = codec.decode(safetensors.torch.save({"tree": tree}), "client_state")
    assert got.text == got.nested[0] == round_trip(got).text == text


def test_an_interpolation_that_fails_comes_back_as_text():
    assert round_trip(OmegaConf.create(["${nowhere}"]))[0] == "${nowhere}"
