"""File operations that survive a crash, and reads that a strange file cannot hang."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import torch

from truezero.errors import CheckpointError

PARTIAL = ".partial"

_ADVICE = {
    errno.ENOSPC: " Free some space or save elsewhere.",
    errno.EDQUOT: " Free some space or save elsewhere.",
    errno.EACCES: " Choose a folder that you may use.",
    errno.EROFS: " Choose a folder that can be written.",
}


@contextlib.contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError` that says "Cannot <action> <path>" and why."""
    try:
        yield
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "")
        raise CheckpointError(f"Cannot {action} {path}: {error.strerror or error}.{advice}") from error


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write. It becomes `path` in one step, on the disk, if the block ends without an error."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with explained("write", path):
        try:
            partial.unlink(missing_ok=True)
            yield partial
            sync(partial)
            os.replace(partial, path)
        except BaseException:
            remove(partial)
            raise
        sync(path.parent)


def write_durably(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def save_pickle(state: object, path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(state, file)
    except RuntimeError as error:  # torch reports a full disk as a failed assertion, raised over the real error
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def remove(path: Path) -> None:
    """For tidying up, which must not hide the outcome of what came before."""
    with contextlib.suppress(OSError):
        path.unlink()


def open_regular(path: Path) -> int:
    with explained("read", path):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe would wait for a writer
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise CheckpointError(f"{path} is not a regular file.")
        os.set_blocking(descriptor, True)
    return descriptor


def read_small(path: Path, limit: int) -> bytes:
    with explained("read", path), open(open_regular(path), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise CheckpointError(f"{path} has {size:,} bytes; the limit is {limit:,}.")
        return file.read(size)
