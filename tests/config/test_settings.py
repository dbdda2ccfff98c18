import copy
import math
import pickle
import sys

import pytest
import torch

from truezero import log
from truezero.config import Settings, load_settings
from truezero.config.auto import check_filled_in
from truezero.config.keys import Verdict
from truezero.config.recipes import OptimizerRecipe, ScheduleRecipe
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
            stage3_gather_fp16_weights_on_model_save=False,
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
    assert not sharding.gather_16bit_weights_on_model_save
    assert (sharding.hpz_partition_size, sharding.mics_shard_size) == (1, None)
    assert (sharding.offload_optimizer.device, sharding.offload_param.device) == ("cpu", "nvme")
    assert sharding.offload_param.nvme_path == str(tmp_path)


def train_with(config, own=False):
    settings = load_settings(config)
    check_filled_in(config, settings, own_optimizer=own, own_schedule=own)
    return settings


def test_auto_stops_training_under_all_but_a_few_keys():
    def passes(path):
        try:
            config = nested(path, "auto")
            if path.startswith("zero_optimization."):
                config["zero_optimization"].setdefault("stage", 3)
            return bool(train_with(config))
        except ConfigError:
            return False

    paths = [prefix + key.names[0] for prefix, key in all_keys() if key.field]
    assert {path.rpartition(".")[2].removeprefix("stage3_") for path in filter(passes, paths)} == {
        *("reduce_bucket_size", "prefetch_bucket_size", "max_live_parameters", "max_reuse_distance"),
        *("param_persistence_threshold", "model_persistence_threshold", "pin_memory", "nvme_path"),
        *("communication_data_type", "seq_parallel_communication_data_type", "data_parallel_size"),
        *("gradient_clipping", "gather_16bit_weights_on_model_save"),
    }


TOTAL, MICRO, ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
RECIPES = {
    "optimizer": {"type": "NAdam", "params": {"lr": 0.1, "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto"}},
}


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (RECIPES, "optimizer.params.weight_decay, scheduler.params.warmup_max_lr"),
        ({MICRO: 2, ACCUMULATION: "auto"}, ACCUMULATION),
        ({TOTAL: 8, MICRO: "auto", ACCUMULATION: "auto"}, f"{MICRO}, {ACCUMULATION}"),
        ({"bf16": {"enabled": "auto"}, "data_types": {"param_dtype": "bf16"}}, "bf16.enabled"),
    ],
)
def test_auto_can_be_read_but_not_trained_with(config, names):
    settings = load_settings(config)
    with pytest.raises(ConfigError, match=rf'"auto" for {names}\. '):
        check_filled_in(config, settings, own_optimizer=False, own_schedule=False)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"optimizer": {"type": "adamw", "params": {"lr": None, "fused": None}}}, "optimizer.params.lr"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": None}}}, "warmup_num_steps"),
        ({MICRO: None, ACCUMULATION: 2}, MICRO),
    ],
)
def test_null_is_no_number_to_train_with(config, name):
    with pytest.raises(ConfigError, match=rf"null for \S*{name}\. "):
        train_with(config)


def test_null_that_follows_from_other_keys_is_derived():
    schedule = {"type": "WarmupLR", "params": {"warmup_max_lr": None}}
    assert train_with({TOTAL: None, MICRO: 2, ACCUMULATION: None, "scheduler": schedule}).batch(2) == (4, 2, 1)


def test_auto_that_follows_from_other_keys_is_derived():
    assert train_with({TOTAL: 8, MICRO: 2, ACCUMULATION: "auto"}).batch(2) == (8, 2, 2)
    assert train_with({TOTAL: "auto", MICRO: 2}).batch(2) == (4, 2, 1)
    assert train_with({"fp16": {"enabled": "auto"}, "bf16": {"enabled": True}}).dtype == torch.bfloat16


def test_auto_in_a_block_that_the_script_replaces_is_harmless():
    assert train_with(RECIPES, own=True).optimizer.params == {"lr": 0.1}


def test_a_leaf_module_may_be_one_string():
    leaves = load_settings(zero(leaf_module={"classes": "Block", "names": ["a", "b"]})).zero.leaf_module
    assert (leaves.classes, leaves.names) == (["Block"], ["a", "b"])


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
        ({"hifloat8": {"enabled": True}}, "hifloat8.*8-bit"),
        ({"truezero": {"memory_budget": "7.2.1GB"}}, "memory_budget.*a size with its unit"),
        ({"truezero": {"memory_budget": "7.GB"}}, "memory_budget.*a size with its unit"),
        ({"checkpoint": {"preemption_dir": "auto"}}, "preemption_dir.*Nothing fills in"),
        ({"expert_parallel": {"enabled": "auto", "autoep_size": 2}}, "expert_parallel.enabled.*Nothing fills in"),
        ({"data_types": {"param_dtype": "bf16"}}, "param_dtype.*make the weights torch.float32"),
        ({"data_types": {"param_dtype": "fp16"}, "bf16": {"enabled": True}}, "param_dtype.*torch.bfloat16"),
        ({"bfloat16": {"enabled": True}, "bf16": {"enabled": False}}, "bfloat16.*Contradicts bf16"),
        (zero(a_feature_of_tomorrow=True), "a_feature_of_tomorrow.*would have no effect"),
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


def test_blocks_under_two_spellings_are_merged():
    old = {"enabled": "true", "bf16_master_weights_and_grads": True}
    assert load_settings({"bfloat16": old, "bf16": {"enabled": True}}).has_16_bit_masters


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


@pytest.mark.parametrize("recipe", [OptimizerRecipe, ScheduleRecipe])
def test_the_same_types_are_known_before_torch_is_imported(recipe, monkeypatch):
    with_torch = recipe._types()
    monkeypatch.delitem(sys.modules, recipe.torch_module)
    assert recipe._types() == with_torch


def test_fast_sets_the_keys_that_the_config_leaves_out(monkeypatch):
    monkeypatch.setenv("TRUEZERO_FAST", "1")
    ours = load_settings({"truezero": {"remove_padding": True, "balance_tokens": False}}).truezero
    assert (ours.remove_padding, ours.share_prefixes, ours.balance_tokens) == (True, True, False)
    assert ours.memory_budget == "90%" and ours.is_implied("memory_budget") and not ours.is_implied("remove_padding")
