"""The folder of checkpoints: one subfolder for each tag, and a file `latest` that names one of them."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from truezero.checkpoint import commit, disk, manifest, series
from truezero.config.limits import path_fault
from truezero.errors import CheckpointError

LATEST = "latest"
CONVERTER = "zero_to_fp32.py"
_CONVERTER_TEXT = b"""#!/usr/bin/env python3
# Writes this checkpoint as an ordinary model: python zero_to_fp32.py . OUTPUT_FOLDER
from truezero.utils.zero_to_fp32 import *  # noqa: F403
from truezero.utils.zero_to_fp32 import main

if __name__ == "__main__":
    main()
"""
_DEEPSPEED_CONVERTER = re.compile(rb"# DeepSpeed Team.*def parse_model_states", re.DOTALL)
RECEIPT = ".json"

_OUR_FILE = re.compile(rf"\.?({manifest.DATA_FILE})({re.escape(RECEIPT)})?({re.escape(disk.PARTIAL)})?")
_DEEPSPEED_FILE = re.compile(r"(bf16_)?(zero_pp_rank_\d+_)?mp_rank_\d+_(model|optim)_states\.pt")


def refuse_unexpanded(root: Path) -> None:
    """`preemption_dir` expands `~` and variables, so a load from the same text would miss what it has saved."""
    expanded = os.path.expanduser(os.path.expandvars(root))
    if expanded != str(root) and os.path.exists(Path(expanded, LATEST)):
        raise CheckpointError(f"Saves and loads take {root} as it is written. Pass {expanded!r} instead, to both.")


def checked_root(root: object) -> Path:
    if not isinstance(root, str | os.PathLike) or not isinstance(os.fspath(root), str) or not os.fspath(root):
        raise CheckpointError(f"The checkpoint folder is {root!r:.200}. Give a path.")
    if fault := path_fault(root):
        raise CheckpointError(f"The path {os.fspath(root)!r:.200} {fault}. Give another.")
    if re.match(r"\w\w+://", os.fspath(root)):
        raise CheckpointError(f"{root} is a URL. Give a folder on a mounted file system.")
    return Path(root)


def checked_tag(tag: object, source: str = "The tag") -> str:
    text = str(tag)
    unusable = re.search(r"[/\\\x00-\x1f\ud800-\udfff]", text) or path_fault(text)  # `latest` cannot hold surrogates
    if text in ("", ".", "..", LATEST) or text != text.strip() or unusable:
        raise CheckpointError(
            f"{source} is {text!r:.200}, which does not name a folder directly inside the checkpoint folder. "
            "Use a plain name such as 'global_step100'."
        )
    return text


def read_latest(root: Path) -> str | None:
    if (path := commit.current(root / LATEST)) is None:
        return None
    data = disk.read_small(path, 4096)
    # Two bytes are too few to tell UTF-16 from a letter and a NUL.
    text = data.decode(json.detect_encoding(data) if len(data) > 2 else "utf-8", errors="replace")
    return checked_tag(text.strip().removesuffix("/"), f"The tag in {path}")


def write_latest(root: Path, tag: str) -> None:
    commit.write(root / LATEST, tag.encode())


def write_converter(root: Path) -> None:
    """The script that Trainer tells people to run. A checkpoint is whole without it, so a failure is no error.

    DeepSpeed's script, which cannot read the new checkpoint, is replaced. Any other file of that name is the user's.
    """
    path = root / CONVERTER
    with contextlib.suppress(CheckpointError, OSError):
        if not os.path.lexists(path):
            disk.write_durably(path, _CONVERTER_TEXT)
            mode = path.stat().st_mode
            path.chmod(mode | (mode & 0o444) >> 2)  # whoever may read it may run it
        elif _DEEPSPEED_CONVERTER.search(disk.read_small(path, 1 << 20)):
            disk.write_durably(path, _CONVERTER_TEXT)


def deepspeed_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*_states.pt") if _DEEPSPEED_FILE.fullmatch(path.name))


def manifest_in(folder: Path) -> Path | None:
    return commit.current(folder / manifest.NAME)


def checkpoint_files(folder: Path) -> list[Path]:
    """The files that a new save of this tag replaces."""
    return [*filter(None, [manifest_in(folder)]), *_our_files(folder), *deepspeed_files(folder)]


def holds_checkpoint(folder: Path) -> bool:
    return bool(manifest_in(folder) and not has_other_manifest(folder)) or bool(deepspeed_files(folder))


def has_other_manifest(folder: Path) -> bool:
    """Whether the folder has a `manifest.json` of the user's. Beside our data files, it is a damaged one of ours."""
    if (path := manifest_in(folder)) is None or not path.is_file() or _our_files(folder):
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        head = file.read(4096)
        return bool(head) and manifest.FORMAT.encode() not in head
    return False


