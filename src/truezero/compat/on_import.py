"""Adapts accelerate's loaders and saving as soon as accelerate is imported.

Trainer prepares its loader and counts its steps before it calls `initialize`, and on CPU before it imports DeepSpeed.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_WATCHED = "accelerate.accelerator"


def watch_for_accelerate() -> None:
    if _WATCHED in sys.modules:
        _adapt(sys.modules[_WATCHED])
    else:
        sys.meta_path.insert(0, _Watcher())


def _adapt(module: ModuleType) -> None:
    importlib.import_module("truezero.compat.accelerate_loaders").share_batches_within_groups(module)
    importlib.import_module("truezero.compat.accelerate_saving").copy_experts_one_by_one(module)


class _Watcher:
    _is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _WATCHED or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            _adapt(module)

        spec.loader.exec_module = execute_and_adapt
        return spec
