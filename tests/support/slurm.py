"""A real one-node Slurm, in network and process namespaces of its own: it has only a loopback, and leaves nothing."""

import contextlib
import os
import shutil
import subprocess

import pytest

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
SchedulerParameters=sched_interval=1
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillOnBadExit=1
ReturnToService=2
SlurmdParameters=config_overrides
NodeName=localhost CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
"""
_START = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With only 127.0.0.1, Slurm resolves no name.
hostname localhost
mungekey --keyfile key
munged --force --socket "$PWD/munge" --key-file "$PWD/key" \
    --pid-file "$PWD/m.pid" --log-file "$PWD/m.log" --seed-file "$PWD/seed"
slurmctld -D > controller.log 2>&1 &
slurmd -D > node.log 2>&1 &
timeout 60 sh -c 'until sinfo -h -o %T | grep -qx idle; do sleep 0.2; done'
echo ready
read -r _
"""
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
_SPACES = {"net": "net", "uts": "uts", "mount": "mnt", "pid": "pid_for_children"}


@contextlib.contextmanager
def one_node(folder):
    """Gives a function that runs a command on the node."""
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
    if not all(map(shutil.which, programs)) or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("Needs root, and: apt install slurmctld slurmd slurm-client munge iproute2")
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*_UNSHARE, "bash", "-c", _START], cwd=folder, env=env, **pipes) as node:
        try:
            assert node.stdout.readline() == "ready\n", [path.read_text() for path in folder.glob("*.log")]
            spaces = [f"--{name}=/proc/{node.pid}/ns/{file}" for name, file in _SPACES.items()]

            def run(*command, cwd, **variables):
                entered = ["nsenter", *spaces, f"--wd={cwd}", *map(str, command)]
                done = subprocess.run(entered, env=env | variables, capture_output=True, text=True, timeout=240)
                assert done.returncode == 0, done.stderr
                return done.stdout

            yield run
        finally:
            node.kill()
