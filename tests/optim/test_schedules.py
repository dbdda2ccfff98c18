import inspect
import json
from pathlib import Path

import pytest
import torch

from truezero.config import load_settings
from truezero.config.recipes import ScheduleRecipe
from truezero.errors import ConfigError
from truezero.optim import schedules
from truezero.optim.build import build_optimizer, build_schedule

RECORDED = json.loads(Path(__file__).with_name("deepspeed_lr_schedules.json").read_text())["schedules"]


def build(config):
    settings = load_settings({"optimizer": {"type": "Adam"}} | config)
    optimizer = build_optimizer(settings.optimizer, [torch.nn.Parameter(torch.ones(1))], {})
    return optimizer.param_groups[0], build_schedule(settings.scheduler, optimizer)


@pytest.mark.parametrize("name", RECORDED)
def test_equals_deepspeed_and_resumes_at_any_step(name):
    recorded = RECORDED[name]
    group, schedule = build(recorded["config"])
    for step, lr in enumerate(recorded["lr"]):
        assert group["lr"] == pytest.approx(lr, rel=1e-6, abs=1e-12), step
        assert schedule.get_last_lr() == [group["lr"]]
        if "beta1" in recorded:
            assert group["betas"][0] == pytest.approx(recorded["beta1"][step], rel=1e-6), step
        resumed_group, resumed = build(recorded["config"])
        resumed.load_state_dict(json.loads(json.dumps(schedule.state_dict())))
        assert (resumed_group["lr"], resumed_group["betas"]) == (group["lr"], group["betas"])
        schedule.step()


def test_config_declares_exactly_the_arguments_of_each_schedule():
    assert set(ScheduleRecipe.params_of) == set(schedules.VALID_LR_SCHEDULES)
    for name, params in ScheduleRecipe.params_of.items():
        _, *arguments = inspect.signature(getattr(schedules, name)).parameters.values()
        assert {argument.name for argument in arguments} == set(params.model_fields)
        assert tuple(a.name for a in arguments if a.default is a.empty) == params.needed_keys


def test_groups_keep_their_own_peaks_and_tensor_rates_stay_tensors():
    rate = torch.tensor(0.5)
    optimizer = torch.optim.SGD([{"params": [torch.ones(1)], "lr": rate}, {"params": [torch.ones(1)], "lr": 0.25}])
    schedules.WarmupLR(optimizer, warmup_num_steps=4, warmup_type="linear").step(2)
    assert [float(rate), optimizer.param_groups[1]["lr"]] == [0.25, 0.125]
    with pytest.raises(ConfigError, match="3 values for 2 parameter group"):
        schedules.WarmupLR(optimizer, warmup_max_lr=[1, 2, 3])


def test_one_cycle_with_stairs():
    optimizer = torch.optim.SGD([torch.ones(1)])
    schedule = schedules.OneCycle(optimizer, 1, 3, cycle_first_step_size=4, cycle_first_stair_count=2)
    rates = []
    for _ in range(10):
        rates.append(optimizer.param_groups[0]["lr"])
        schedule.step()
    assert rates == [1, 1, 2, 2, 3, 2, 2, 1, 1, 1]


def test_any_torch_scheduler():
    _, schedule = build({"scheduler": {"type": "StepLR", "params": {"step_size": 3}}})
    assert (type(schedule), schedule.step_size, schedule.gamma) == (torch.optim.lr_scheduler.StepLR, 3, 0.1)
    with pytest.raises(ConfigError, match=r"StepLR do not fit.*gama.*It takes step_size, gamma"):
        build({"scheduler": {"type": "StepLR", "params": {"step_size": 3, "gama": 0.5}}})


NEEDED = {"total_num_steps": 10, "cycle_min_lr": 0.1, "cycle_max_lr": 0.2}
LENGTHS = [
    (name, key)
    for name, params in ScheduleRecipe.params_of.items()
    for key in params.model_fields
    if key.endswith(("_steps", "_size", "_count"))
]


def with_length(name, key, value):
    arguments = {needed: NEEDED[needed] for needed in ScheduleRecipe.params_of[name].needed_keys} | {key: value}
    return getattr(schedules, name)(torch.optim.Adam([torch.ones(1)]), **arguments)


@pytest.mark.parametrize("value", [-1, float("nan"), "auto"])
@pytest.mark.parametrize(("name", "key"), LENGTHS)
def test_a_class_refuses_what_is_no_length(name, key, value):
    with pytest.raises(ConfigError, match=f"{key} is {value!r}"):
        with_length(name, key, value)


@pytest.mark.parametrize(("name", "key"), LENGTHS)
def test_a_length_of_zero_is_refused_unless_it_skips_a_phase(name, key):
    if key in ("total_num_steps", "cycle_first_step_size", "lr_range_test_step_size"):
        with pytest.raises(ConfigError, match=f"{key} is 0"):
            with_length(name, key, 0)
    else:
        with_length(name, key, 0).step(5000)


def test_a_config_for_evaluation_may_have_no_steps():
    assert load_settings({"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 0}}}).scheduler


@pytest.mark.parametrize(
    ("name", "key"), [("WarmupDecayLR", "total_num_steps"), ("StepLR", "step_size"), ("CosineAnnealingLR", "T_max")]
)
def test_a_config_for_training_may_not_have_a_length_of_zero(name, key):
    with pytest.raises(ConfigError, match=f"{key} is 0"):
        build({"scheduler": {"type": name, "params": {key: 0}}})
