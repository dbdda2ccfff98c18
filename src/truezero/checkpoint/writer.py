"""Writes a checkpoint so that, whenever it is interrupted, the old one or the new one is there, whole.

1. Each rank leaves a marker, which rank 0 must see. It then writes and flushes a file under a name that no earlier save
   used, and a receipt that describes it. Each file is written once, from start to end, as bucket mounts require.
2. Rank 0 joins the receipts into a manifest and puts that in place. This is the commit.
3. Rank 0 points `latest` at the tag, and only then removes what the save has replaced.

Receipts are files because a background thread may not use the ranks' control channel.
"""

import atexit
import contextlib
import dataclasses
import math
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import ClassVar

import torch

from truezero.checkpoint import commit, disk, folder, manifest, permissions
from truezero.checkpoint.contents import Piece, TensorInfo
from truezero.checkpoint.manifest import BLOCK_BYTES, FileEntry, Manifest, PieceEntry, TensorEntry
from truezero.checkpoint.series import SaveHistory
from truezero.checkpoint.tensor_file import DTYPE_NAMES, TensorFile, host_chunks
from truezero.checkpoint.together import gathered, on_first_rank, together
from truezero.core.runtime import runtime
from truezero.errors import CheckpointError
from truezero.log import logger

STALL_SECONDS = 600.0  # how long rank 0's background thread waits for a rank whose file has stopped growing
_SECONDS_AFTER_A_FAILURE = 5.0  # the same once a rank is lost, since the process cannot exit before this thread
_SLOWEST_UPLOAD = 5e6  # bytes a second; on a mount that uploads a file when it is closed, no other host sees it grow
_CHUNK_BYTES = 16 * BLOCK_BYTES


@dataclasses.dataclass(frozen=True)
class Destination:
    root: Path
    tag: str
    save_latest: bool = True
    keep_last: int | None = None
    history: SaveHistory = dataclasses.field(default_factory=SaveHistory)


def write(destination: Destination, pieces: Sequence[Piece], ties: dict[str, str], *, background: bool = False) -> None:
    """All ranks call this. Together their pieces must cover each tensor once."""
    finish_background_save()
    save = _Save(destination, ties)
    try:
        save.prepare()
        if background:
            copies = together("copying a checkpoint", lambda: [on_host(piece) for piece in pieces])
        else:
            together("writing a checkpoint", lambda: save.write_part(pieces))
    except BaseException as error:
        # All ranks get a CheckpointError. After any other, rank 0 may be committing, and only it knows.
        if save.rank == 0 or isinstance(error, CheckpointError):
            save.abandon()
        raise
    if background:
        _BackgroundSave.running = _BackgroundSave(save, copies)
    else:
        on_first_rank("committing a checkpoint", save.commit)


def finish_background_save() -> None:
    """Wait until the save that runs in the background, if any, is committed. All ranks call, and get its error."""
    running, _BackgroundSave.running = _BackgroundSave.running, None
    if running:
        running.finish()


def wait_for_commit() -> bool:
    """Wait for this rank's part of the background save, without communicating. Returns False if it failed.

    Only on rank 0, which commits, does True mean that the checkpoint is whole.
    """
    running = _BackgroundSave.running
    return not running or running.committed.exception() is None


def on_host(piece: Piece) -> Piece:
    if piece.start == piece.stop:
        return piece
    copy = piece.fetch().detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return dataclasses.replace(piece, fetch=[copy].pop)  # handed over once, so memory is freed as the file grows


