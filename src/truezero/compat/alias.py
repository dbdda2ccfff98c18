"""Puts the folder that holds the `deepspeed` alias on the path: for one process, one job, or a whole environment.

The alias is real files, a package and its metadata, so `find_spec`, `importlib.metadata` and child processes all see
it with no hooks, and an installed DeepSpeed is only shadowed.
"""

import importlib
import os
import shlex
import sys
import sysconfig
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any, NoReturn

from truezero.errors import UsageError

SITE = Path(__file__).resolve().parent / "site"

# Libraries gate features on DeepSpeed's version. This is the release whose behaviour truezero follows.
__version_major__, __version_minor__, __version_patch__ = 0, 20, 3
__version__ = f"{__version_major__}.{__version_minor__}.{__version_patch__}+truezero"
version = __version__
# As in a DeepSpeed that was installed from no git checkout.
git_hash = git_branch = __git_hash__ = __git_branch__ = "unknown"

_COMMAND_MARK = "# Written by `truezero enable`; `truezero disable` removes it."


def add_to_environment(environment: MutableMapping[str, str]) -> None:
    """Python processes started with this environment get truezero from `import deepspeed`."""
    others = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", str(SITE))]
    environment["PYTHONPATH"] = os.pathsep.join([str(SITE), *others])


def add_to_process() -> None:
    """Make `import deepspeed` give truezero from now on, so that `import truezero` is enough for Trainer.

    `TRUEZERO_ALIAS=0` is for a process that uses both libraries.
    """
    if os.environ.get("TRUEZERO_ALIAS") == "0":
        return
    loaded = sys.modules.get("deepspeed")
    if loaded is not None and not hasattr(loaded, "__truezero__"):
        vars(loaded)["initialize"] = _refuse_to_train  # Libraries hold the module already, so it cannot be swapped.
    elif str(SITE) not in sys.path:
        # Scripts take the first entry for their own folder, so it stays first unless it holds a DeepSpeed.
        is_shadowed = not sys.path or os.path.isfile(os.path.join(sys.path[0], "deepspeed", "__init__.py"))
        sys.path.insert(0 if is_shadowed else 1, str(SITE))


def is_in_use() -> bool:
    """Whether `deepspeed` is truezero. It imports that name, so it is for callers that are about to do so."""
    return hasattr(importlib.import_module("deepspeed"), "__truezero__")


def is_engine(model: object) -> bool:
    """It imports nothing, since an engine can exist only once its module is loaded."""
    engines = sys.modules.get("truezero.engine")
    return engines is not None and isinstance(model, engines.Engine)


def _refuse_to_train(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        "DeepSpeed itself was imported before truezero, and would train this model. Make `import truezero` the "
        "script's first import, or start it with `truezero run`. To train with DeepSpeed, set TRUEZERO_ALIAS=0."
    )


def _switch_file() -> Path:
    return Path(sysconfig.get_path("purelib")) / "truezero-alias.pth"


def _command_file() -> Path:
    return Path(sysconfig.get_path("scripts")) / "deepspeed"


def is_enabled() -> bool:
    return _switch_file().exists()


def enable() -> list[Path]:
    """Switch the current environment over, and return the files written."""
    site = ascii(str(SITE))
    written = [_switch_file()]
    try:
        # A bare path in a .pth file would come after site-packages, where the real DeepSpeed may be.
        _switch_file().write_text(f"import sys; {site} in sys.path or sys.path.insert(0, {site})\n")
        # DeepSpeed's own command imports its launcher by name, so it follows the switch and stays as it is.
        if not os.path.lexists(_command_file()):
            start = f'exec {shlex.quote(sys.executable)} -m truezero.compat.runner "$@"'
            _command_file().write_text(f"#!/bin/sh\n{_COMMAND_MARK}\n{start}\n")
            _command_file().chmod(0o755)
            written.append(_command_file())
    except OSError as error:
        if os.access(_switch_file(), os.W_OK):
            _switch_file().unlink()
        raise UsageError(
            f"Cannot write {error.filename}: {error.strerror}. Use a virtual environment of your own, "
            "or `truezero run`, which changes nothing on disk."
        ) from error
    return written


def disable() -> list[Path]:
    """Undo `enable`, and return the files removed."""
    ours = [_switch_file()] if is_enabled() else []
    try:
        if _command_file().is_file() and _COMMAND_MARK.encode() in _command_file().read_bytes():
            ours.append(_command_file())
        for path in ours:
            path.unlink()
    except OSError as error:
        raise UsageError(f"Cannot remove {error.filename}: {error.strerror}. Run this as its owner.") from error
    return ours
