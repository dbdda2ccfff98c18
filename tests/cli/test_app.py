import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from cli.commands import write
from typer.testing import CliRunner

from truezero.cli.app import app
from truezero.compat import alias
from truezero.errors import UsageError

WHICH = "import importlib.metadata as m, importlib.util as u; "
WHICH += "print(m.version('deepspeed'), u.find_spec('deepspeed').origin)"


def truezero(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """A bare virtual environment, which `enable` and `disable` take for the current one."""
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths("venv", vars={"base": tmp_path / "env", "platbase": tmp_path / "env"})
    monkeypatch.setattr(sysconfig, "get_path", paths.get)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return Path(paths["purelib"]), Path(paths["scripts"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.is_symlink()}


def test_enable_shadows_an_installed_deepspeed_and_disable_leaves_no_trace(environment, tmp_path):
    packages, scripts = environment
    (packages / "deepspeed-0.1.dist-info").mkdir()
    write(packages / "deepspeed-0.1.dist-info/METADATA", "Name: deepspeed\nVersion: 0.1\n")
    write(packages / "deepspeed.py", "")
    write(scripts / "deepspeed", "the real command")
    before = contents(tmp_path)

    def which():
        return subprocess.check_output([scripts / "python", "-c", WHICH], text=True).split()

    truezero("enable")
    truezero("enable")
    assert which() == [alias.__version__, str(alias.SITE / "deepspeed/__init__.py")]
    assert before.items() < contents(tmp_path).items()
    assert "on for this environment" in truezero("report")
    truezero("disable")
    assert which()[0] == "0.1"
    assert contents(tmp_path) == before
    assert "was not switched on" in truezero("disable")


@pytest.mark.slow
def test_enable_provides_the_deepspeed_command(environment, tmp_path):
    command = environment[1] / "deepspeed"
    truezero("enable")
    script = write(tmp_path / "script.py", "import sys; print(*sys.argv[1:])")
    assert subprocess.check_output([command, script, "a b"], text=True) == "--local_rank=0 a b\n"
    truezero("disable")
    assert not command.exists()


def test_enable_that_cannot_write_says_so_and_changes_nothing(environment):
    packages, scripts = environment
    scripts.rename(scripts.with_name("moved"))
    with pytest.raises(UsageError, match=r"Cannot write .*truezero run"):
        alias.enable()
    assert not os.listdir(packages)


def test_report_names_versions_and_devices():
    rows = dict(line.split("  ", 1) for line in truezero("report").splitlines())
    assert rows["torch"].strip() == torch.__version__
    assert rows["python"].strip() == sys.version.split()[0]
    assert "gloo" in rows["backends"]


def test_help_lists_the_commands():
    assert all(name in truezero("--help") for name in ("run", "export", "enable", "disable", "report"))


def test_help_and_check_import_no_torch(tmp_path):
    config = {
        "bf16": {"enabled": True},
        "data_types": {"param_dtype": "bf16"},
        "torch_autocast": {"enabled": True},
        "zero_optimization": {"stage": 3},
        "optimizer": {"type": "rmsprop"},
        "scheduler": {"type": "StepLR", "params": {"step_size": 2}},
        "truezero": {"memory_budget": "90%"},
    }
    accepted = write(tmp_path / "accepted.json", json.dumps(config))
    refused = write(tmp_path / "refused.json", json.dumps(config | {"optimizer": {"type": "RMSpropp"}}))
    commands = [["--help"], ["plan", "--help"], ["check", str(accepted)], ["check", str(refused)]]
    script = f"""
import sys
from truezero.cli import main
statuses = []
for sys.argv[1:] in {commands}:
    try:
        main()
    except SystemExit as exit:
        statuses.append(exit.code)
print(statuses, sorted({{"torch", "numpy", "transformers"}} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines()[-1] == "[0, 0, 0, 1] []"
    assert "Did you mean RMSprop?" in output
