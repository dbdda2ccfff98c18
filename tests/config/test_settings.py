import copy
import math
import pickle

import pytest
import torch

from truezero import log
from truezero.config import Settings, load_settings
from truezero.config.keys import Verdict
from truezero.config.review import all_keys, review
from truezero.errors import ConfigError


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    monkeypatch.setattr(log, "_warned", set())
    monkeypatch.delenv("TRUEZERO_AUDIT", raising=False)
    monkeypatch.delenv("TRUEZERO_RANK_TIMEOUT", raising=False)


def zero(**keys):
    return {"zero_optimization": keys}


def nested(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


def test_defaults():
    settings = Settings()
    assert load_settings({}) == settings == pickle.loads(pickle.dumps(settings))
    assert (settings.gradient_clipping, settings.dtype, settings.zero.stage) == (1.0, torch.float32, 0)
    assert (settings.rank_timeout_seconds, settings.max_skipped_steps, settings.audit.enabled) == (1800, 20, False)
    assert settings.optimizer is settings.scheduler is settings.communication_dtype is settings.autocast_dtype is None


def test_values_as_people_write_them(tmp_path):
    config = {
        "steps_per_print": math.inf,
        "gradient_clipping": None,
        "bfloat16": {"enabled": "true"},
        "communication_data_type": "FP16",
        "torch_autocast": {"enabled": True, "dtype": torch.bfloat16},
        "optimizer": {"type": "adamw", "params": {"lr": "2e-5", "betas": [0.9, 0.95], "foreach": True}},
        **zero(
            stage="3",
            reduce_bucket_size=5e8,
            max_live_parameters="1e6",
            stage3_gather_fp16_weights_on_model_save=True,
            zero_hpz_partition_size=0,
            mics_shard_size=-1,
            cpu_offload=True,
            offload_param={"device": "NVMe", "nvme_path": tmp_path},
        ),
    }
    untouched = copy.deepcopy(config)
    settings = load_settings(config)
    assert config == untouched
    assert (settings.steps_per_print, settings.gradient_clipping) == (None, 0)
    assert (settings.dtype, settings.autocast_dtype) == (torch.bfloat16, torch.bfloat16)
    assert settings.communication_dtype == torch.float16
    assert (settings.optimizer.type, settings.optimizer.params) == ("AdamW", {"lr": 2e-5, "betas": (0.9, 0.95)})
    sharding = settings.zero
    assert (sharding.stage, sharding.reduce_bucket_size, sharding.max_live_parameters) == (3, 500_000_000, 1_000_000)
    assert sharding.gather_16bit_weights_on_model_save
    assert (sharding.hpz_partition_size, sharding.mics_shard_size) == (1, None)
    assert (sharding.offload_optimizer.device, sharding.offload_param.device) == ("cpu", "nvme")
    assert sharding.offload_param.nvme_path == str(tmp_path)


def test_auto_is_the_default_everywhere():
    for prefix, key in all_keys():
        if not prefix.startswith(("optimizer", "scheduler")):
            default = load_settings({"audit": {}}) if prefix == "audit." else Settings()
            assert load_settings(nested(prefix + key.names[0], "auto")) == default, key
    schedule = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_min_lr": 0}}
    assert load_settings({"scheduler": schedule}).scheduler.params == {"warmup_min_lr": 0}


def test_stage_3_features_are_off_at_lower_stages():
    settings = load_settings(zero(stage=2, zero_hpz_partition_size=8, offload_param={"device": "nvme"}))
    assert (settings.zero.hpz_partition_size, settings.zero.offload_param.device) == (1, "none")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_cliping": 1}, "gradient_cliping = 1: .*Did you mean gradient_clipping"),
        ({"FP16": {"enabled": True}}, "Did you mean fp16"),
        (zero(satge=3), "zero_optimization.satge.*Did you mean stage"),
        (zero(gradient_clipping=0), "Put gradient_clipping at the top level"),
        ({"offload_optimizer": {"device": "cpu"}}, "inside the zero_optimization block"),
        ({"zero_optimization.stage": 3}, "Put stage inside the zero_optimization block"),
        (zero(stage=4), "zero_optimization.stage = 4: .*less than or equal to 3"),
        (zero(stage=True), "stage = true: Should be a number"),
        (zero(stage=3, stage3_max_live_parameters=-1), "zero_optimization.stage3_max_live_parameters = -1"),
        (zero(offload_optimizer={"device": "nvme"}), "needs nvme_path"),
        (zero(zenflow={}), "ZenFlow"),
        ({"train_batch_size": 2.5}, "train_batch_size = 2.5"),
        ({"gradient_clipping": math.nan}, "finite"),
        ({"fp16": True}, "fp16 = true: Should be a block"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        ({"train_batch_size": 10, "gradient_accumulation_steps": 4}, "No number of ranks gives train_batch_size 10"),
        ({"tensor_parallel": {"autotp_size": 2}}, "Tensor parallelism"),
        ({"compile": {"deepcompile": True}}, "DeepCompile"),
        ({"amp": {"enabled": "true"}}, "Apex"),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op"),
        ({"optimizer": {"type": "OnebitAdam"}}, "1-bit"),
        ({"optimizer": {"type": "AdmaW"}}, "Did you mean AdamW"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.type: Is missing"),
        ({"optimizer": {"type": "Adam", "params": {"momentum": 0.9}}}, "momentum.*takes lr, weight_decay, betas"),
        ({"optimizer": {"type": "Adam", "params": {"betas": [0.9]}}}, "optimizer.params.betas"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "Set `gradient_clipping`"),
        ({"scheduler": {"type": "WarmupCosineLR"}}, "total_num_steps"),
        ({"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0}}}, "cycle_max_lr: Is missing"),
    ],
)
def test_refusals_name_the_key_and_the_fix(config, message):
    with pytest.raises(ConfigError, match=message):
        load_settings(config)


def test_all_problems_are_listed_at_once():
    with pytest.raises(ConfigError, match=r"(?s)steps_per_prnt.*stage = 7.*sparse_attention"):
        load_settings({"steps_per_prnt": 1, **zero(stage=7), "sparse_attention": {"mode": "fixed"}})


def test_features_that_are_off_and_what_the_libraries_add_pass_in_silence(capsys):
    config = {
        "_comment": "anything",
        "amp": {"enabled": False, "opt_level": "O2"},
        "tensor_parallel": {"autotp_size": 1},
        "compile": {"deepcompile": False, "backend": "inductor"},
        "managed_gradient_accumulation": True,
        "zero_optimization.reduce_bucket_size": 1024,
        "zero_allow_untested_optimizer": True,
        "aio": {"thread_count": 1},
        **zero(stage=0, overlap_comm=False, offload_optimizer={"device": "none", "nvme_path": None}),
    }
    assert load_settings(config) == Settings()
    assert capsys.readouterr().err == ""


def test_unknown_key_warns_once(capsys):
    for _ in range(2):
        load_settings({"my_experiment": {"seed": 1}})
    assert capsys.readouterr().err.count("my_experiment") == 1


def test_two_spellings_that_disagree_warn(capsys):
    assert load_settings({"bfloat16": {"enabled": True}, "bf16": {"enabled": False}}).dtype == torch.float32
    assert "Overridden by bf16" in capsys.readouterr().err


def test_no_key_is_declared_twice():
    paths = [(prefix, name) for prefix, key in all_keys() for name in key.names]
    assert len(paths) == len(set(paths))


@pytest.mark.parametrize("value", [[], [{}], {"x": [1]}, "text", -1, math.inf, 10**400, True], ids=range(8))
def test_any_value_under_any_key_gets_a_verdict(value):
    for prefix, key in all_keys():
        settings, findings = review(nested(prefix + key.names[0], value))
        assert (settings is None) == any(finding.verdict is Verdict.REFUSED for finding in findings)


def batch(total, micro, accumulation, ranks):
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return load_settings(dict(zip(names, (total, micro, accumulation), strict=True))).batch(ranks)


def test_batch_sizes_follow_from_each_other():
    for given in [(24, 4, 2), (None, 4, 2), (24, None, 2), (24, 4, None)]:
        assert batch(*given, ranks=3) == (24, 4, 2)
    assert batch(24, None, None, ranks=3) == batch(None, 8, None, ranks=3) == (24, 8, 1)
    assert batch(None, None, None, ranks=3) == (3, 1, 1)


def test_batch_sizes_that_contradict_show_the_arithmetic():
    with pytest.raises(ConfigError, match=r"is 48, but must equal .*_gpu 4 x .*_steps 2 x 3 rank\(s\) = 24"):
        batch(48, 4, 2, ranks=3)
    with pytest.raises(ConfigError, match=r"is 8, but must be a multiple of 3 rank"):
        batch(8, None, None, ranks=3)


def test_environment(monkeypatch):
    monkeypatch.setenv("TRUEZERO_AUDIT", "1")
    monkeypatch.setenv("TRUEZERO_RANK_TIMEOUT", "2.5")
    assert Settings().audit.enabled
    assert load_settings({"audit": {"enabled": False, "every": 5}}).audit.enabled
    assert Settings().rank_timeout_seconds == 2.5
    assert load_settings({"truezero": {"rank_timeout_seconds": 9}}).rank_timeout_seconds == 9
    monkeypatch.setenv("TRUEZERO_RANK_TIMEOUT", "soon")
    with pytest.raises(ConfigError, match="TRUEZERO_RANK_TIMEOUT is 'soon'"):
        load_settings({})


def test_quoted_arguments_of_torchs_own_classes():
    settings = load_settings(
        {
            "optimizer": {"type": "NAdam", "params": {"lr": "1e-3", "maximize": "false"}},
            "scheduler": {"type": "MultiStepLR", "params": {"milestones": ["1", "20"], "mode": "min"}},
        }
    )
    assert settings.optimizer.params == {"lr": 0.001, "maximize": False}
    assert settings.scheduler.params == {"milestones": [1, 20], "mode": "min"}


def test_an_argument_beside_params_is_refused():
    with pytest.raises(ConfigError, match=r"belongs inside optimizer\.params"):
        load_settings({"optimizer": {"type": "AdamW", "lr": 1e-5}})


@pytest.mark.parametrize(("block", "enabled"), [({}, True), ({"every": 5}, True), ({"enabled": False}, False)])
def test_an_audit_block_switches_the_audit_on(block, enabled):
    assert load_settings({"audit": block}).audit.enabled == enabled
