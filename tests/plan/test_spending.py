"""The ladder: what a budget turns on, and what it spends spare memory on."""

import dataclasses

import pytest

from truezero.config import load_settings
from truezero.config.memory import ActivationPolicy, parse_amount
from truezero.errors import ConfigError
from truezero.features.memory.activation_size import MicroBatch, ModelSizes
from truezero.features.memory.ladder import Speeds, Spending, StepProfile, plan_memory, step_seconds

GB = 10**9
# Llama 8B at stage 3 on eight GPUs with a fast link.
PEAK = 24 * GB
NODE = StepProfile(
    wanted=Spending(weights=16 * GB, gradients=32 * GB, activations=26 * GB, overlap=32 * GB),
    micro_batches=4,
    forward_seconds=0.13,
    trained_share=1.0,
    gradient_numel=8 * GB,
    gradient_itemsize=2,
    wire_itemsize=2,
    reductions=35,
    speeds=Speeds(link=400e9, memory=2.7e12),
)
PCIE = dataclasses.replace(NODE, speeds=Speeds(link=23e9, memory=2.7e12))
ALL_ON = ActivationPolicy(2048, 8192, True)
LONG = MicroBatch(ModelSizes(4096, 14336, 32, 128256, 2), tokens=1 << 17, checkpointing=True, allowed=ALL_ON)


def choose(profile, budget):
    return plan_memory(budget, PEAK, profile=profile).spending


def test_a_shrinking_budget_spends_less_and_then_saves_the_cheapest_first():
    peak = PEAK + LONG.nbytes(ActivationPolicy())
    plans = {
        budget: plan_memory(budget, peak, batch=LONG, profile=NODE) for budget in range(400 * GB, 40 * GB, -9 * GB)
    }
    assert list(dict.fromkeys(tuple(plan.policy.names) for plan in plans.values())) == [
        tuple(ALL_ON.names[:count]) for count in range(4)
    ]
    for budget, plan in plans.items():
        assert plan.peak == PEAK + LONG.nbytes(plan.policy) and plan.peak + sum(plan.spending) <= budget


def test_a_setting_that_the_config_turns_off_stays_off():
    plan = plan_memory(1, 400 * GB, batch=LONG._replace(allowed=ALL_ON._replace(tiled_mlp=0)), profile=NODE)
    assert plan.policy.names == ["chunked_loss", "offload_activations"] and not any(plan.spending)


def test_a_model_without_checkpointing_is_not_offloaded():
    assert plan_memory(1, 400 * GB, batch=LONG._replace(checkpointing=False)).policy.names == ALL_ON.names[:2]


@pytest.mark.parametrize("measured", [NODE, PCIE])
def test_more_memory_is_never_slower_and_never_overspent(measured):
    budgets = range(20 * GB, 140 * GB, 10 * GB)
    choices = [choose(measured, budget) for budget in budgets]
    seconds = [step_seconds(measured, choice) for choice in choices]
    assert choices[0] == Spending() and seconds == sorted(seconds, reverse=True)
    for budget, choice in zip(budgets[1:], choices[1:], strict=True):
        assert PEAK + sum(choice) <= budget
        assert all(map(int.__le__, choice, measured.wanted))


def test_a_fast_link_favours_activations_and_a_slow_one_weights():
    assert choose(NODE, 34 * GB).activations > 5 * GB
    assert choose(PCIE, 34 * GB).weights == 10 * GB


def test_gradients_are_summed_locally_only_where_that_is_faster():
    assert choose(NODE, 200 * GB).gradients == 0
    assert choose(PCIE, 200 * GB).gradients > 0


@pytest.mark.parametrize(
    ("given", "nbytes"),
    [("72GB", 72 * GB), (" 1.5 gib ", 3 << 29), ("90%", 72 * GB), ("50 %", 40 * GB), (7.2e10, 72 * GB)],
)
def test_amounts(given, nbytes):
    assert parse_amount(load_settings({"truezero": {"memory_budget": given}}).truezero.memory_budget).in_bytes(
        80 * GB
    ) == pytest.approx(nbytes)


@pytest.mark.parametrize("given", [72, 0.9, "72", "0GB", "-1GB", "120%", "nan%", "inf", "lots", "", True, ["72GB"]])
def test_an_unclear_amount_is_refused(given):
    with pytest.raises(ConfigError, match=r"memory_budget.*72GB"):
        load_settings({"truezero": {"memory_budget": given}})


def test_the_launcher_wins_over_the_config(monkeypatch):
    monkeypatch.setenv("TRUEZERO_MEMORY_BUDGET", "80%")
    assert load_settings({}).truezero.memory_budget == "80%"
    assert load_settings({"truezero": {"memory_budget": "1GB"}}).truezero.memory_budget == "80%"
