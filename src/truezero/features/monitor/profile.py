"""`truezero run --profile`, which writes one trace of all ranks, and DeepSpeed's `flops_profiler` block."""

import gzip
import json
import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truezero import launcher_protocol, log, torch_private
from truezero.config.blocks import parse_steps
from truezero.core.extension import Extension
from truezero.core.runtime import runtime
from truezero.distributed.world import World
from truezero.errors import ConfigError
from truezero.features.monitor.advice import largest_overheads
from truezero.features.monitor.recording import Recording
from truezero.features.monitor.step_meter import StepMeter
from truezero.sharding.model import ShardedModel

TRACE_FILE = "truezero-profile.json.gz"
_ACTIVITY = "collecting the profile"
_MOST_OPERATORS = 8
_LARGEST_TRACE = 500e6


def profilers(model: ShardedModel) -> list[Extension]:
    """The profiling extensions that the settings enable. All ranks call this."""
    steps, counts_flops = model.settings.truezero.profile_steps, model.settings.flops_profiler.enabled
    found: list[Extension] = [Profile(model, parse_steps(steps))] if steps else []
    return found + ([FlopsProfiler(model)] if counts_flops and model.world.rank == 0 else [])


class Profile(StepMeter):
    """Records `steps` on every rank. Rank 0 then writes the trace, and prints the largest overheads."""

    def __init__(self, model: ShardedModel, steps: range) -> None:
        super().__init__(model)
        self._model, self._recording = weakref.proxy(model), Recording(steps)
        with runtime.failing_together("setting up the profile"):
            if model.world.rank == 0 and not os.access(".", os.W_OK):
                raise ConfigError(f"The profile goes to {os.getcwd()}, which is read-only. Start the job elsewhere.")
        self._path = Path(TRACE_FILE).absolute()

    def wants_step(self) -> bool:
        return self._recording.start_if_due()

    def after_step(self, learning_rate: float, samples: int) -> None:
        steps = self._recording.steps
        if self._recording.end_step():
            reading = self.read(_ACTIVITY)
            traces = _gathered(_events(self._recording.stop(), self._world), self._world)
            if any(traces):
                self._write(traces)
            launcher_protocol.confirm("profile")
            title = f"A step took {sum(reading.parts.values()):.3g} s under the profiler. The largest overheads:"
            log.inform("\n".join([title, *largest_overheads(reading, self._model)]))
        elif self._recording.done < steps[0]:
            self._work.clear()

    def _write(self, traces: list[bytes]) -> None:
        try:
            with gzip.open(self._path, "wb", compresslevel=1) as file:
                file.write(b'{"traceEvents":[{"ph":"M","name":"truezero","pid":0}')
                file.writelines(map(gzip.decompress, traces))
                file.write(b"]}")
        except OSError as error:
            log.warn(f"Cannot write {self._path} ({error.strerror}). Training goes on.")
        else:
            log.inform(f"Wrote a trace of all ranks to {self._path}. Open it at ui.perfetto.dev.")

    def close(self) -> None:
        super().close()
        self._recording.stop()


def _events(profiler: Any, world: World) -> bytes:
    """This rank's events as compressed JSON, each after a comma, with ids that no other rank has."""
    try:
        return _compressed(_renumbered(_trace(profiler), world)) if profiler else b""
    except Exception as error:  # No fault of the profiler's is a reason to lose the run.
        log.warn_once(f"Rank {world.rank} is left out of the trace: {error!r}. Training goes on.", any_rank=True)
        return b""


def _trace(profiler: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
        if os.path.getsize(path) > _LARGEST_TRACE:
            raise ValueError("it is over 500 MB. Profile fewer steps, with no evaluation or generation among them")
        return json.loads(Path(path).read_text(errors="replace"), strict=False)


def _compressed(events: Iterator[dict[str, Any]]) -> bytes:
    return gzip.compress("".join("," + json.dumps(event) for event in events).encode(), compresslevel=1)


def _renumbered(trace: dict[str, Any], world: World) -> Iterator[dict[str, Any]]:
    processes: dict[Any, int] = {}
    for event in trace["traceEvents"]:
        if event.get("cat") == "Trace" or event["ph"] == "i" or event.get("name", "").startswith("process_"):
            continue  # The profiler's own markers, and names that would not say the rank.
        if event["pid"] not in processes:
            processes[event["pid"]] = number = 100 * (world.rank + 1) + len(processes)
            place = f"on {world.hosts[world.rank]}" if event["pid"] == os.getpid() else f"device {event['pid']}"
            yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": f"rank {world.rank} {place}"}}
        event["pid"] = processes[event["pid"]]
        if "id" in event:  # An arrow, such as from a launch to its kernel.
            event["id"] = int(event["id"]) * world.size + world.rank
        yield event


def _gathered(own: bytes, world: World) -> list[bytes]:
    """All ranks' bytes on rank 0, and none on the others."""
    sizes = runtime.all_gather_object(_ACTIVITY, len(own))
    with torch_private.unobserved():
        mine = torch.from_numpy(np.frombuffer(own, np.uint8).copy())
        nothing = mine[:0]
        incoming = [nothing.new_empty(size if world.rank == 0 else 0) for size in sizes]
        world.control.all_to_all([mine] + [nothing] * (world.size - 1), incoming)()
    return [own, *(each.numpy().tobytes() for each in incoming[1:])] if world.rank == 0 else []


class FlopsProfiler(Extension):
    """Counts the FLOPs that one step runs on rank 0, by operator."""

    def __init__(self, model: ShardedModel) -> None:
        block = model.settings.flops_profiler
        step = block.profile_step + 1  # DeepSpeed counts from 0.
        self._recording = Recording(range(step, step + 1), with_flops=True)
        self._output, self._device = block.output_file, model.world.device
        self._numel = sum(flat.plan.numel for flat in model.flats)
        self._start: float | None = None

    def before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._recording.start_if_due() and self._start is None:
            self._start = time.perf_counter()

    def after_update(self) -> None:
        if not self._recording.end_step() or self._start is None:
            return
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        seconds = time.perf_counter() - self._start
        if profiler := self._recording.stop():
            self._publish(self._describe(profiler.key_averages(), seconds))

    def _describe(self, operators: Any, seconds: float) -> str:
        def own_ms(operator: Any) -> float:
            return (
                operator.self_cpu_time_total if self._device.type == "cpu" else operator.self_device_time_total
            ) / 1e3

        flops = sum(operator.flops or 0 for operator in operators)
        slowest = sorted((each for each in operators if each.key.startswith("aten::")), key=own_ms, reverse=True)
        lines = [
            f"Step {self._recording.done} on rank 0: {self._numel:,} parameters, {flops:.4g} FLOPs in {seconds:.3g} s, "
            f"{flops / seconds / 1e12:.3g} TFLOP/s. Recomputation is counted, and fused attention is not.",
            f"  {'Operator':<48}{'Calls':>8}{'ms':>10}{'FLOPs':>12}",
        ]
        lines += [
            f"  {each.key:<48.47}{each.count:>8}{own_ms(each):>10.1f}{each.flops or 0:>12.4g}"
            for each in slowest[:_MOST_OPERATORS]
        ]
        return "\n".join(lines)

    def _publish(self, text: str) -> None:
        if self._output:
            try:
                Path(os.path.expanduser(self._output)).write_text(text + "\n")
                return
            except OSError as error:
                log.warn(f"Cannot write flops_profiler.output_file, {self._output} ({error.strerror}).")
        log.inform(text)

    def close(self) -> None:
        self._recording.stop()
