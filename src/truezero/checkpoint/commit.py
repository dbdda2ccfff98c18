"""Replaces the two files that commit a save, the manifest and `latest`, all or nothing on any mount.

Usually that is a rename. A bucket mount has none, and keeps whatever a killed writer had written. There the new
contents first go to a *numbered copy*, such as `latest.3-<checksum>`, which counts only if it matches its name. Readers
prefer the highest copy that counts. It is removed once the file itself is replaced, if the mount allows that.
"""

import contextlib
import os
import re
from pathlib import Path

from truezero.checkpoint import disk, manifest
from truezero.errors import CheckpointError
from truezero.log import warn_once


def write(path: Path, data: bytes) -> None:
    with disk.explained("write", path), disk.staging(path.parent) as staged:
        with staged.create(path.name) as file:
            file.write(data)
        partial, older = staged.paths[path.name], _copies(path)
        if not disk.renamed(partial, path):
            copy = path.with_name(f"{path.name}.{max(older, default=(0,))[0] + 1}-{manifest.checksum(data)}")
            disk.copy_over(partial, copy)
            try:
                disk.copy_over(partial, path)
            except OSError:
                warn_once(
                    f"This mount cannot replace {path.name} in {path.parent}. truezero loads the newest checkpoint all "
                    "the same, but a script that reads that file itself would not. Allow deletes on the mount."
                )
                return
            older = _copies(path)
        disk.sync(path.parent)
        for _, _, copy in older:  # the lowest first, so that an older one never comes to count
            if not disk.remove(copy):
                break


def current(path: Path) -> Path | None:
    """The file that has the committed contents of `path`. None if there are none."""
    for _, checksum, copy in reversed(_copies(path)):
        with contextlib.suppress(CheckpointError):
            if manifest.checksum(disk.read_small(copy, manifest.MAX_BYTES)) == checksum:
                return copy
    return path if os.path.lexists(path) else None


def delete(path: Path) -> None:
    for each in (path, *(copy for _, _, copy in _copies(path))):
        each.unlink(missing_ok=True)


def _copies(path: Path) -> list[tuple[int, str, Path]]:
    """The numbered copies of `path`, lowest first, as number, checksum and path."""
    pattern = re.compile(rf"{re.escape(path.name)}\.(\d{{1,9}})-([0-9a-f]{{16}})")
    found = ((pattern.fullmatch(each.name), each) for each in path.parent.glob(f"{path.name}.*"))
    return sorted((int(match[1]), match[2], each) for match, each in found if match)
