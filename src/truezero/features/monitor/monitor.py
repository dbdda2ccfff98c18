"""Decides which steps are reported, and hands their figures to the console and the writers."""

from collections.abc import Callable, Iterable
from typing import SupportsFloat

from truezero.config import Settings
from truezero.features.monitor.record import StepRecord
from truezero.features.monitor.writers import Writer, prepare_writers
from truezero.log import logger, warn_once


class Monitor:
    """Reports step metrics. Every rank has a monitor and makes the same calls, but only rank 0 prints and writes."""

    def __init__(self, settings: Settings, rank: int) -> None:
        self._is_reporter = rank == 0
        self._with_calls = settings.wall_clock_breakdown
        comms = settings.comms_logger
        self._print_every = settings.steps_per_print or (1 if self._with_calls else 10 if comms.enabled else None)
        if comms.enabled and comms.verbose:
            self._print_every = 1
        openers = prepare_writers(settings)
        self.enabled = bool(openers)  # As in DeepSpeed: whether `write_events` goes anywhere.
        self._writers = [open_writer() for open_writer in openers] if self._is_reporter else []

    @property
    def is_ever_due(self) -> bool:
        return self.enabled or self._print_every is not None

    def due(self, step: int) -> bool:
        """Whether the figures of optimizer step `step`, counted from 1, are wanted. All ranks answer alike."""
        return self.enabled or self._prints(step)

    def report(self, record: StepRecord) -> None:
        if self._is_reporter and self._prints(record.step):
            logger.info(record.line(with_calls=self._with_calls))
        self.write_events(record.events(with_calls=self._with_calls))

    def write_events(self, events: Iterable[tuple[str, SupportsFloat, int]]) -> None:
        """Writes (name, value, samples seen) triples."""
        if self._writers:
            plain = [(name, float(value), int(samples)) for name, value, samples in events]
            self._with_each_writer(lambda writer: writer.write(plain))

    def close(self) -> None:
        self._with_each_writer(lambda writer: writer.close())
        self._writers = []

    def _prints(self, step: int) -> bool:
        return self._print_every is not None and step % self._print_every == 0

    def _with_each_writer(self, action: Callable[[Writer], None]) -> None:
        for writer in self._writers:
            try:
                action(writer)
            except Exception as error:  # A full log disk or a failed login is no reason to lose the run.
                reason = getattr(error, "strerror", None) or error
                warn_once(f"Cannot write the run's figures ({reason}). Training goes on.", any_rank=True)
