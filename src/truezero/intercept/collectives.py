"""Sees the script's own collectives, so that a rank serves the others while it waits and writes to weights are found.

The hook is a kernel of torch's `c10d` operators. Every form of a collective reaches those: `torch.distributed` however
it was imported, the functional collectives, compiled code and C++. Only a process group that is written in Python
bypasses them, so its methods are patched.
"""

import atexit
import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from truezero import torch_private
from truezero.execution.runtime import runtime
from truezero.intercept.gather_on_use import unsharded
from truezero.intercept.patching import patched
from truezero.params.sharded_parameter import raw_data
from truezero.params.writes import track_alias
from truezero.torch_private import POINT_TO_POINT

_COLLECTIVE_METHOD = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce(_scatter)?|broadcast|gather|scatter|(monitored_)?barrier)"
    r"(_into)?(_tensor|_single|_base)?(_coalesced)?"
)
# In torch's thread-local storage while a method of a Python process group runs.
_INSIDE = "truezero inside a process group"
# In the metadata of an autograd node whose backward has called an all-reduce or a reduce-scatter: that group's ranks.
SUMMED_OVER = "truezero summed over"


def watch_collectives() -> None:
    """All ranks call this in step."""
    if runtime.script_waits.patches is not None or runtime.world.default_group is not dist.group.WORLD:
        return
    runtime.script_waits.patches = patches = contextlib.ExitStack()
    # A kernel cannot remove itself while it runs, so it stays, and does nothing once the patches have gone.
    runtime.collective_kernels = runtime.collective_kernels or torch_private.around_collectives(_on_collective)
    patches.enter_context(patched(dist.ProcessGroup, "shutdown", _leaving(dist.ProcessGroup.shutdown)))
    patches.enter_context(patched(*torch_private.NEW_GROUP, _waiting_first(getattr(*torch_private.NEW_GROUP))))
    for kind, name in _python_collectives(dist.ProcessGroup):
        patches.enter_context(patched(kind, name, _as_operator(name, vars(kind)[name])))
    atexit.register(_at_exit)
    patches.callback(atexit.unregister, _at_exit)


@torch_private.never_compiled
def _on_collective(name: str, arguments: dict[str, Any], launch: Callable[[dict[str, Any]], Any]) -> Any:
    """Runs in place of a c10d operator. `launch(overrides)` calls the real one, with those arguments replaced."""
    group = arguments["process_group"]
    if runtime.script_waits.patches is None or runtime.world.owns(group):
        return launch({})
    runtime.script_collectives += 1
    if "reduce" in name and (node := torch_private.running_node()) is not None:
        node.metadata[SUMMED_OVER] = torch_private.ranks_in_this_job(group) or ()
    tensors: list[Tensor] = []
    torch_private.map_instances(Tensor, tensors.append, arguments)
    infos = [info for tensor in tensors if (info := runtime.registry.owner_of(tensor))]
    with unsharded(infos):
        for info in infos:
            track_alias(info)  # These operators do not mark what they write.
        if name not in POINT_TO_POINT and (ranks := torch_private.ranks_in_this_job(group)):
            runtime.script_waits.before_collective(ranks, _timeout(group, arguments.get("timeout", -1)))
        # gloo may copy again when the script waits, by when a parameter could be resharded. So it gets an alias.
        lists = {key: value for key, value in arguments.items() if infos and isinstance(value, Tensor | list)}
        result = launch(torch_private.map_instances(nn.Parameter, raw_data.__get__, lists))
        if infos and name not in POINT_TO_POINT:
            torch_private.wait_for_collective(result)
        return result


def _python_collectives(base: Any) -> Iterator[tuple[type, str]]:
    for kind in base.__subclasses__():
        methods = (name for name, method in vars(kind).items() if inspect.isfunction(method))
        yield from ((kind, name) for name in list(methods) if _COLLECTIVE_METHOD.fullmatch(name))
        yield from _python_collectives(kind)


def _as_operator(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if runtime.world.owns(group) or torch_private.thread_local(_INSIDE):  # A barrier may call an all-reduce.
            return method(group, *args, **kwargs)
        given = {str(position): argument for position, argument in enumerate(args)} | kwargs

        def launch(changed: dict[str, Any]) -> Any:
            with torch_private.thread_local_set(_INSIDE, True):
                merged = given | changed
                return method(group, *list(merged.values())[: len(args)], **{key: merged[key] for key in kwargs})

        return _on_collective(name, given | {"process_group": group}, launch)

    return run


def _timeout(group: Any, milliseconds: int) -> timedelta | None:
    """The one that the script has chosen for this call, or for its group if that is longer than the engine's."""
    if milliseconds > 0:
        return timedelta(milliseconds=milliseconds)
    chosen = torch_private.chosen_timeout(group)
    return chosen and max(chosen, runtime.world.watchdog.timeout)


def _waiting_first(new_group: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(new_group)
    def wait_and_create(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("use_local_synchronization") and not runtime.world.is_opening_groups:
            runtime.script_waits.before_collective(range(runtime.world.size), _timeout(runtime.world.default_group, -1))
        return new_group(*args, **kwargs)

    return wait_and_create


def _leaving(shutdown: Callable[[dist.ProcessGroup], None]) -> Callable[[dist.ProcessGroup], None]:
    """Wrap `ProcessGroup.shutdown`, so that a rank serves the others before `destroy_process_group()` closes ours."""

    def serve_and_shut_down(group: dist.ProcessGroup) -> None:
        if runtime.world.owns(group):
            error = sys.exception()
            if error is None or (isinstance(error, SystemExit) and not error.code):
                runtime.script_waits.before_leaving()
            runtime.script_waits.deactivate()
        shutdown(group)

    return serve_and_shut_down


def noting_status(exit_process: Callable[..., Any]) -> Callable[..., Any]:
    """For `sys.exit`. Python does not tell `atexit` the status, and a rank that fails must end at once."""

    @functools.wraps(exit_process)
    def note_and_exit(status: Any = None, /) -> Any:
        runtime.exits_with_failure = bool(status)
        return exit_process(status)

    return note_and_exit


def _at_exit() -> None:
    has_failed = runtime.exits_with_failure or hasattr(sys, "last_value")
    if not has_failed and (not runtime.registry.is_empty or runtime.world.coordinator.has_posted):
        runtime.script_waits.before_leaving()
