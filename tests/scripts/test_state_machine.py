"""A sample of the drawn scripts. `explore.py` runs them for as long as you like."""

import pytest

from scripts.actions import Script
from scripts.explore import run_script
from scripts.language_actions import LanguageScript
from support.ranks import run_ranks

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "ranks", "seeds"),
    [
        (Script, 3, range(4)),
        (Script, 4, range(4, 6)),
        (LanguageScript, 2, range(2)),
        pytest.param(Script, 3, range(100, 120), marks=slow),
        pytest.param(LanguageScript, 4, range(100, 106), marks=slow),
    ],
)
def test_drawn_scripts_equal_the_plain_model(tmp_path, kind, ranks, seeds):
    def run():
        for seed in seeds:
            run_script(kind, seed, tmp_path / str(seed))

    run_ranks(run, ranks, per_node=2 if ranks == 4 else None, seconds=900, env={"TRUEZERO_RANK_TIMEOUT": "120"})