class _Save:
    def __init__(self, destination: Destination, ties: dict[str, str]) -> None:
        self.destination, self.ties = destination, ties
        self.folder = destination.root.absolute() / destination.tag  # the script may change its directory meanwhile
        self.rank, self.ranks = runtime.world.rank, runtime.world.size
        self.files: list[Path] = []
        self._older_files: set[str] = set()
        self._replaced: Path | None = None  # the file whose permissions the new ones get
        self._held = contextlib.ExitStack()

    def prepare(self) -> None:
        save_id, replaced = on_first_rank("starting a checkpoint", self._claim_folder)
        self._replaced = self.folder / replaced if replaced else None
        self.files = [self.folder / f"rank{rank:05}-{save_id}.safetensors" for rank in range(self.ranks)]
        self.destination.history.note_save(self.files[0].name)
        gathered("creating checkpoint files", self._create_marker)
        on_first_rank("finding checkpoint files", self._require_shared_folder)

    def _claim_folder(self) -> tuple[str, str | None]:
        with disk.explained("save to", self.folder):
            disk.make_folder(self.folder)
            self._held.callback(folder.lock(self.folder))
            if folder.has_other_manifest(self.folder):
                raise CheckpointError(
                    f"{self.folder / manifest.NAME} is not a checkpoint's, and would be replaced. Give another tag."
                )
            folder.sweep_uncommitted(self.folder, spared=set())
            self._older_files = set(os.listdir(self.folder))
            replaced = permissions.most_private(folder.checkpoint_files(self.folder))
        return secrets.token_hex(6), replaced.name if replaced else None

    def _create_marker(self) -> None:
        with disk.explained("save to", self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with permissions.create(_marker(self.files[self.rank]), self._replaced) as marker:
                marker.write(b"\n")  # Mountpoint uploads an empty file only later

    def _require_shared_folder(self) -> None:
        if unseen := self._ranks_without_file(set(os.listdir(self.folder))):
            raise CheckpointError(
                f"Rank 0 does not see the files of ranks {unseen} in {self.folder}. All ranks must save to one folder "
                "on storage that they share: node-local storage (checkpoint.use_node_local_storage) is not supported."
            )

    def _ranks_without_file(self, present: set[str]) -> list[int]:
        return [rank for rank, path in enumerate(self.files) if _marker(path).name not in present]

    def write_part(self, pieces: Sequence[Piece]) -> None:
        path = self.files[self.rank]
        filled = {piece.key: piece for piece in pieces if piece.stop > piece.start}
        infos = {key: TensorInfo((piece.stop - piece.start,), piece.info.dtype) for key, piece in filled.items()}
        entries = {
            piece.key: TensorEntry(dtype=DTYPE_NAMES[piece.info.dtype], shape=list(piece.info.shape), pieces=[])
            for piece in pieces
        }
        with disk.explained("write", path):
            with permissions.create(path, self._replaced) as target:
                file = TensorFile(target, infos)
                for key, offset in file.offsets.items():
                    piece = filled[key]
                    checksums = _write_piece(file, piece)
                    entries[key].pieces.append(PieceEntry(piece.start, piece.stop, self.rank, offset, checksums))
                file.finish()
            header_checksum = manifest.checksum(file.header)
            entry = FileEntry(
                name=path.name, size=file.size, header_size=len(file.header), header_checksum=header_checksum
            )
            receipt = Manifest(created_ns=time.time_ns(), files=[entry], tensors=entries)
            with permissions.create(_receipt(path), self._replaced) as target:
                target.write(receipt.model_dump_json().encode())

    def await_receipts(self, cancelled: threading.Event) -> None:
        written, progress_time, late = -1, time.monotonic(), list(range(self.ranks))
        while not cancelled.is_set():
            with disk.explained("finish", self.folder):
                present = set(os.listdir(self.folder))
                if failed := self._ranks_without_file(present):
                    raise CheckpointError(f"Ranks {failed} could not write their part of {self.folder}.")
                if not (late := [rank for rank in late if not self._has_receipt(rank, present)]):
                    return
                sizes = [self.files[rank].stat().st_size for rank in late if self.files[rank].name in present]
                if sum(sizes) != written:
                    written, progress_time = sum(sizes), time.monotonic()
                patience = STALL_SECONDS + self.files[0].stat().st_size / _SLOWEST_UPLOAD
            patience = min(patience, _SECONDS_AFTER_A_FAILURE if runtime.world.watchdog.has_failed else math.inf)
            if time.monotonic() - progress_time > patience:
                raise CheckpointError(f"Ranks {late} wrote nothing to {self.folder} for {patience:.0f} s.")
            cancelled.wait(0.05)
        raise CheckpointError(f"The save to {self.folder} was given up because another rank failed.")

    def _has_receipt(self, rank: int, present: set[str]) -> bool:
        """Whether `rank`'s receipt is complete. A partial one does not parse, or on a bucket mount does not open."""
        with contextlib.suppress(OSError, ValueError):
            return _receipt(self.files[rank]).name in present and bool(_read_receipt(self.files[rank]))
        return False

    def commit(self) -> None:
        with self._held:
            try:
                self._write_manifest()
            except BaseException:  # perhaps after the rename, which may then not have reached the disk
                folder.sweep_uncommitted(self.folder, spared=self._older_files)
                raise
            if self.destination.save_latest:
                folder.write_latest(self.folder.parent, self.folder.name)
            folder.sweep(self.folder, keep={path.name for path in self.files})
            for replaced in folder.deepspeed_files(self.folder):
                disk.remove(replaced)
        if self.destination.keep_last:
            try:
                folder.prune(self.folder, self.destination.keep_last, self.destination.history)
            except (OSError, CheckpointError) as error:
                logger.warning(f"{self.folder} is saved, but an older checkpoint could not be removed: {error}")

    def _write_manifest(self) -> None:
        path = self.folder / manifest.NAME
        with disk.explained("write", path):
            parts = [_read_receipt(file) for file in self.files]
            data = manifest.dump(manifest.merge(parts, self.ties), path)
            disk.sync(self.folder)  # the names of the data files must reach the disk before the manifest does
        commit.write(path, data)

    def abandon(self) -> None:
        """Remove this save's files. Call it only if the save cannot have been committed."""
        for path in self.files if self.rank == 0 else self.files[self.rank : self.rank + 1]:
            for each in (_marker(path), _receipt(path), path):
                disk.remove(each)
        self._held.close()


def _receipt(path: Path) -> Path:
    return path.with_name(path.name + folder.RECEIPT)


def _read_receipt(path: Path) -> Manifest:
    return Manifest.model_validate_json(_receipt(path).read_bytes())


def _marker(path: Path) -> Path:
    return path.with_name(path.name + disk.PARTIAL)


def _write_piece(file: TensorFile, piece: Piece) -> str:
    values = piece.fetch()
    if (values.numel(), values.dtype) != (piece.stop - piece.start, piece.info.dtype):
        raise CheckpointError(f"{piece.key} changed its size or dtype while it was being saved.")
    checksums = []
    for chunk in host_chunks(values, _CHUNK_BYTES):
        for start in range(0, len(chunk), BLOCK_BYTES):
            block = chunk[start : start + BLOCK_BYTES]
            checksums.append(manifest.checksum(block))  # leaves the block in the CPU's cache for the write
            file.write(block)
    return "".join(checksums)


class _BackgroundSave:
    """A checkpoint that a thread is writing. There is at most one, since engines may share a folder."""

    running: "ClassVar[_BackgroundSave | None]" = None

    def __init__(self, save: _Save, pieces: Sequence[Piece]) -> None:
        self.save, self.process = save, os.getpid()
        self.written: Future[None] = Future()
        self.committed: Future[None] = Future()
        self._cancelled = threading.Event()
        threading.Thread(target=self._run, args=(pieces,), name="truezero-checkpoint", daemon=False).start()

    def _run(self, pieces: Sequence[Piece]) -> None:
        try:
            with self._abandoning():
                self.save.write_part(pieces)
            self.written.set_result(None)
            if self.save.rank == 0:
                with self._abandoning():
                    self.save.await_receipts(self._cancelled)
                self.save.commit()
            self.committed.set_result(None)
        except BaseException as error:
            if not self.written.done():
                self.written.set_exception(error)
            self.committed.set_exception(error)
            logger.error(f"The background save to {self.save.folder} failed: {error}")

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.save.abandon()  # a missing marker is also how rank 0 learns of the failure
            raise

    def finish(self) -> None:
        try:
            self._finish_writing()
            together("committing a background save", self.committed.result)
        except CheckpointError as error:
            raise CheckpointError(f"The background save to {self.save.folder} failed. {error}") from error
        finally:
            self._cancelled.set()

    def _finish_writing(self) -> None:
        try:
            together("waiting for a background save", self.written.result)
        except CheckpointError:  # some rank wrote no receipt, so there can be no commit
            self._cancelled.set()
            self.committed.exception()
            self.save.abandon()
            raise


@atexit.register
def _fail_at_exit() -> None:
    save = _BackgroundSave.running
    if save and save.process == os.getpid() and (error := save.committed.exception()):
        logger.error(f"The last checkpoint, {save.save.folder}, was not saved: {error}")
        sys.stdout.flush()
        os._exit(1)  # an exception here would leave the exit status at 0
