"""Sees the script's own collectives, so that a rank serves the others while it waits and writes to weights are found.

The hook is a kernel of torch's `c10d` operators. Every form of a collective reaches those: `torch.distributed` however
it was imported, the functional collectives, compiled code and C++. The kernel returns when all members have arrived.
An asynchronous call from Python must return at once, with a handle of ours, so `ProcessGroup`'s methods are patched.
So are those of a process group that is written in Python, which bypass the operators.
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

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from truezero import torch_private
from truezero.core.launch_queue import Series
from truezero.core.runtime import runtime
from truezero.core.sharded_parameter import ShardedParameter, raw_data
from truezero.distributed.transfer import in_background
from truezero.semantics.gather_on_use import DeferredDetach, unsharded
from truezero.semantics.patching import patched
from truezero.semantics.proxy import Proxy
from truezero.semantics.work import ScriptWork, poll_future, wait_for_future
from truezero.semantics.writes import writes_of
from truezero.torch_private import instances_in

_COLLECTIVE_METHOD = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce(_scatter)?|broadcast|gather|scatter|(monitored_)?barrier)"
    r"(_into)?(_tensor|_single|_base)?(_coalesced)?|send|recv(_anysource)?"
)
_ROOTED = re.compile(r"(broadcast|reduce|gather|scatter)_?")
# In torch's thread-local storage while a method of a process group runs, whose call has been seen.
_INSIDE = "truezero inside a process group"
# In the metadata of an autograd node whose backward has called an all-reduce or a reduce-scatter: that group's ranks.
SUMMED_OVER = "truezero summed over"


def watch_collectives() -> None:
    """Install the kernels and patches that see the script's collectives. All ranks call this in step."""
    if runtime.script_waits.patches is not None or runtime.world.default_group is not dist.group.WORLD:
        return
    runtime.script_waits.patches = patches = contextlib.ExitStack()
    # A kernel cannot remove itself while it runs, so it stays, and does nothing once the patches have gone.
    runtime.collective_kernels = runtime.collective_kernels or torch_private.around_collectives(_on_collective, Proxy)
    patches.enter_context(patched(dist.ProcessGroup, "shutdown", _leaving(dist.ProcessGroup.shutdown)))
    patches.enter_context(patched(*torch_private.NEW_GROUP, _waiting_first(getattr(*torch_private.NEW_GROUP))))
    for kind, name in _python_collectives(dist.ProcessGroup):
        patches.enter_context(patched(kind, name, _as_operator(name, vars(kind)[name])))
    for name in filter(_COLLECTIVE_METHOD.fullmatch, list(vars(dist.ProcessGroup))):
        patches.enter_context(patched(dist.ProcessGroup, name, _NativeMethod(name)))
    patches.enter_context(patched(torch_private.FUTURE, "wait", wait_for_future))
    patches.enter_context(patched(torch_private.FUTURE, "done", poll_future))
    for module in (torch.accelerator, torch.cuda) if runtime.world.device.type != "cpu" else ():
        patches.enter_context(patched(module, "synchronize", _launching_first(module.synchronize)))
    atexit.register(_at_exit)
    patches.callback(atexit.unregister, _at_exit)


@torch_private.never_compiled
def _on_collective(name: str, arguments: dict[str, Any], launch: Callable[[dict[str, Any]], Any]) -> Any:
    """Runs in place of a c10d operator. `launch(overrides)` calls the real one, with those arguments replaced."""
    group = arguments["process_group"]
    if runtime.script_waits.patches is None or runtime.world.owns(group) or torch_private.thread_local(_INSIDE):
        return launch({})
    _note_call(name, group)
    infos = [info for tensor in instances_in(Tensor, arguments) if (info := runtime.registry.owner_of(tensor))]
    with unsharded(infos):
        for info in infos:
            writes_of(info.flat).track_alias(info)  # These operators do not mark what they write.
        # gloo may copy again when the script waits, by when a parameter could be resharded. So it gets an alias.
        lists = {key: value for key, value in arguments.items() if infos and isinstance(value, Tensor | list)}
        aliases = torch_private.map_instances(nn.Parameter, raw_data.__get__, lists)
        result = _run_blocking(name, _series(name, arguments), functools.partial(launch, aliases))
        if infos and not _is_message(name):
            torch_private.wait_for_collective(result)
        return result


