"""A built wheel and an install from git each run a DeepSpeed script from outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from cli.commands import write

CHECKOUT = Path(__file__).resolve().parents[2]
NATIVE_SCRIPT = """
    import argparse, importlib.metadata, json
    import deepspeed, torch, truezero
    from deepspeed.ops.adam import FusedAdam

    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, required=True)
    args = deepspeed.add_config_arguments(parser).parse_args()
    model = torch.nn.Linear(4, 1)
    engine, *_ = deepspeed.initialize(args=args, model=model, optimizer=FusedAdam(model.parameters(), lr=0.05))
    losses = []
    for _ in range(30):
        loss = (engine(torch.eye(4)) - 3).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    if args.local_rank == 0:
        seen = {"losses": losses, "files": [deepspeed.__file__, truezero.__file__]}
        json.dump(seen | {"version": importlib.metadata.version("deepspeed")}, open("seen.json", "w"))
"""


def call(*command, folder=None):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not (CHECKOUT / ".git").exists() or not shutil.which("git"), reason="needs a git checkout")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_a_native_script(tmp_path, source):
    home = tmp_path / "env"
    venv.create(home)
    # The dependencies are borrowed from this environment; its .pth files, and so the checkout, are not.
    (packages,) = home.glob("lib/*/site-packages")
    package = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, CHECKOUT)
        (package,) = tmp_path.glob("truezero-*.whl")
    call(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", package)
    write(packages / "borrowed.pth", sysconfig.get_path("purelib"))

    write(tmp_path / "train.py", NATIVE_SCRIPT)
    write(tmp_path / "ds.json", '{"train_batch_size": 8, "zero_optimization": {"stage": 3}}')
    call(home / "bin/truezero", "run", "--num_gpus", "2", "train.py", "--deepspeed_config", "ds.json", folder=tmp_path)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert all(Path(file).is_relative_to(packages) for file in seen["files"])
    assert seen["version"] == "0.20.3+truezero" and seen["losses"][-1] < seen["losses"][0] / 10
