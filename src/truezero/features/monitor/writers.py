"""The TensorBoard, CSV and W&B writers. Every rank checks that a destination is usable, and only rank 0 opens it."""

import csv
import importlib
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from truezero.config import Settings
from truezero.config.blocks import LogFolder, Wandb
from truezero.errors import ConfigError
from truezero.features.monitor.record import Event

# The x axis in a W&B run that truezero has not started.
_SAMPLES = "Train/samples_seen"


class Writer(Protocol):
    def write(self, events: list[Event]) -> None: ...

    def close(self) -> None: ...


def prepare_writers(settings: Settings) -> list[Callable[[], Writer]]:
    """For each enabled block, a function that opens its writer."""
    openers: list[Callable[[], Writer]] = []
    if settings.tensorboard.enabled:
        module = _require("torch.utils.tensorboard", "tensorboard")
        openers.append(partial(_TensorBoardWriter, module, _make_folder(settings.tensorboard, "tensorboard")))
    if settings.csv_monitor.enabled:
        openers.append(partial(_CsvWriter, _make_folder(settings.csv_monitor, "csv_monitor")))
    if settings.wandb.enabled:
        openers.append(partial(_WandbWriter, _require("wandb", "wandb"), settings.wandb))
    return openers


def _require(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"The {package} block is enabled, but its package cannot be imported ({error}). "
            f"Run `pip install {package}`, or set {package}.enabled to false."
        ) from error


def _make_folder(block: LogFolder, block_name: str) -> Path:
    folder = Path(os.path.expanduser(block.output_path), block.job_name).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot create {folder} ({error}). Change {block_name}.output_path or job_name.") from error
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"Cannot write to {folder}. Change {block_name}.output_path.")
    return folder


class _TensorBoardWriter:
    def __init__(self, tensorboard: ModuleType, folder: Path) -> None:
        self._writer = tensorboard.SummaryWriter(log_dir=str(folder))

    def write(self, events: list[Event]) -> None:
        for name, value, samples in events:
            self._writer.add_scalar(name, value, samples)
        self._writer.flush()  # Most scripts end without closing the engine.

    def close(self) -> None:
        self._writer.close()


class _CsvWriter:
    """One file for each name, laid out as DeepSpeed's are. A resumed run appends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, events: list[Event]) -> None:
        for name, value, samples in events:
            path = self._folder / (re.sub(r"[^\w.@=+-]", "_", name) + ".csv")
            with path.open("a", newline="", encoding="utf-8", errors="backslashreplace") as file:
                if file.tell() == 0:
                    csv.writer(file).writerow(["step", _as_text_cell(name.rpartition("/")[2])])
                csv.writer(file).writerow([samples, value])

    def close(self) -> None:
        """Nothing to close: each write opens and closes its file."""


def _as_text_cell(text: str) -> str:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


class _WandbWriter:
    """Logs to the active W&B run, or starts one at the first write: Trainer starts its own after `initialize`."""

    def __init__(self, wandb: ModuleType, block: Wandb) -> None:
        self._wandb, self._block, self._may_start = wandb, block, True
        self._own_run: Any = None
        # Another's run, with its step at the last write.
        self._joined: tuple[Any, int] | None = None

    def write(self, events: list[Event]) -> None:
        by_samples: dict[int, dict[str, float]] = {}
        for name, value, samples in events:
            by_samples.setdefault(samples, {})[name] = value
        run = self._run()
        for samples, values in sorted(by_samples.items()) if run is not None else ():
            if run is self._own_run:
                run.log(values, step=samples)
            else:
                self._log_as_guest(run, values | {_SAMPLES: samples})

    def _run(self) -> Any:
        block, may_start, self._may_start = self._block, self._may_start, False
        if may_start and self._wandb.run is None:
            is_named = "project" in block.model_fields_set
            project = block.project if is_named else os.environ.get("WANDB_PROJECT", block.project)
            self._own_run = self._wandb.init(project=project, group=block.group, entity=block.team)
        return self._wandb.run

    def _log_as_guest(self, run: Any, values: dict[str, float]) -> None:
        """W&B drops what its owner logs for a step that has passed. So the step moves only if the owner's has not."""
        if self._joined is None or self._joined[0] is not run:
            run.define_metric("Train/Samples/*", step_metric=_SAMPLES)
        elif self._joined[1] == run.step:
            run.log({}, commit=True)
        run.log(values, commit=False)
        self._joined = run, run.step

    def close(self) -> None:
        if self._own_run is not None:
            self._own_run.finish()
