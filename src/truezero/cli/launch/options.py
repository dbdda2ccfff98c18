"""The options of `truezero run`: torchrun's own parser, with those of the `deepspeed` command added."""

import argparse
import ast
import contextlib
import importlib.machinery
import math
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from torch.distributed.run import get_args_parser

from truezero.config.blocks import parse_steps
from truezero.config.limits import NEVER_SECONDS, path_fault
from truezero.config.memory import parse_amount
from truezero.errors import UsageError

# Any of these marks a command line that was written for the `deepspeed` command.
_DEEPSPEED_PLACEMENT = ("num_gpus", "num_nodes", "include", "exclude", "hostfile", "no_ssh")
_LOCAL_RANK_SPELLINGS = ("--local_rank", "--local-rank")


def _count(text: str) -> int | None:
    if text == "-1":  # how the `deepspeed` command spells "all"
        return None
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    def check(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} {error}") from None
        return text

    return check


def _parser() -> argparse.ArgumentParser:
    parser = get_args_parser()
    parser.prog = "truezero run"
    parser.usage = "truezero run [options] script.py [arguments of the script]"
    parser.description = (
        "Start a script on one rank per GPU, with `import deepspeed` giving truezero. "
        "Takes the options of torchrun and of the deepspeed command."
    )
    parser.set_defaults(nproc_per_node=os.environ.get("PET_NPROC_PER_NODE"))
    parser.set_defaults(master_addr=os.environ.get("PET_MASTER_ADDR"), master_port=os.environ.get("PET_MASTER_PORT"))
    parser.set_defaults(node_rank=os.environ.get("PET_NODE_RANK"), local_rank=None)

    add = parser.add_argument_group("options of truezero").add_argument
    add("--audit", action="store_true", help="Check that the first steps compute what they should.")
    add("--fast", action="store_true", help="Skip padding and repeated prompts, balance ranks, and use idle memory.")
    size, steps = _checked_by(parse_amount), _checked_by(parse_steps)
    add("--profile", dest="profile_steps", action="store_const", const="5-6", help="Say where steps 5 and 6 lose time.")
    add("--profile-steps", type=steps, metavar="A-B", help="The same for these steps. Both write a trace of all ranks.")
    add("--memory-budget", type=size, metavar="SIZE", help="Spend this much of each GPU on speed: 72GB, or 90%%.")
    add("--local_rank", "--local-rank", action="store_true", default=None, help="Pass --local_rank=N to the script.")

    add = parser.add_argument_group("options of the deepspeed command").add_argument
    add(
        "--no_local_rank",
        "--no-local-rank",
        dest="local_rank",
        action="store_false",
        default=None,
        help="Never pass --local_rank.",
    )
    add("--num_gpus", "--num-gpus", "--num_accelerators", type=_count, metavar="N", help="Ranks on each node.")
    add("--num_nodes", "--num-nodes", type=_count, metavar="N", help="Use the first N hosts of the hostfile.")
    add("-H", "--hostfile", metavar="FILE", help="A file with a line `NAME slots=N` for each host.")
    add("-i", "--include", metavar="SPEC", help="Use only these hosts and devices, such as a@b:0,2 or localhost:1,3.")
    add("-e", "--exclude", metavar="SPEC", help="Leave out these hosts and devices.")
    add("--no_ssh", "--no-ssh", action="store_true", help="Start only the node that --node_rank names.")
    add("--force_multi", action="store_true", help="Use ssh even for a single host.")
    add("--ssh_port", type=_count, metavar="PORT", help="The port of ssh on the hosts.")
    add("--venv_script", metavar="FILE", help="A shell script to source on each host first.")
    add("--launcher", default="ssh", help="ssh or pdsh; both use ssh.")
    add("--enable_each_rank_log", metavar="DIR", help="Write each rank's output to files under DIR.")
    add("--bind_cores_to_rank", action="store_true", help="Pin each rank to its share of the cores.")
    add("--bind_core_list", metavar="CORES", help="The cores to share out, such as 0-7,16-23.")
    add("--no_ssh_check", "-q", "--quiet", action="store_true", help="No effect.")
    add("--log_level", help="No effect: the launcher prints only errors.")
    add("--launcher_args", "--autotuning", dest="refused", action=_Refuse, help=argparse.SUPPRESS)
    add("--save_pid", dest="refused", nargs=0, action=_Refuse, help=argparse.SUPPRESS)
    return parser


class _Refuse(argparse.Action):
    def __call__(self, parser: object, namespace: object, values: object, option_string: str | None = None) -> None:
        instead = {
            "--launcher_args": "Put options for ssh into ~/.ssh/config",
            "--autotuning": "`truezero plan` estimates the memory of a config",
            "--save_pid": "The shell's $! is the launcher, and a SIGTERM to it ends all ranks",
        }
        if values != "":
            raise UsageError(f"{option_string} is not supported. {instead[str(option_string)]}.")


