"""Lists an engine's state as pieces, each with one rank to write it, and hands them to the writer."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor

from truezero import generators, torch_private
from truezero.checkpoint import adapters, codec, folder, live, salvage, writer
from truezero.checkpoint.contents import (
    BUFFER,
    GRADIENT,
    INNER,
    OBJECTS,
    OWN_STATE,
    WEIGHT,
    GroupRecord,
    OptimizerRecord,
    Piece,
    RunRecord,
    StateRecord,
    TensorInfo,
    optimizer_key,
    rank_key,
)
from truezero.checkpoint.objects import Trusted
from truezero.checkpoint.reader import CLIENT_STATE, RANDOM_STATE, RUN
from truezero.checkpoint.tensor_file import host_chunks
from truezero.checkpoint.together import gathered, together
from truezero.core.flat_param import ParamInfo
from truezero.core.runtime import info_of, runtime
from truezero.core.storage import fetch, is_bulky, is_plain
from truezero.core.subclasses import dense, inner_tensors, is_wrapper
from truezero.data import DistributedLoader
from truezero.distributed.group import Group
from truezero.errors import CheckpointError
from truezero.log import warn
from truezero.optim import clipping, own_state
from truezero.semantics.grad_proxy import has_grad
from truezero.semantics.parts import parts_of
from truezero.semantics.proxy import Proxy

_ACTIVITY = "saving a checkpoint"
_SMALLEST_SPLIT = 1 << 18  # elements; one replica writes a smaller piece alone
# A rank's digests of what may differ between ranks, and its parts of the optimizer's record, samples and checksums.
_Report = tuple[dict[str, str], bytes | None, dict[str, list[float]], dict[tuple[str, int], int]]


def save(
    engine: live.Engine, root: Any, tag: Any, client_state: Any, *, save_latest: bool, exclude_frozen: bool
) -> None:
    model = engine._sharded
    settings = model.settings.checkpoint
    counts = model.step_state
    client_state = _fetched(client_state)
    if engine._optimizer.optimizer is not None:
        engine._optimizer.synchronize(_ACTIVITY)
    mine = f"global_step{counts.steps}" if tag is None else str(tag), counts.micro_steps + counts.step_is_next
    tags, positions = zip(*live.synchronize(model, _ACTIVITY, mine, gradients=True), strict=True)
    if len(set(positions)) > 1 and counts.forced_boundary is None:
        raise CheckpointError(
            f"Nothing was saved: the ranks have run backward on {min(positions)} to {max(positions)} micro-batches, "
            "so the gradients are incomplete. Save at the same point of the loop on all ranks. In a signal handler, "
            "set a flag, all-reduce it after engine.step(), and save there."
        )
    writer.finish_background_save()
    inventory, peft_adapters = live.Inventory(model), adapters.describe(model.module)
    with torch_private.unobserved():
        destination = together(
            _ACTIVITY,
            lambda: writer.Destination(
                folder.checked_root(root),
                _agreed(tags, settings.tag_validation),
                save_latest,
                settings.keep_last,
                engine._save_history,
            ),
        )
        snapshot = _Snapshot(engine, inventory, peft_adapters, exclude_frozen)
        pieces = snapshot.pieces(client_state)
        writer.write(destination, pieces, snapshot.ties, background=settings.async_save)
        if model.world.rank == 0:
            folder.write_converter(destination.root)


def _fetched(state: Any) -> Any:
    """`state` with values in place of proxies such as `p.grad`. A later fetch would disturb the save's collectives."""
    with contextlib.suppress(RecursionError):  # The codec names a value that contains itself.
        if torch_private.instances_in(Proxy, state):
            return torch_private.map_instances(Proxy, Proxy.clone, state)
    return state


def _agreed(tags: Sequence[str], validation: str) -> str:
    if other := next((rank for rank, tag in enumerate(tags) if tag != tags[0]), None):
        problem = f"Rank 0 saves under the tag {tags[0]!r}, but rank {other} under {tags[other]!r}."
        if validation == "fail":
            raise CheckpointError(f"{problem} Give all ranks the same tag.")
        if validation == "warn":
            warn(f"{problem} All use rank 0's.")
    return folder.checked_tag(tags[0])


