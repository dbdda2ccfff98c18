"""Runs a job of a framework that is built on Trainer, under DDP and on truezero, and compares what each left."""

import gc
import json
import os
import subprocess
import sysconfig

import safetensors.torch
import torch
from ecosystem import jobs

from support.ranks import free_port, run_ranks
from truezero.utils.zero_to_fp32 import get_optim_files

# Adam with a small epsilon would hide a wrong scale, and magnify rounding in gradients near zero.
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "fp16": False,
    "report_to": "none",
    "disable_tqdm": True,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 3,
    "save_steps": 3,
    "logging_steps": 1,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-2,
    "weight_decay": 0.1,
    "ddp_backend": "gloo",
}


def config_file(folder, stage):
    path = folder / f"zero{stage}.json"
    path.write_text(json.dumps(jobs.config(stage)))
    return str(path)


def outcome(output):
    """The log and the weights in the job's checkpoint."""
    (state,) = output.rglob("checkpoint-*/trainer_state.json")
    history = json.loads(state.read_text())["log_history"]
    log = {key: [float(row[key]) for row in history if key in row] for key in ("loss", "grad_norm")}
    assert len(log["loss"]) == SETTINGS["max_steps"] and all(log["grad_norm"])
    (weights,) = state.parent.glob("*model.safetensors")
    return {"log": log, "weights": safetensors.torch.load_file(weights)}


def stage_of(output):
    """The stage at which truezero wrote the job's checkpoint, or None if it wrote none."""
    for latest in output.rglob("checkpoint-*/latest"):
        (file,) = get_optim_files(latest.parent / latest.read_text().strip())
        return torch.load(file)["optimizer_state_dict"]["zero_stage"]
    return None


class Comparison:
    """`train(job, output, deepspeed)` runs on each of two ranks. A job's run under DDP is made once."""

    def __init__(self, train, folder):
        self.train, self.folder, self._ddp = train, folder, {}

    def run(self, job, stage):
        output = self.folder / f"{job}-{stage}"
        deepspeed = config_file(self.folder, stage) if stage else None
        gc.freeze()
        run_ranks(lambda: self.train(job, output, deepspeed), seconds=300)
        return output

    def assert_same_as_ddp(self, job, stage, output=None):
        """`output` is the folder of a run that the test has made itself."""
        if job not in self._ddp:
            self._ddp[job] = self.run(job, None)
        output = output or self.run(job, stage)
        assert (stage_of(output), stage_of(self._ddp[job])) == (stage, None)
        jobs.assert_same(outcome(output), outcome(self._ddp[job]))


def run_enabled(command, **variables):
    """Run a framework's own command, which starts two ranks, between `truezero enable` and `truezero disable`."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())} | variables
    subprocess.run(["truezero", "enable"], env=environment, check=True)
    try:
        subprocess.run(command, env=environment, check=True, timeout=400)
    finally:
        subprocess.run(["truezero", "disable"], env=environment, check=True)


def conversations():
    """Questions, each with a good and a bad answer."""
    return list(zip(jobs.sentences(0), jobs.sentences(1), jobs.sentences(2), strict=True))
