"""Keeps accelerate's count of ranks true.

Without a GPU accelerate picks no backend and then takes each rank for the only process. It would hand every rank the
same batches, and let all of them write the same files.
"""

import sys
from typing import Any

from truezero.errors import UsageError


def _accelerate_state() -> Any:
    module = sys.modules.get("accelerate.state")
    return {} if module is None else module.PartialState._shared_state


def supply_backend() -> None:
    """While accelerate is setting itself up with no backend, name the one that CPU ranks use.

    It asks `deepspeed.comm.is_initialized()` after choosing a backend and before counting ranks.
    """
    state = _accelerate_state()
    if "backend" in state and state["backend"] is None and "num_processes" not in state:
        state["backend"] = "gloo"


def is_under_accelerate() -> bool:
    return _accelerate_state().get("distributed_type") == "DEEPSPEED"


def check_rank_count(ranks: int) -> None:
    state = _accelerate_state()
    if is_under_accelerate() and state["num_processes"] != ranks:
        raise UsageError(
            f"accelerate believes that there is {state['num_processes']} process, but there are "
            f"{ranks}, so every rank would train on the same data. Its state was created before it "
            "knew of the DeepSpeed config. Create the `Accelerator` or `TrainingArguments` before any "
            "`PartialState()`, or write `PartialState(cpu=True)`. Under `srun` or `mpirun`, call "
            "`deepspeed.init_distributed()` before either."
        )