def _run_blocking(name: str, series: Series | None, launch: Callable[[], Any]) -> Any:
    waits = runtime.script_waits
    if series is None:
        return launch()
    if series.is_message and (series.on_host or torch_private.is_coalescing(series.group)):
        return waits.launch_now(series, launch)
    if waits.is_queued(series):
        return waits.run(series, _in_this_context(launch))
    if name.startswith("monitored_barrier"):  # Its launch blocks.
        return waits.run_on_host(series, lambda: in_background(launch), lambda ended: ended.result()).result()
    return waits.run_on_host(series, launch, torch_private.wait_for_collective)


@torch_private.never_compiled
def _on_method(name: str, method: Callable[..., Any], group: Any, args: Any, kwargs: Any, *, is_native: bool) -> Any:
    """Runs in place of a method of a process group. A native one goes on to an operator, and so to `_on_collective`."""
    if runtime.world.owns(group) or torch_private.thread_local(_INSIDE):  # A barrier may call an all-reduce.
        return method(group, *args, **kwargs)
    given = {str(position): argument for position, argument in enumerate(args)} | kwargs

    def launch(changed: dict[str, Any]) -> Any:
        with torch_private.thread_local_set(_INSIDE, True):
            merged = given | changed
            return method(group, *list(merged.values())[: len(args)], **{key: merged[key] for key in kwargs})

    arguments = given | {"process_group": group}
    is_async = name != "monitored_barrier" and all(getattr(each, "asyncOp", True) for each in given.values())
    if is_async and (series := _series(name, arguments)) and _can_return_early(name, series, given):
        _note_call(name, group)
        held = torch_private.map_instances(Tensor, _held, given)
        call = runtime.script_waits.start(series, _in_this_context(functools.partial(launch, held)))
        if call.launched.done():
            call.launched.result()  # Raises if the arguments were wrong.
        return ScriptWork(call, held)
    if is_native and not instances_in(ShardedParameter, given):  # A placeholder raises before it reaches the kernel.
        return method(group, *args, **kwargs)
    return _on_collective(name, arguments, launch)


def _can_return_early(name: str, series: Series, arguments: dict[str, Any]) -> bool:
    """Whether an asynchronous call may return before its launch.

    It may not if NCCL is merging launches, or if the result must be written back to a partitioned tensor.
    """
    if not series.on_host and (name.endswith("_coalesced") or torch_private.is_coalescing(series.group)):
        return False
    tensors = instances_in(Tensor, arguments)
    if any(isinstance(tensor, Proxy) for tensor in tensors):
        return name == "send"
    infos = filter(None, map(runtime.registry.owner_of, tensors))
    return series.is_message or all(info.flat.placement.persistent for info in infos)


def _held(tensor: Tensor) -> Tensor:
    """The tensor for an asynchronous call to use. An alias of a weight keeps it gathered, and has its writes found."""
    if isinstance(tensor, Proxy):
        return tensor.clone()
    return tensor.data if runtime.registry.owner_of(tensor) else tensor


def _series(name: str, arguments: dict[str, Any]) -> Series | None:
    """The `Series` of a call. None if no other rank of this job takes part, or if the call is not ours to order."""
    group, world = arguments["process_group"], runtime.world
    members = torch_private.ranks_in_this_job(group) if runtime.script_waits.applies else None
    if not members:
        return None
    backend, identity = dist.get_backend(group), [group.group_name, min(members), _is_message(name)]
    devices = [each.device for each in instances_in(Tensor | dist.BarrierOptions, arguments)]
    has_cpu_only = "gloo" in backend and all(device.type == "cpu" for device in devices)
    on_host = world.device.type == "cpu" or backend == "gloo" or has_cpu_only
    if _is_message(name) and "any" not in name:
        peer, tag, *_ = *(each for each in arguments.values() if isinstance(each, int)), 0
        if not 0 <= peer < len(members):
            return None
        members = [world.rank, members[peer]] if name == "send" else [members[peer], world.rank]
        identity += [*members, tag * on_host]  # NCCL ignores tags.
    if len(set(members)) == 1:
        return None
    key = xxhash.xxh3_64_intdigest(repr((identity, on_host)).encode())
    timeout = _timeout(group, arguments.get("timeout", -1))
    # gloo's trees can finish a broadcast, reduce, gather or scatter on one member before another has called it.
    needs_all = not _is_message(name) and (len(members) == 2 or not _ROOTED.fullmatch(name))
    subgroup = tuple(sorted(members)) if len(members) < world.size else None
    return Series(key, subgroup, group, on_host, _is_message(name), needs_all, timeout)


def _is_message(name: str) -> bool:
    return name.startswith(("send", "recv"))


