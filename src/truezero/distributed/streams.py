"""Keeps gathers and reductions on one stream, whichever the model computes on, and starts small downloads."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class HomeStream:
    """The stream that was current at the start. The engine allocates on it, and has it wait for the collectives.

    A unit that runs on another stream may find its weights prefetched, and then only this stream knows of their
    arrival. So around each piece of the engine's work the two streams wait for each other.
    """

    def __init__(self, device: torch.device) -> None:
        self._home = None if device.type == "cpu" else torch.accelerator.current_stream(device)

    def _other(self) -> torch.Stream | None:
        if self._home is None:
            return None
        current = torch.accelerator.current_stream(self._home.device)
        return None if current == self._home else current

    def entered(self) -> contextlib.AbstractContextManager[None]:
        other = self._other()
        return contextlib.nullcontext() if other is None else self._entered_from(other)

    @contextlib.contextmanager
    def _entered_from(self, other: torch.Stream) -> Iterator[None]:
        assert self._home is not None
        self._home.wait_stream(other)
        try:
            with self._home:
                yield
        finally:
            other.wait_stream(self._home)

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Both this stream and the current one use `tensors`. Their memory is reused only when both are done."""
        if other := self._other():
            for tensor in tensors:
                tensor.record_stream(other)
                tensor.record_stream(self._home)  # type: ignore[arg-type]


def start_download(values: Tensor) -> tuple[Tensor, torch.Event]:
    """Copy from an accelerator with no host wait. The copy may be read once the event has passed."""
    on_host = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
    arrival = torch.Event(values.device)
    arrival.record(torch.accelerator.current_stream(values.device))
    return on_host, arrival
