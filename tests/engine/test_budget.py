"""The memory budget on CPU ranks. Most of its tests are in tests/device."""

import pytest

from device.test_budget import SETTINGS, Checkpointed, budgeted, loss_on, one_rank_grows
from support.pool import pooled
from support.training import adamw, parity
from truezero.config import load_settings
from truezero.errors import ConfigError


@pytest.mark.parametrize("settings", SETTINGS)
@pooled(ranks=3)
def test_the_numbers_are_those_of_one_process(settings):
    parity(Checkpointed, budgeted(SETTINGS[settings], "90%"), loss_on(one_rank_grows), adamw, steps=6)


@pytest.mark.parametrize(
    "amount", [72, 0.9, "72", "0GB", "-1GB", "0%", "101%", "nan%", "lots", "1,5GB", "", True, ["72GB"]]
)
def test_a_bad_amount_is_refused_with_an_example(amount):
    with pytest.raises(ConfigError, match=r"memory_budget.*72GB"):
        load_settings({"truezero": {"memory_budget": amount}})


def test_the_launcher_overrides_the_config(monkeypatch):
    monkeypatch.setenv("TRUEZERO_MEMORY_BUDGET", "50%")
    for config in ({}, {"truezero": {"memory_budget": "72GB"}}):
        assert load_settings(config).truezero.memory_budget == "50%"
