"""Runs a job on the hosts of a hostfile.

The remote shell is given only the command that starts `remote.py`. The job itself, with the script's arguments and
the environment, goes to its standard input as JSON: no shell reads it and no process list shows it.
"""

import argparse
import contextlib
import json
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from truezero import launcher_protocol
from truezero.cli.launch import failures, hosts
from truezero.compat.runner import DEEPSPEED_ENVIRONMENT_NAME
from truezero.errors import RankError, UsageError

FAILURE_MARK = b"\0truezero failure "
_FORWARDED = ("TRUEZERO_", "NCCL", "GLOO_", "TORCH", "PYTORCH_", "PYTHON", "MLFLOW", "MV2", "UCX")
_SECONDS_TO_FAIL_ALONE = 1.0
_SECONDS_TO_STOP = 45


def _ssh(args: argparse.Namespace, host: str, command: str) -> list[str]:
    port = ["-p", str(args.ssh_port)] if args.ssh_port else []
    return ["ssh", "-o", "BatchMode=yes", "-o", "ServerAliveInterval=30", *port, host, command]


def forwarded_environment() -> dict[str, str]:
    """What the `deepspeed` command forwards: the libraries' variables, and the files of variables."""
    environment = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    for path in (Path.home() / DEEPSPEED_ENVIRONMENT_NAME, Path(DEEPSPEED_ENVIRONMENT_NAME)):
        for number, line in hosts.read_lines(path) if path.is_file() else []:
            name, equals, value = (part.strip() for part in line.removeprefix("export ").partition("="))
            if not name or not equals or "\0" in line:
                raise UsageError(f"{path}, line {number}: expected NAME=VALUE.")
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            environment[name] = value[1:-1] if quoted else value
    return environment


def _address_of(args: argparse.Namespace, host: str) -> str:
    """Ask `host` for its IP address, since its hostfile name may be an alias that only this machine's ssh knows."""
    answer = subprocess.run(_ssh(args, host, "hostname -I"), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if answer.returncode or not answer.stdout.split():
        raise RankError(
            f"Could not learn the address of {host} over ssh. "
            f"Check that `ssh {host} hostname -I` works with no password, or give --master_addr."
        )
    return answer.stdout.split()[0].decode()


class _Node:
    """One host's ssh session. Closing its standard input, or losing it, ends the ranks there."""

    def __init__(self, args: argparse.Namespace, host: str, job: bytes, ended: "queue.Queue[_Node]") -> None:
        command = f"exec {shlex.quote(sys.executable)} -m truezero.cli.launch.remote"
        if args.venv_script:
            command = f". {shlex.quote(args.venv_script)} && {command}"
        self.host = host
        self.failure: failures.Failure | None = None
        # In a session of its own, ssh survives Ctrl-C and can report that the ranks are gone.
        self.process = subprocess.Popen(
            _ssh(args, host, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.has_job = False
        self.thread = threading.Thread(target=self._serve, args=(job, ended), daemon=True)
        self.thread.start()

    def _serve(self, job: bytes, ended: "queue.Queue[_Node]") -> None:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(OSError, ValueError):  # ssh has ended already; its status says why
            self.process.stdin.write(job + b"\n")
            self.process.stdin.flush()
            self.has_job = True
        for line in self.process.stdout:
            output, mark, report = line.partition(FAILURE_MARK)
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.buffer.write(output)
                sys.stdout.buffer.flush()
            if mark:
                self.failure = failures.Failure(**json.loads(report))
                break
        if self.failure is None and (status := self.process.wait()):
            message = (
                f"The session on {self.host} ended with status {status}. Check that `ssh {self.host}` needs no "
                f"password, and that truezero is installed there for {sys.executable}."
            )
            self.failure = failures.Failure(failures.Blame.DIED, time.time(), 1, message)
        ended.put(self)

    def pass_on(self, number: int) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError, ValueError):
            os.write(self.process.stdin.fileno(), b"%d\n" % number)

    def hang_up(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):
            self.process.stdin.close()


def _stop(nodes: list[_Node]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for node in nodes:
        node.hang_up()
    with contextlib.suppress(KeyboardInterrupt):
        for node in nodes:
            node.thread.join(max(0, deadline - time.monotonic()))
    for node in nodes:
        node.process.kill()
        node.process.wait()


def _start(args: argparse.Namespace, cluster: hosts.Cluster, nodes: list[_Node], ended: "queue.Queue[_Node]") -> None:
    environment = forwarded_environment()
    try:
        args.master_addr = args.master_addr or _address_of(args, next(iter(cluster)))
        for node_rank, host in enumerate(cluster):
            placed, devices = hosts.place(args, cluster, node_rank)
            job = {"args": vars(placed), "devices": devices, "folder": os.getcwd(), "environment": environment}
            nodes.append(_Node(args, host, json.dumps(job).encode(), ended))
    except FileNotFoundError as error:
        raise UsageError("There is no ssh here. Install it, or start each node yourself with --no_ssh.") from error


def launch(args: argparse.Namespace, cluster: hosts.Cluster) -> failures.Failure | None:
    received: list[int] = []
    nodes: list[_Node] = []
    ended: queue.Queue[_Node] = queue.Queue()

    def pass_on(number: int, frame: object) -> None:
        """Each host then ends its ranks, or lets them save first."""
        received.append(number)
        if len(nodes) < len(cluster) or not all(node.has_job for node in nodes):
            raise KeyboardInterrupt
        for node in nodes:
            node.pass_on(number)

    for number in launcher_protocol.PREEMPTION_SIGNALS:
        signal.signal(number, pass_on)
    try:
        _start(args, cluster, nodes, ended)
        for _ in nodes:
            if (failure := ended.get().failure) and failure != failures.preempted():
                time.sleep(_SECONDS_TO_FAIL_ALONE)  # the node that caused the failure may report it later
                break
    except KeyboardInterrupt:
        return failures.interrupted(received[-1] if received else signal.SIGINT, time.time())
    finally:
        _stop(nodes)
    failure = failures.first(node.failure for node in nodes if node.failure)
    if received and failure and failure.blame != failures.Blame.RAISED and failure != failures.preempted():
        return failures.interrupted(received[-1], time.time())
    return failure
