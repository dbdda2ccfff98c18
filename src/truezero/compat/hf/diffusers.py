"""Mends diffusers' `EMAModel`, which uses `deepspeed` at stage 3 but imports it only if that stage was set before."""

import importlib
from typing import Any


class _DeepSpeed:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("deepspeed"), name)


def supply_deepspeed(module: Any) -> None:
    """Patch `diffusers.training_utils`."""
    vars(module).setdefault("deepspeed", _DeepSpeed())
