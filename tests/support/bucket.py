"""Makes one folder keep the rules of Mountpoint for S3, in this process and for good."""

import contextlib
import errno
import os
import pathlib
import sys


def mount(root, *, deletes=False, overwrites=False):
    """No renames or changes of mode. A file is written once, unless `overwrites`, and stays unless `deletes`."""

    def refuse(number):
        raise OSError(number, os.strerror(number))

    def check(event, arguments):
        if event not in ("open", "os.rename", "os.remove", "os.chmod") or isinstance(arguments[0], int):
            return
        if not (path := os.path.abspath(os.fsdecode(arguments[0]))).startswith(f"{root}/") or not os.path.isfile(path):
            return
        if event == "os.rename":
            refuse(errno.ENOSYS)
        if event == "os.chmod" or (event == "os.remove" and not deletes):
            refuse(errno.EPERM)
        if (
            event == "open"
            and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            and not (overwrites and arguments[2] & os.O_TRUNC)
        ):
            refuse(errno.EPERM)

    def listdir(folder, plain=os.listdir):
        """An empty file is uploaded some time after it is closed, so other hosts do not see it yet."""
        paths = {name: pathlib.Path(folder, name) for name in plain(folder)}
        return [name for name, path in paths.items() if not (path.is_relative_to(root) and _is_empty(path))]

    sys.addaudithook(check)
    os.listdir = listdir


def _is_empty(path):
    with contextlib.suppress(FileNotFoundError):
        return not path.stat().st_size