def _note_call(name: str, group: Any) -> None:
    runtime.script_collectives += 1
    runtime.script_waits.has_received_from_any |= name.startswith("recv_any")
    if "reduce" in name and (node := torch_private.running_node()) is not None:
        node.metadata[SUMMED_OVER] = torch_private.ranks_in_this_job(group) or ()


def _in_this_context(launch: Callable[[], Any]) -> Callable[[], Any]:
    """Bind `launch` to the current stream and inference mode, since a round may run it later under others."""
    device, is_inference = runtime.world.device, torch.is_inference_mode_enabled()
    if device.type == "cpu":
        return launch
    stream = torch.accelerator.current_stream(device)

    def run() -> Any:
        with stream, torch.inference_mode() if is_inference else torch.no_grad():
            return launch()

    return run


def _python_collectives(base: Any) -> Iterator[tuple[type, str]]:
    for kind in base.__subclasses__():
        methods = (name for name, method in vars(kind).items() if inspect.isfunction(method))
        yield from ((kind, name) for name in list(methods) if _COLLECTIVE_METHOD.fullmatch(name))
        yield from _python_collectives(kind)


def _as_operator(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        return _on_method(name, method, group, args, kwargs, is_native=False)

    return run


class _NativeMethod:
    """Patches a method of `ProcessGroup` itself. pybind11 would take it for an override, so subclasses get torch's."""

    def __init__(self, name: str) -> None:
        self._name, self._method = name, getattr(dist.ProcessGroup, name)
        self._descriptor = vars(dist.ProcessGroup)[name]

    def __get__(self, group: Any, kind: Any = None) -> Any:
        if type(group) is not dist.ProcessGroup or runtime.world.owns(group):
            return self._descriptor.__get__(group, kind)
        return lambda *args, **kwargs: _on_method(self._name, self._method, group, args, kwargs, is_native=True)


def _launching_first(synchronize: Callable[..., None]) -> Callable[..., None]:
    """A script may wait for its asynchronous collectives by synchronizing the device, so they must be launched."""

    @functools.wraps(synchronize)
    @torch_private.starts_no_graph
    def launch_and_synchronize(*args: Any, **kwargs: Any) -> None:
        if runtime.executor.launch_queue.pending:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith("truezero.") or caller.startswith("truezero.compat."):
                runtime.script_waits.launch_pending()
        synchronize(*args, **kwargs)

    return launch_and_synchronize


def _timeout(group: Any, milliseconds: int) -> timedelta | None:
    """The timeout that the script chose for this call, or for its group if that is longer than the engine's."""
    if milliseconds > 0:
        return timedelta(milliseconds=milliseconds)
    chosen = torch_private.chosen_timeout(group)
    return chosen and max(chosen, runtime.world.watchdog.timeout)


def _waiting_first(new_group: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(new_group)
    def wait_and_create(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("use_local_synchronization") and not runtime.world.is_opening_groups:
            runtime.script_waits.before_new_group(_timeout(runtime.world.default_group, -1))
        return new_group(*args, **kwargs)

    return wait_and_create


def _leaving(shutdown: Callable[[dist.ProcessGroup], None]) -> Callable[[dist.ProcessGroup], None]:
    """Wrap `ProcessGroup.shutdown`, so that a rank serves the others before `destroy_process_group()` closes ours."""

    def serve_and_shut_down(group: dist.ProcessGroup) -> None:
        error = sys.exception()
        is_orderly = error is None or (isinstance(error, SystemExit) and not error.code)
        if runtime.world.owns(group):
            if is_orderly:
                if runtime.script_waits.applies:
                    DeferredDetach.materialize_all()  # A script may save its `state_dict()` afterwards.
                runtime.script_waits.before_leaving()
            runtime.script_waits.deactivate()
        elif is_orderly:
            runtime.script_waits.launch_pending(group)
        shutdown(group)

    return serve_and_shut_down


def noting_status(exit_process: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `sys.exit` to note a failure: a failed rank must end at once, and `atexit` is not told the status."""

    @functools.wraps(exit_process)
    def note_and_exit(status: Any = None, /) -> Any:
        runtime.exits_with_failure = bool(status)
        return exit_process(status)

    return note_and_exit


def _at_exit() -> None:
    has_failed = runtime.exits_with_failure or hasattr(sys, "last_value")
    if not has_failed and (not runtime.registry.is_empty or runtime.world.coordinator.has_posted):
        runtime.script_waits.before_leaving()
