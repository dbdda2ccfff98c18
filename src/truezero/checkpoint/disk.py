"""File operations that survive a crash, and reads that a strange file cannot hang."""

import contextlib
import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import torch

from truezero.checkpoint import permissions
from truezero.config.limits import path_fault
from truezero.errors import CheckpointError

PARTIAL = ".partial"

# A writer's staged files and its lock file all end in that writer's random token.
_STAGED = re.compile(rf"\..+{re.escape(PARTIAL)}-([0-9a-f]{{16}})", re.DOTALL)
# With a token: lists that writer's staged files while they may be the only whole copy. No sweep removes those.
_WHOLE = ".truezero-whole-"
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
        raise CheckpointError(f"Cannot {action} {path}: {_reason(error)}") from error


def _reason(error: OSError) -> str:
    return f"{error.strerror or error}.{_ADVICE.get(error.errno or 0, '')}"


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot flush a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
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


class Staging:
    """New files for one folder. They have hidden names that no other writer uses, until they are published."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.token = folder, secrets.token_hex(8)
        self.paths: dict[str, Path] = {}

    @contextlib.contextmanager
    def create(self, name: str, like: Path | None = None) -> Iterator[BinaryIO]:
        """Yield the file that is to become `name`. It has the permissions of its predecessor, or else of `like`."""
        # The name is cut, so that the longest can be staged too.
        path = self.paths[name] = self.folder / f".{name[:50]}{PARTIAL}-{self.token}"
        with permissions.create(path, self.folder / name if (self.folder / name).exists() else like) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def publish(self, obsolete: Sequence[Path] = ()) -> None:
        """Remove `obsolete`, and give the staged files their names in the order in which they were created."""
        moves = [(path, self.folder / name) for name, path in self.paths.items()]
        if obsolete or len(moves) > 1 or not renamed(*moves[0]):
            self._publish_in_steps(moves, obsolete)
        sync(self.folder)
        for listing in self.folder.glob(f"{_WHOLE}*"):  # this one, and those of failed attempts that it makes up for
            with contextlib.suppress(CheckpointError, ValueError, TypeError):
                if set(json.loads(read_small(listing, 1 << 24) or b"{}")) <= self.paths.keys():
                    remove(listing)

    def _publish_in_steps(self, moves: list[tuple[Path, Path]], obsolete: Sequence[Path]) -> None:
        listing = self.folder / f"{_WHOLE}{self.token}"
        try:
            with permissions.create(listing, like=moves[0][0]) as file:
                file.write(json.dumps({target.name: source.name for source, target in moves}, indent=1).encode())
            sync(listing)
        except BaseException:
            remove(listing)
            raise
        try:
            for path in obsolete:
                path.unlink()
            for source, target in moves:
                if not renamed(source, target):
                    copy_over(source, target)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write {moves[0][1]}: {_reason(error)} The new files are whole, and {listing} gives the "
                "hidden names under which they are kept. Write them again, or copy them from there."
            ) from error


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Staging]:
    """Yield a `Staging` for `folder`, and remove its unpublished files at the end.

    Until then, a lock file shows other writers that the files are in use.
    """
    sweep_staged(folder)
    staged = Staging(folder)
    with locked(_writer_lock(folder, staged.token)):
        try:
            yield staged
        finally:
            if not _is_kept(folder, staged.token):
                for path in staged.paths.values():
                    remove(path)
    sweep_staged(folder)  # what an earlier attempt had to keep until now


def _is_kept(folder: Path, token: str) -> bool:
    return os.path.lexists(folder / f"{_WHOLE}{token}")


def _writer_lock(folder: Path, token: str) -> Path:
    return folder / f".truezero-lock{PARTIAL}-{token}"


def sweep_staged(folder: Path) -> None:
    """Remove what killed writers staged in `folder`. The files of living writers stay."""
    by_token: dict[str, list[Path]] = {}
    for path in folder.glob(f".*{PARTIAL}-*"):
        if (staged := _STAGED.fullmatch(path.name)) and not _is_kept(folder, staged[1]):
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
    """Rename `source` over `target`. Returns False on a mount that has no renames."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno not in _NO_RENAMES:
            raise
        return False
    return True


def copy_over(source: Path, target: Path) -> None:
    """Replace `target` with a copy of `source`. A bucket mount may allow removing, overwriting, or neither."""
    remove(target)
    with source.open("rb") as old:
        new = permissions.create(target, like=source)
        try:
            with new:
                shutil.copyfileobj(old, new, 1 << 24)
            sync(target)
        except BaseException:
            remove(target)  # a part of a file must not pass for the whole
            raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write. It becomes `path`, on the disk, if the block ends without an error."""
    with explained("write", path), staging(path.parent) as staged:
        with staged.create(path.name) as file:
            yield file
        staged.publish()


def write_durably(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def save_pickle(state: object, file: BinaryIO) -> None:
    try:
        torch.save(state, file)
    except RuntimeError as error:  # torch reports a full disk as a failed assertion, raised over the real error
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def remove(path: Path) -> bool:
    """Remove a file and return whether it is gone. Never raises, so that tidying up hides no earlier error."""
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
