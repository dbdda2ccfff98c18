"""Timeouts, paths and numbers of keys that the system cannot take."""

import math
from datetime import timedelta

import pytest
import torch.distributed as dist

from support.checkpoints import own_batch, tiny_engine
from support.ranks import run_ranks
from support.training import config, train
from truezero import init_distributed
from truezero.config import load_settings, read_config
from truezero.config.limits import NEVER_SECONDS
from truezero.config.review import review
from truezero.core.runtime import runtime
from truezero.errors import ConfigError

bad_paths = pytest.mark.parametrize(
    "path", ["a\0b", "a\ud800", "a" * 300, "a/" * 3000], ids=lambda path: str(len(path))
)


@pytest.mark.parametrize("seconds", [1e10, 1e18, "1e300", math.inf])
def test_a_huge_timeout_means_never(seconds):
    assert load_settings({"truezero": {"rank_timeout_seconds": seconds}}).rank_timeout_seconds == NEVER_SECONDS


@pytest.mark.parametrize("seconds", [0, -1, math.nan])
def test_a_timeout_must_be_positive(seconds):
    with pytest.raises(ConfigError, match=r"rank_timeout_seconds.*greater than 0"):
        load_settings({"truezero": {"rank_timeout_seconds": seconds}})


@pytest.mark.parametrize("text", ["1e10", "inf"])
def test_a_huge_timeout_in_the_environment_means_never(monkeypatch, text):
    monkeypatch.setenv("TRUEZERO_RANK_TIMEOUT", text)
    assert load_settings({}).rank_timeout_seconds == NEVER_SECONDS


def test_nan_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("TRUEZERO_RANK_TIMEOUT", "nan")
    with pytest.raises(ConfigError, match="TRUEZERO_RANK_TIMEOUT is 'nan'"):
        load_settings({})


def test_ranks_train_with_the_longest_timedelta():
    def main():
        init_distributed(timeout=timedelta.max)
        train(tiny_engine(config(3)), range(1), own_batch)
        dist.barrier()
        return runtime.world.watchdog.timeout.total_seconds()

    assert run_ranks(main) == [NEVER_SECONDS] * 2


@pytest.mark.parametrize("timeout", [timedelta(0), timedelta(-1), math.nan, "60", True])
def test_init_distributed_refuses_a_bad_timeout(timeout):
    with pytest.raises(ConfigError, match="timeout of init_distributed"):
        init_distributed(timeout=timeout)


@bad_paths
def test_an_unusable_config_path_is_refused(path):
    with pytest.raises(ConfigError, match=r"config file.*the path (has a|is longer)"):
        read_config(path)


def test_a_config_string_with_a_lone_surrogate_is_refused():
    with pytest.raises(ConfigError, match="not text"):
        read_config('{"_": "\ud800"}')


@bad_paths
@pytest.mark.parametrize(
    "key",
    ["zero_optimization.offload_param.nvme_path", "csv_monitor.output_path", "tensorboard.job_name", "audit.output"],
)
def test_an_unusable_path_in_the_config_is_refused(key, path):
    given = path
    for name in reversed(key.split(".")):
        given = {name: given}
    given.setdefault("zero_optimization", {})["stage"] = 3
    with pytest.raises(ConfigError, match=rf"{key} = .*The path (has a|is longer)"):
        load_settings(given)


@pytest.mark.parametrize("output", ["/", "~no-such-user/audit.json"])
def test_the_audit_needs_a_file_to_write(output):
    with pytest.raises(ConfigError, match=r"audit\.output"):
        load_settings({"audit": {"output": output}})


def test_a_flood_of_unknown_keys_is_one_error():
    settings, [finding] = review({f"key{index}": 1 for index in range(40_000)})
    assert settings is None and "key0 = 1: One of 40,000 unknown keys" in str(finding)


def test_a_flood_of_comments_is_accepted():
    settings, findings = review({f"_note{index}": 1 for index in range(40_000)} | {"train_batch_size": 8})
    assert (settings.train_batch_size, len(findings)) == (8, 1)