def _script_position(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Where the launcher's options end. Left to argparse, a script's `--log` would be refused as ambiguous."""
    flags = [name for action in parser._actions if action.nargs == 0 for name in action.option_strings]
    valued = [name for action in parser._actions if action.nargs != 0 for name in action.option_strings]
    position = 0
    while position < len(arguments) and (word := arguments[position]).startswith("-"):
        if word == "--":
            return position + 1
        position += 2 if word not in flags and any(name.startswith(word) for name in valued) else 1
    return position


def _source_of(args: argparse.Namespace) -> Path | None:
    """The file that the ranks will run, found without importing anything."""
    if args.no_python:
        return None
    if not args.module:
        return Path(args.training_script)
    folders, spec = [os.getcwd(), *sys.path], None
    for part in [*args.training_script.split("."), "__main__"]:
        if not folders or (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
            break
        folders = list(spec.submodule_search_locations or []) if spec.origin else [f"{f}/{part}" for f in folders]
    return Path(spec.origin) if spec and spec.origin else None


def _declared_local_rank(source: Path | None) -> str | None:
    """The spelling of `--local_rank` that the script holds as a string, if any. Comments do not count."""
    try:
        tree = ast.parse(source.read_bytes() if source else "")
    except (OSError, SyntaxError, ValueError):
        return None
    strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return next((spelling for spelling in _LOCAL_RANK_SPELLINGS if spelling in strings), None)


def _local_rank_option(args: argparse.Namespace) -> str | None:
    """The spelling of `--local_rank` to pass, or None. `deepspeed` always passes it, and torchrun never."""
    if args.local_rank is False:
        return None
    asked = args.local_rank or any(getattr(args, name) for name in _DEEPSPEED_PLACEMENT)
    return _declared_local_rank(_source_of(args)) or ("--local_rank" if asked else None)


def _check(args: argparse.Namespace) -> None:
    if args.launcher.lower() not in ("ssh", "pdsh"):
        raise UsageError(
            f"--launcher {args.launcher} is not supported. Let it start `truezero run --no_ssh --node_rank N` "
            "or `truezero run --nnodes N --rdzv-endpoint HOST:PORT --rdzv-backend c10d` once on each node."
        )
    if args.module and args.no_python:
        raise UsageError("--module and --no_python contradict each other. Keep one.")
    if args.include and args.exclude:
        raise UsageError("--include and --exclude contradict each other. Keep one.")
    if (args.include or args.exclude) and (args.num_gpus or args.num_nodes or args.nproc_per_node):
        raise UsageError("--include and --exclude fix the numbers of nodes and ranks. Leave out the counts.")
    if args.num_gpus and args.nproc_per_node not in (None, str(args.num_gpus)):
        raise UsageError(f"--num_gpus {args.num_gpus} contradicts --nproc-per-node {args.nproc_per_node}. Keep one.")
    if args.master_port is not None and not 0 <= args.master_port < 2**16:
        raise UsageError(f"--master_port {args.master_port} is not a port. Give a number up to 65535.")
    if args.no_python and not shutil.which(args.training_script):
        raise UsageError(f"There is no program {args.training_script} that can be run.")
    if not args.no_python and not args.module and not os.path.exists(args.training_script):
        raise UsageError(f"There is no script {args.training_script} in {os.getcwd()}. For a module, add --module.")


def _check_paths(args: argparse.Namespace) -> None:
    for name in ("training_script", "hostfile", "venv_script", "log_dir", "enable_each_rank_log"):
        if (path := getattr(args, name)) and (fault := path_fault(path)):
            subject = "The script" if name == "training_script" else f"--{name}"
            raise UsageError(f"{subject} is {path!r:.200}, which {fault}. Check the path.")


def _whole_seconds(name: str, value: str | int, may_be_zero: bool) -> int:
    with contextlib.suppress(ValueError):
        if (seconds := float(str(value))) > 0 or (may_be_zero and seconds == 0):
            return math.ceil(min(seconds, NEVER_SECONDS))
    raise UsageError(f"{name} is {value!r:.60}. Give a positive number of seconds.")


def _limit_timeouts(args: argparse.Namespace) -> None:
    if not 0 < args.monitor_interval < NEVER_SECONDS:
        raise UsageError(f"--monitor-interval is {args.monitor_interval}. Give the seconds between checks, such as 1.")
    if getattr(args, "shutdown_timeout", None) is not None:  # older releases of torch lack the option
        args.shutdown_timeout = _whole_seconds("--shutdown-timeout", args.shutdown_timeout, may_be_zero=True)
    entries = args.rdzv_conf.split(",")
    for index, entry in enumerate(entries):
        key, _, value = (part.strip() for part in entry.partition("="))
        if key.endswith("timeout"):
            entries[index] = f"{key}={_whole_seconds(f'--rdzv-conf {key}', value, may_be_zero=key == 'timeout')}"
    args.rdzv_conf = ",".join(entries)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    end = _script_position(parser, arguments) + 1
    args = parser.parse_args(arguments[:end])
    args.training_script_args = arguments[end:]
    _check_paths(args)
    _check(args)
    _limit_timeouts(args)
    args.local_rank_option = _local_rank_option(args)
    if args.enable_each_rank_log:
        args.log_dir, args.redirects = args.enable_each_rank_log, "3"
    return args