class _Snapshot:
    def __init__(
        self, engine: live.Engine, inventory: live.Inventory, adapters: dict[str, Any], exclude_frozen: bool
    ) -> None:
        self.engine, self.inventory, self.world = engine, inventory, engine._sharded.world
        self.frozen = [entry for entry in inventory.weights if live.never_trained(entry.tensor)]
        self.excluded = self.frozen if exclude_frozen else []
        self.weights = [
            entry for entry in inventory.weights if not (exclude_frozen and live.never_trained(entry.tensor))
        ]
        self.scales = [] if exclude_frozen else inventory.scales
        self.ties = {alias: entry.name for entry in self.weights + inventory.buffers for alias in entry.names[1:]}
        self.names = {entry.info: entry.name for entry in inventory.weights if entry.info}
        self.adapters = adapters
        self._per_rank: dict[str, Tensor] = {}
        self._pieces: list[Piece] = []

    def pieces(self, client_state: Any) -> list[Piece]:
        """List the pieces that this rank writes. All ranks call this, and each rank's errors reach all."""
        reports = gathered(_ACTIVITY, lambda: self._list_own(client_state))
        together(_ACTIVITY, lambda: self._list_rest(reports))
        # A sharded wrapper's dense values need all-gathers, which would disturb the writer's collectives.
        if keys := {WEIGHT + entry.name for entry in self.weights if not entry.info and parts_of(entry.tensor)}:
            self._pieces = [writer.on_host(piece) if piece.key in keys else piece for piece in self._pieces]
            runtime.all_gather_object(_ACTIVITY)
        return self._pieces

    def _list_own(self, client_state: Any) -> _Report:
        if not isinstance(client_state, Mapping):
            raise CheckpointError(f"client_state is a {type(client_state).__name__}. Pass a dict.")
        for entry in self.weights:
            self._pieces += self._weight_pieces(entry)
        random_state = _encoded(generators.capture(self.world.device), "the random state")
        self._pieces.append(Piece.whole(rank_key(self.world.rank, RANDOM_STATE), random_state))
        self._pieces += [_master_piece(entry.info, BUFFER + entry.name) for entry in self.scales if entry.info]
        whole = self.inventory.buffers + [entry for entry in self.scales if not entry.info]
        self._per_rank = {BUFFER + entry.name: _dense(entry) for entry in whole}
        for entry in self.inventory.buffers:
            self._per_rank |= _inner(entry)
        self._per_rank[CLIENT_STATE] = _encoded(dict(client_state), "client_state")
        states = self._list_optimizer_state()
        digests = {key: _digest(tensor) for key, tensor in self._per_rank.items()}
        base = self.frozen if self.adapters else []
        marks = adapters.samples(base), adapters.checksums(self.engine._sharded.module, base)
        return digests, codec.encode(states, "the optimizer's state") if states else None, *marks

    def _list_rest(self, reports: list[_Report]) -> None:
        rank, first, mine = self.world.rank, reports[0][0], reports[self.world.rank][0]
        for key, tensor in self._per_rank.items():
            if rank == 0:
                self._pieces.append(Piece.whole(key, tensor))
            elif mine[key] != first.get(key):
                self._pieces.append(Piece.whole(rank_key(rank, key), tensor))
        if rank == 0:
            parts = [codec.decode(states, "the optimizer's state") for _, states, *_ in reports if states]
            run = self._run_record({name: StateRecord(**state) for part in parts for name, state in part.items()})
            run.samples = {name: values for *_, samples, _ in reports for name, values in samples.items()}
            # Replicas report the same pieces.
            for (name, _), value in {piece: value for *_, sums in reports for piece, value in sums.items()}.items():
                run.checksums[name] = run.checksums.get(name, 0) + value
            self._pieces.append(Piece.whole(RUN, _encoded(_fields(run), "run")))

    def _weight_pieces(self, entry: live.Entry) -> Iterator[Piece]:
        if (info := entry.info) is None:
            # A subclass is loaded from its inner tensors. Its dense values are for exports, and are made when written.
            tensor_info = TensorInfo(tuple(entry.tensor.shape), entry.tensor.dtype)
            pieces = [Piece(WEIGHT + entry.name, tensor_info, 0, tensor_info.numel, partial(_dense, entry))]
            for key, inner in _inner(entry).items():
                if part := info_of(inner):
                    yield _master_piece(part, key)
                else:
                    pieces.append(Piece.whole(key, inner))
            yield from (_shared_out(piece, self.engine._sharded.mesh.all_ranks) for piece in pieces)
            return
        yield _master_piece(info, WEIGHT + entry.name)
        if has_grad(info):
            grad = info.flat.grad
            yield _cut_like(info, GRADIENT + entry.name, grad.dtype, partial(grad.piece, info.index))

    def _list_optimizer_state(self) -> dict[str, dict[str, Any]]:
        optimizer, records = self.engine._optimizer, {}
        if optimizer.optimizer is None:
            return {}
        updater, trusted = optimizer.updater, live.trusted_classes(optimizer)
        for info in optimizer.members():
            share, name, state = updater.share_of(info), self.names[info], info.state.values
            if share is None or (updater.replicated and info.flat.shard_group.index):
                continue
            bulky = {key: value for key, value in state.items() if is_bulky(value)}
            for key, stored in bulky.items():
                if updater.whole_tensors:
                    tensor_info = TensorInfo(tuple(stored.shape), stored.dtype)
                    piece = Piece(optimizer_key(name, key), tensor_info, 0, tensor_info.numel, partial(fetch, stored))
                    # Replicas of an unknown optimizer may have drawn other random numbers, so the first writes it all.
                    self._pieces += (
                        [piece] * (info.flat.replica_group.index == 0)
                        if updater.replicated
                        else [_shared_out(piece, info.flat.replica_group)]
                    )
                else:
                    self._pieces.append(_cut_like(info, optimizer_key(name, key), stored.dtype, partial(fetch, stored)))
            rest = {key: value for key, value in state.items() if key not in bulky} | updater.state.extras(info)
            if share.start == 0 and info.flat.replica_group.index == 0 and (rest or bulky):
                objects = {key: rest.pop(key) for key, value in list(rest.items()) if not _is_number(value)}
                records[name] = {"values": rest, "tensors": list(bulky), "has_objects": bool(objects)}
                if objects:
                    encoded = _encoded(objects, f"the optimizer's state of {name}", trusted)
                    self._pieces.append(Piece.whole(OBJECTS + name, encoded))
        if self.world.rank == 0:
            with torch_private.as_in_a_script():
                own = salvage.optional(partial(own_state.collect, updater)) or {}
                self._pieces.append(Piece.whole(OWN_STATE, _encoded(own, "the optimizer's state_dict()", trusted)))
        return records

    def _run_record(self, states: dict[str, StateRecord]) -> RunRecord:
        engine, model, optimizer = self.engine, self.engine._sharded, self.engine._optimizer
        scheduler, loader = engine.lr_scheduler, engine.training_dataloader
        if model.script_rescales_gradients:
            clipping.drop_default(model)
        return RunRecord(
            stage=model.settings.zero.stage,
            **model.step_state.saved()._asdict(),
            global_samples=int(engine.global_samples),
            skipped_steps=optimizer.skipped_steps,
            gradient_divisor=float(model.mesh.gradient_divisor(model.step_state.loss_scale)),
            frozen=[entry.name for entry in self.frozen],
            excluded=[name for entry in self.excluded for name in entry.names],
            extra_state=self.inventory.extra_state,
            model_config_json=_model_config(model.module),
            adapters=self.adapters,
            optimizer=self._optimizer_record(states),
            scheduler_kind=None if scheduler is None else type(scheduler).__name__,
            scheduler=None if scheduler is None else salvage.optional(partial(_schedule_state, scheduler)),
            loss_scale=optimizer.loss_scaler.state_dict(),
            loader=salvage.optional(partial(_position, loader)),
            overrides=model.overrides,
            earlier_saves=engine._save_history.identities(),
            **{name: value for each in model.extensions for name, value in each.state_dict().items()},
        )

    def _optimizer_record(self, states: dict[str, StateRecord]) -> OptimizerRecord | None:
        optimizer = self.engine._optimizer
        if optimizer.optimizer is None:
            return None
        groups, members = [], optimizer.members()
        for group in optimizer.param_groups:
            settings = {key: value for key, value in group.items() if key not in own_state.LOCAL_SETTINGS}
            names = [self.names[info] for info in map(info_of, group["params"]) if info and info in members]
            groups.append(GroupRecord(parameters=names, settings=live.without_functions(settings)))
        own = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
        return OptimizerRecord(
            kind=live.optimizer_kind(optimizer.optimizer), groups=groups, state=states, own=own, is_ordered=True
        )


