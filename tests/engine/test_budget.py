"""The memory budget on CPU ranks. Most of its tests are in tests/device."""

import pytest

from device.test_budget import SETTINGS, Checkpointed, budgeted, loss_on, one_rank_grows
from support.pool import pooled
from support.training import adamw, parity
from truezero.config import load_settings
from truezero.errors import ConfigError
from truezero.features.memory import host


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


CGROUPS = {
    "0::/job/step": ("job", {"memory.max": 900, "memory.current": 700, "memory.stat": "anon 600\ninactive_file 100"}),
    "4:memory:/job/step\n0::/": (
        "memory/job",
        {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 700, "memory.stat": "total_inactive_file 100"},
    ),
}


@pytest.mark.parametrize("membership", CGROUPS, ids=["version 2", "version 1"])
def test_host_memory_ends_at_the_limit_of_an_enclosing_cgroup(membership, tmp_path, monkeypatch):
    folder, files = CGROUPS[membership]
    (tmp_path / folder / "step").mkdir(parents=True)
    for name, text in (files | {"step/memory.max": "max", "step/memory.current": 5}).items():
        (tmp_path / folder / name).write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    assert host.host_memory() == (900, 300)


def test_the_launcher_overrides_the_config(monkeypatch):
    monkeypatch.setenv("TRUEZERO_MEMORY_BUDGET", "50%")
    for config in ({}, {"truezero": {"memory_budget": "72GB"}}):
        assert load_settings(config).truezero.memory_budget == "50%"
