"""The engine as DeepSpeed's users know it."""

from collections.abc import Callable
from typing import Any

from truezero.compat.getters import SettingsGetters
from truezero.compat.offload_states import StateOffloading
from truezero.engine import Engine

# Looked up last, so that a script can assign these and a model's own attributes of these names stay visible.
_LAYOUT: dict[str, Callable[[Any], Any]] = {
    "mpu": lambda engine: engine._mpu,
    "dp_world_size": lambda engine: engine._sharded.mesh.data_parallel_size,
    "mp_world_size": lambda engine: engine.world_size // engine._sharded.mesh.data_parallel_size,
}


class DeepSpeedEngine(SettingsGetters, StateOffloading, Engine):
    """What `initialize` returns. Unknown attributes are those of the model."""

    # What the script gave to `initialize`.
    _mpu: Any = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in _LAYOUT:
                raise
            return _LAYOUT[name](self)
