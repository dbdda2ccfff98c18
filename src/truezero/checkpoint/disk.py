"""File operations that survive a crash, and reads that a strange file cannot hang."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from truezero.config.limits import path_fault
from truezero.errors import CheckpointError

PARTIAL = ".partial"

# A writer's staged files and its lock file all end in that writer's random token.
_STAGED = re.compile(rf"\..+{re.escape(PARTIAL)}-([0-9a-f]{{16}})", re.DOTALL)
_ABANDONED_SECONDS = 24 * 3600  # where files cannot be locked, only age says that their writer is dead
_LOCK_ATTEMPTS = 100  # some bucket mounts never show an open file under its name
# How bucket mounts refuse a rename.
_NO_RENAMES = (errno.ENOSYS, errno.EPERM, errno.ENOTSUP, errno.EXDEV, errno.EEXIST)

_ADVICE = {
    errno.ENOSPC: " Free some space or save elsewhere.",
    errno.EDQUOT: " Free some space or save elsewhere.",
    errno.EACCES: " Choose a folder that you may use.",
    errno.EPERM: " On a bucket mount, allow deletes (for Mountpoint, --allow-delete), or choose a new name.",
    errno.EROFS: " Choose a folder that can be written.",
}


@contextlib.contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError` that says "Cannot <action> <path>" and why."""
    if fault := path_fault(path):
        raise CheckpointError(f"Cannot {action} {str(path)!r:.200}: the path {fault}.")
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
        if error.errno not in (
            errno.EINVAL,
            errno.ENOTSUP,
            errno.ENOSYS,
        ):  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock file `path` and hold it, where the file system has locks. It exists only while it is held."""
    for attempts_left in reversed(range(_LOCK_ATTEMPTS)):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)  # NFS locks only writable files
        is_left_over = False
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The last holder removes the file, and then this lock keeps nobody out.
            if _is_at(descriptor, path) or not attempts_left:
                try:
                    yield
                finally:
                    is_left_over = not remove(path)
                return
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a forked loader shares the descriptor
            os.close(descriptor)
            if is_left_over:  # a bucket mount removes no file that is open
                remove(path)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Callable[[str], Path]]:
    """Yield a function from a file's name to a hidden path in `folder` that no other writer uses.

    What has not been renamed is removed at the end. Until then, a lock file tells other writers that this one lives.
    """
    sweep_staged(folder)
    token = secrets.token_hex(8)
    with locked(_writer_lock(folder, token)), contextlib.ExitStack() as cleanup:

        def stage(name: str) -> Path:
            path = folder / f".{name[:50]}{PARTIAL}-{token}"  # cut, so that the longest names can be staged too
            cleanup.callback(remove, path)
            return path

        yield stage


def _writer_lock(folder: Path, token: str) -> Path:
    return folder / f".truezero-lock{PARTIAL}-{token}"


def sweep_staged(folder: Path) -> None:
    """Remove what killed writers staged in `folder`. The files of living writers stay."""
    by_token: dict[str, list[Path]] = {}
    for path in folder.glob(f".*{PARTIAL}-*"):
        if staged := _STAGED.fullmatch(path.name):
            by_token.setdefault(staged[1], []).append(path)
    for token, paths in by_token.items():
        lock = _writer_lock(folder, token)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            try:
                descriptor = os.open(lock, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not _is_at(descriptor, lock):
                    continue
            except FileNotFoundError:  # a writer makes its lock first and removes it last
                paths = [path for path in paths if path != lock]
            except BlockingIOError:
                continue
            except OSError:
                if time.time() - max(path.lstat().st_mtime for path in paths) < _ABANDONED_SECONDS:
                    continue
            for path in paths:
                remove(path)


def renamed(source: Path, target: Path) -> bool:
    """False on a mount that has no renames."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAMES:
            raise
        return False
    return True


def copy_over(source: Path, target: Path) -> None:
    """A bucket mount may allow removing a file, or overwriting it, or neither."""
    remove(target)
    with source.open("rb") as old, target.open("wb") as new:
        shutil.copyfileobj(old, new, 1 << 24)
    sync(target)


def move(source: Path, target: Path) -> None:
    """In one step where the mount can. Elsewhere `source` stays until `target` is complete."""
    if not renamed(source, target):
        copy_over(source, target)
        remove(source)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write. It is moved to `path`, on the disk, if the block ends without an error."""
    with explained("write", path), staging(path.parent) as stage:
        partial = stage(path.name)
        yield partial
        sync(partial)
        move(partial, path)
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


def remove(path: Path) -> bool:
    """For tidying up, which must not hide the outcome of what came before. Returns whether the file is gone."""
    with contextlib.suppress(OSError):
        path.unlink(missing_ok=True)
        return True
    return False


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