def _master_piece(info: ParamInfo, key: str) -> Piece:
    return _cut_like(info, key, info.flat.master.dtype, info.master_piece)


def _cut_like(info: ParamInfo, key: str, dtype: torch.dtype, values: Callable[[], Tensor]) -> Piece:
    span = info.piece.in_tensor
    piece = Piece(key, TensorInfo(tuple(info.shape), dtype), span.start, span.stop, values)
    return _shared_out(piece, info.flat.replica_group)


def _shared_out(piece: Piece, holders: Group) -> Piece:
    """This rank's part of a piece that all `holders` have alike, so that all write and none repeats."""
    replica, replicas, numel = holders.index, holders.size, piece.stop - piece.start
    if replicas == 1:
        return piece
    if numel >= _SMALLEST_SPLIT:
        low, high = numel * replica // replicas, numel * (replica + 1) // replicas
    else:
        low, high = 0, numel if zlib.crc32(piece.key.encode()) % replicas == replica else 0
    return dataclasses.replace(
        piece, start=piece.start + low, stop=piece.start + high, fetch=lambda: piece.fetch().reshape(-1)[low:high]
    )


def _dense(entry: live.Entry) -> Tensor:
    if entry.tensor.is_meta:
        raise CheckpointError(f"{entry.name} is on the meta device and has no values to save.")
    with torch_private.as_in_a_script():
        return dense(entry.tensor)


