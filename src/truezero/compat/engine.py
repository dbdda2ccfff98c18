"""The engine as DeepSpeed's users know it."""

from typing import Any

from truezero.compat.getters import SettingsGetters
from truezero.compat.offload_states import StateOffloading
from truezero.engine import Engine


class DeepSpeedEngine(SettingsGetters, StateOffloading, Engine):
    """What `initialize` returns. Unknown attributes are those of the model."""

    # What the script gave to `initialize`.
    mpu: Any = None

    @property
    def dp_world_size(self) -> int:
        return self._sharded.mesh.data_parallel_size

    @property
    def mp_world_size(self) -> int:
        return self.world_size // self.dp_world_size
