"""Creates a file with the permissions of the one that it will replace, as overwriting in place would keep them."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

_ACL = "system.posix_acl_access"


def create(path: Path, like: Path | None = None) -> BinaryIO:
    """Open `path` for writing. If `like` exists, `path` is at no moment open to more users than it is."""
    old = _stat(like)

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o666 if old is None else old.st_mode & stat.S_IRWXU)

    file = open(path, "wb", opener=opener)  # noqa: SIM115
    if like and old:
        with contextlib.suppress(OSError):  # a bucket mount has one fixed mode
            _widen(file.fileno(), like, old)
    return file


def most_private(paths: Iterable[Path]) -> Path | None:
    """The file to take permissions from when several are replaced by files of other names."""
    modes = {path: found.st_mode for path in paths if (found := _stat(path))}
    return min(modes, key=lambda path: (modes[path] & stat.S_IRWXO, modes[path] & stat.S_IRWXG), default=None)


def _stat(path: Path | None) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return path.stat() if path else None
    return None


def _widen(descriptor: int, like: Path, old: os.stat_result) -> None:
    """Give a new file, which only its owner can open so far, the owner, group, ACL and mode of `like`."""
    with contextlib.suppress(OSError):
        os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    mode = old.st_mode & 0o777
    if os.fstat(descriptor).st_gid != old.st_gid:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # another group gets no more than everyone had
    elif hasattr(os, "getxattr"):
        try:
            acl = os.getxattr(like, _ACL)
        except OSError:
            with contextlib.suppress(OSError):
                os.removexattr(descriptor, _ACL)  # the folder's default ACL, which `like` lacks
        else:
            os.setxattr(descriptor, _ACL, acl)
    os.fchmod(descriptor, mode)
