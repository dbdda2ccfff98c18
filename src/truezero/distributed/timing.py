"""Measures time as the device sees it, with no host wait until the result is read."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator

import torch

# Beyond this many marks, as in a long evaluation, a stopwatch adds up those that the device has passed.
_MOST_MARKS = 4096


class Timestamp:
    """A point in the current stream's work. Making one does not wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self._event = None if device.type == "cpu" else torch.Event(device, enable_timing=True)
        if self._event is not None:
            self._event.record(torch.accelerator.current_stream(device))

    @property
    def has_passed(self) -> bool:
        return self._event is None or self._event.query()

    def seconds_since(self, earlier: "Timestamp") -> float:
        if self._event is None or earlier._event is None:
            return self._host_seconds - earlier._host_seconds
        earlier._event.synchronize()  # It may be on another stream.
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


class Stopwatch:
    """Splits the time since its creation among nested sections.

    On an accelerator, a section in which the host waits counts only for as long as the device has nothing to do.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each mark begins a stretch, and has the names of the sections that are open in it, outermost first.
        self._marks: deque[tuple[tuple[str, ...], Timestamp]] = deque([((), Timestamp(device))])
        self._seconds: dict[tuple[str, ...], float] = defaultdict(float)

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        outer = self._marks[-1][0]
        self._mark((*outer, name))
        try:
            yield
        finally:
            self._mark(outer)

    def read(self) -> dict[tuple[str, ...], float]:
        """The seconds so far, by the sections that were open. The host waits for the device."""
        self._mark(self._marks[-1][0])
        while len(self._marks) > 1:
            self._add_oldest()
        return dict(self._seconds)

    def _mark(self, sections: tuple[str, ...]) -> None:
        self._marks.append((sections, Timestamp(self._device)))
        while len(self._marks) > _MOST_MARKS and self._marks[0][1].has_passed and self._marks[1][1].has_passed:
            self._add_oldest()

    def _add_oldest(self) -> None:
        sections, start = self._marks.popleft()
        self._seconds[sections] += max(self._marks[0][1].seconds_since(start), 0)