def tags_in(root: Path) -> list[str]:
    return sorted(path.name for path in root.glob("*") if os.path.isdir(path) and holds_checkpoint(path))


def find(root: Path, tag: object = None) -> Path | None:
    """The folder of `tag`, else of the latest tag, else `root` if that is a tag's folder. None if there is none."""
    with disk.explained("read", root):
        if root.exists() and not root.is_dir():
            raise CheckpointError(f"{root} is a file. Give the folder that was passed to save_checkpoint.")
        name = read_latest(root) if tag is None else checked_tag(tag)
        if name is None:
            return root if holds_checkpoint(root) or _our_files(root) else _newest_tag(root)
        if not (root / name).is_dir():
            origin = f", which {root / LATEST} names" if tag is None else ""
            raise CheckpointError(f"There is no checkpoint {root / name}{origin}. {describe_tags(root)}")
        return root / name


def _newest_tag(root: Path) -> Path | None:
    """For a folder without `latest`: its only tag, or the last of one series whose numbers and dates agree."""
    tags = sorted(tags_in(root), key=series.numbers)
    if len(tags) > 1:
        is_series = series.counts_progress(tags[0]) and all(series.is_same(tags[0], tag) for tag in tags)
        paths = filter(None, (manifest_in(root / tag) for tag in tags if is_series))
        dates = [manifest.read(path).created_ns for path in paths]
        if not is_series or dates != sorted(dates):
            raise CheckpointError(
                f"There is no file {root / LATEST} to say which checkpoint is meant. {describe_tags(root)}"
            )
    return root / tags[-1] if tags else None


def describe_tags(root: Path) -> str:
    tags = tags_in(root)
    return f"Choose one of these tags: {', '.join(tags[-20:])}." if tags else f"{root} holds no checkpoint."


def lock(folder: Path) -> Callable[[], None]:
    """Keep another job from saving this tag at the same time, where the file system can. Returns the release."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise CheckpointError(f"Another job is saving to {folder}. Give each job a folder of its own.") from None
    except OSError:
        pass

    def release() -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a forked loader shares the descriptor
        os.close(descriptor)

    return release


def sweep(folder: Path, keep: set[str]) -> None:
    """Remove what earlier or interrupted saves wrote. Files that are not ours stay."""
    for path in _our_files(folder):
        if path.name not in keep:
            disk.remove(path)


def sweep_uncommitted(folder: Path, spared: set[str]) -> None:
    if (path := manifest_in(folder)) is None:
        sweep(folder, spared)
    else:
        with contextlib.suppress(CheckpointError):  # an unreadable manifest may need any of the files
            sweep(folder, spared | {file.name for file in manifest.read(path).files})


def prune(folder: Path, keep_last: int, history: series.SaveHistory) -> None:
    """Keep the newest checkpoints among those that this run has saved under tags like `folder`'s."""
    protected = {folder.name, read_latest(folder.parent)}
    dated = []
    for other in folder.parent.iterdir():
        is_alike = series.differ_only_in_numbers(folder.name, other.name)
        if not is_alike or other.is_symlink() or not other.is_dir() or other == folder:
            continue
        if path := manifest_in(other):
            with contextlib.suppress(CheckpointError):  # what we cannot read is not ours to delete
                found = manifest.read(path)
                if history.may_replace(folder.name, other.name, found.files[0].name):
                    dated.append((found.created_ns, other))
        elif series.is_same(folder.name, other.name) and _our_files(other):  # left by a save that was killed
            _delete(other)
    for _, other in sorted(dated, reverse=True)[keep_last - 1 :]:
        if other.name not in protected:
            _delete(other)


def _delete(folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(lock(folder))
        commit.delete(folder / manifest.NAME)  # first, so that what is left never looks whole
        disk.sweep_staged(folder)
        sweep(folder, set())
    with contextlib.suppress(OSError):
        folder.rmdir()


def _our_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*rank*") if _OUR_FILE.fullmatch(path.name)]
