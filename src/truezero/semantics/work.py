"""The handle of an asynchronous collective or message of the script's. Waiting for it serves the other ranks."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from truezero import torch_private
from truezero.core.launch_queue import ScriptCall
from truezero.core.runtime import runtime
from truezero.distributed.transfer import in_background


class ScriptWork(dist.Work):
    """Stands for the back end's `Work`, which on a device exists only once all members have made the call."""

    def __init__(self, call: ScriptCall, tensors: object) -> None:
        super().__init__()
        # An alias of a weight keeps that weight watched for as long as it lives.
        self._call, self._tensors, self._waits = call, tensors, runtime.script_waits
        # The wait on another thread. gloo hangs if a message is waited for twice.
        self._ended: Future[bool] | None = None

    def launched(self, timeout: timedelta | None = None) -> Any:
        self._waits.until_launched(self._call, timeout)
        return self._call.launched.result()

    @torch_private.never_compiled
    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        work, series = self.launched(timeout), self._call.series
        if series.on_host and (self._ended or not work.is_completed()):
            if self._ended is None or (self._ended.done() and self._ended.exception()):
                self._ended = in_background(lambda: work.wait(timeout))
            self._waits.serve_until([self._ended], self._call, may_end_early=bool(timeout))
            if not self._ended.result() or series.is_message:
                return self._ended.result()
        return work.wait(timeout)  # With device tensors, it is this thread's stream that must wait.

    @torch_private.never_compiled
    def is_completed(self) -> bool:
        is_done = self._call.launched.done() and self._call.launched.result().is_completed()
        if not is_done:
            self._waits.poll(self._call)
        return is_done

    def get_future(self) -> Any:
        """torch's own future, since C++ may wait for it. `wait_for_future` and `poll_future` serve meanwhile."""
        future = self.launched().get_future()
        if self._call.series.on_host:
            self._waits.futures = [*_unfinished(), (future, self._call)]
        return future


def _delegate(name: str) -> Callable[..., Any]:
    return lambda work, *args, **kwargs: getattr(work.launched(), name)(*args, **kwargs)


for _name in vars(dist.Work).keys() - vars(ScriptWork).keys() - {"unbox"}:
    if not _name.startswith(("__", "_pybind")):
        setattr(ScriptWork, _name, _delegate(_name))

_wait, _done = torch_private.FUTURE.wait, torch_private.FUTURE.done


def _unfinished() -> list[tuple[Any, ScriptCall]]:
    return [(future, call) for future, call in runtime.script_waits.futures if not _done(future)]


def wait_for_future(future: Any) -> Any:
    """`Future.wait` that serves, since any future may depend on a collective through `then` or `collect_all`."""
    if not _done(future) and (unfinished := _unfinished()):
        ended = in_background(functools.partial(_wait, future))
        for other, call in unfinished:
            if not ended.done():
                either = [ended, in_background(functools.partial(_wait, other))]
                runtime.script_waits.serve_until(either, call, may_end_early=other is not future)
    return _wait(future)


def poll_future(future: Any) -> bool:
    if not _done(future) and (unfinished := _unfinished()):
        runtime.script_waits.poll(unfinished[0][1])
    return _done(future)