def _inner(entry: live.Entry) -> dict[str, Tensor]:
    inner = inner_tensors(entry.tensor) if is_wrapper(entry.tensor) else {}
    return {f"{INNER}{entry.name}/{path}": tensor for path, tensor in inner.items()}


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str) or (is_plain(value) and not value.ndim)


def _schedule_state(scheduler: Any) -> Any:
    if not hasattr(scheduler, "state_dict"):
        raise CheckpointError(f"{type(scheduler).__name__} needs state_dict and load_state_dict to be saved.")
    return live.without_functions(scheduler.state_dict())


def _position(loader: Any) -> Any:
    if isinstance(loader, DistributedLoader):
        return loader.state_for_checkpoint()
    return loader.state_dict() if hasattr(loader, "state_dict") else None


def _encoded(value: Any, name: str, trusted: Trusted | None = None) -> Tensor:
    return codec.bytes_tensor(codec.encode(value, name, trusted))


def _fields(value: Any) -> Any:
    """A record as nested dicts. pydantic's own dump would also rebuild the users' values inside it."""
    if isinstance(value, RunRecord | GroupRecord | StateRecord):
        return {name: _fields(item) if name == "optimizer" else item for name, item in value}
    if isinstance(value, OptimizerRecord):
        state = {name: _fields(record) for name, record in value.state.items()}
        return dict(value) | {"groups": [_fields(group) for group in value.groups], "state": state}
    return value


def _digest(tensor: Tensor) -> str:
    digest = xxhash.xxh3_128(f"{tensor.shape} {tensor.dtype}".encode())
    for chunk in host_chunks(tensor, 1 << 24):
        digest.update(chunk)
    return digest.hexdigest()


def _model_config(module: Any) -> str | None:
    """A transformers model's config, for `export`. Under an adapter the weights' names no longer match it."""
    config = getattr(module, "config", None)
    if (
        not hasattr(module, "from_pretrained")
        or hasattr(module, "peft_config")
        or not hasattr(config, "to_json_string")
    ):
        return None
    try:
        entries = json.loads(config.to_json_string())  # type: ignore[union-attr]
    except (TypeError, ValueError):  # the script has put an object in it; that must not cost the checkpoint
        return None
    return json.dumps(entries | {"architectures": [type(getattr(module, "_orig_mod", module)).__name__]})
