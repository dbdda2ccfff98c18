"""A strategy for Lightning's Trainer that trains on truezero, on any device.

Importing this module makes `import deepspeed` give truezero in this process, so the script needs no launcher.
Nothing else in truezero imports it, since it needs Lightning.
"""

import os
import sys

from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from truezero.compat import alias
from truezero.errors import UsageError

__all__ = ["TruezeroStrategy"]

if str(alias.SITE) not in sys.path:
    sys.path.insert(0, str(alias.SITE))


class TruezeroStrategy(DeepSpeedStrategy):
    """Lightning's `DeepSpeedStrategy`, with the same arguments. It needs no CUDA and no launcher."""

    def setup_environment(self) -> None:
        import deepspeed

        if deepspeed.__version__ != alias.__version__:
            raise UsageError(
                "DeepSpeed itself was imported before truezero.lightning, so Lightning would train on it. "
                "Import truezero.lightning first, or start the script with `truezero run`."
            )
        if self.root_device.type == "cpu":
            os.environ["DS_ACCELERATOR"] = "cpu"  # The engine would take a GPU if there is one.
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        if self.root_device.type != "cpu":
            super().setup_distributed()  # Also checks that each rank's device is the one that the engine will take.
            return
        reset_seed()
        self.set_world_ranks()
        self._init_deepspeed_distributed()
