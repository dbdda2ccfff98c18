import json
import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from truezero.cli.check import check
from truezero.config.review import all_keys
from truezero.config.tables import with_current_tables

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def run_check(tmp_path):
    app = typer.Typer()
    app.command()(check)

    def run(text):
        (tmp_path / "ds.json").write_text(text)
        return CliRunner().invoke(app, [str(tmp_path / "ds.json")])

    return run


def test_table_says_what_each_key_does(run_check):
    result = run_check(json.dumps({"zero_optimization": {"stage": 2, "overlap_comm": True}, "[/red]\x1b[2J": "[b]"}))
    assert result.exit_code == 0
    assert re.search(r"zero_optimization.stage +2 +works", result.output)
    assert re.search(r"zero_optimization.overlap_comm +true +no effect +Communication always", result.output)
    assert re.search(r'\[/red\]\\x1b\[2J +"\[b\]" +ignored', result.output)


def test_refusal_exits_with_1(run_check):
    result = run_check('{"tensor_parallel": {"autotp_size": 2}, "train_batch_size": 8}')
    assert result.exit_code == 1
    assert re.search(r"(?s)tensor_parallel.* refused +Tensor parallelism.*train_batch_size +8 +works", result.output)


def test_unreadable_file_exits_with_1(run_check):
    result = run_check('{"a": 1, "a": 2}')
    assert result.exit_code == 1
    assert "ds.json, line 1" in result.output


def test_page_of_keys_is_current_and_complete():
    page = (DOCS / "reference" / "keys.md").read_text(encoding="utf-8")
    assert page == with_current_tables(page), "Run: python -m truezero.config.tables docs/reference/keys.md"
    assert all(f"{name}`" in page for _, key in all_keys() if not key.block for name in key.names)
