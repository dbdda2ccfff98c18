"""Opens a checkpoint of either format."""

import os
from pathlib import Path

from truezero.checkpoint import folder, manifest
from truezero.checkpoint.contents import Checkpoint
from truezero.checkpoint.deepspeed_reader import DeepSpeedCheckpoint
from truezero.checkpoint.reader import NativeCheckpoint
from truezero.errors import CheckpointError
from truezero.log import warn


def open_tag(path: Path) -> Checkpoint:
    """`path` is the folder of one tag."""
    if folder.manifest_in(path):
        if folder.deepspeed_files(path):
            warn(f"{path} also holds files of DeepSpeed's, which are ignored. To load those, remove {manifest.NAME}.")
        return NativeCheckpoint(path)
    if folder.deepspeed_files(path):
        return DeepSpeedCheckpoint(path)
    raise CheckpointError(
        f"{path / manifest.NAME} is missing: it was removed, or the save never finished. "
        + folder.describe_tags(path.parent)
    )


def open_checkpoint(root: str | os.PathLike[str], tag: object = None) -> Checkpoint:
    """Open a checkpoint in one process, with its files checked."""
    path = folder.find(Path(root), tag)
    if path is None:
        raise CheckpointError(f"{root} holds no checkpoint. Give the folder that was passed to save_checkpoint.")
    checkpoint = open_tag(path)
    try:
        checkpoint.check_files()
    except BaseException:
        checkpoint.close()
        raise
    return checkpoint
