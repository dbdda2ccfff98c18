"""Finds out before training whether a folder can take checkpoints."""

import os
import secrets
from pathlib import Path

from truezero.checkpoint import disk
from truezero.checkpoint.together import gathered, on_first_rank
from truezero.core.runtime import runtime
from truezero.distributed.watchdog import name_ranks
from truezero.errors import CheckpointError

_ACTIVITY = "checking a checkpoint folder"


def check(root: Path, *, must_delete: bool = False) -> None:
    """Raise unless every rank can write to `root`, and read what its neighbour wrote there. All ranks call this."""
    rank, ranks = runtime.world.rank, runtime.world.size
    token = on_first_rank(_ACTIVITY, lambda: secrets.token_hex(8))
    probes = [root / f".truezero-probe{each}-{token}" for each in range(ranks)]

    def write() -> None:
        with disk.explained("save to", root):
            disk.make_folder(root)
            probes[rank].write_text(token)

    def read() -> bool:
        with disk.explained("read", root):
            other = probes[(rank + 1) % ranks]
            return other.name in os.listdir(root) and other.read_text() == token

    try:
        gathered(_ACTIVITY, write)
        seen = gathered(_ACTIVITY, read)
    finally:
        is_removed = disk.remove(probes[rank])
    if blind := [each for each, sees in enumerate(seen) if not sees]:
        raise CheckpointError(
            f"In {root}, {name_ranks(blind)} cannot see what the next rank wrote. Choose a folder on storage that all "
            "hosts share. On a bucket mount, turn off the caching of listings."
        )
    if not all(gathered(_ACTIVITY, lambda: is_removed)) and must_delete:
        raise CheckpointError(
            f"checkpoint.keep_last is set, but files in {root} cannot be deleted. Remove that setting, or allow "
            "deletes (for Mountpoint, --allow-delete)."
        )
