"""Checks that the weights used in forward and backward equal the masters, and that replicas agree.

Every rank takes the digest of each owner's piece of each parameter that it uses. At the step, owners publish the
digests of their masters, rounded or quantised as the copies should be. One flipped bit shows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from truezero import torch_private
from truezero.core.flat_param import ParamInfo
from truezero.core.pieces import cut, cut_expert_shard
from truezero.core.runtime import runtime
from truezero.core.sharded_parameter import raw_data
from truezero.core.unsharded import Precision
from truezero.distributed import quantize
from truezero.distributed.world import World
from truezero.features.audit import probes
from truezero.features.audit.findings import Tally
from truezero.features.audit.sketch import digest, real, relative_difference
from truezero.semantics.writes import writes_of

_MOST_SUMS, _SHORTEST_STRETCH = 16, 1 << 16


class Checksum(NamedTuple):
    digest: int
    # Sums over equally long slices of the values. They only estimate how large a difference is.
    sums: list[float]

    def distance(self, other: "Checksum") -> float:
        gaps = torch.tensor(self.sums, dtype=torch.float64) - torch.tensor(other.sums, dtype=torch.float64)
        return float(gaps.abs().max())


class Master(NamedTuple):
    """Digests of one rank's master piece: as stored, cast to the compute dtype, and after an int8 round trip."""

    dtype: torch.dtype
    kept: Checksum
    exact: Checksum
    quantized: Checksum | None


class Use(NamedTuple):
    exact: bool
    # By the owner's index in the shard group.
    digests: tuple[tuple[int, int], ...]


@dataclass
class Seen:
    checksums: dict[int, Checksum]
    # Whether the script had written to the unsharded weight, which may then be ahead of the master.
    edited: bool
    # Whether a pass that gives gradients used these values.
    trains: bool = False


class WeightCheck:
    def __init__(self, infos: Sequence[ParamInfo], world: World, tally: Tally) -> None:
        self._world, self._tally = world, tally
        self._checksums: dict[tuple[int, torch.dtype], Checksum] = {}
        # One entry for each time that a parameter was written during this step.
        self._masters: dict[ParamInfo, list[Master]] = {info: [self._read_master(info)] for info in infos}
        self._uses: dict[ParamInfo, list[dict[Use, Seen]]] = {info: [{}] for info in infos}

    def in_use(self, info: ParamInfo) -> None:
        buffer, param = info.flat.current_buffer, info.param
        if buffer is None or param is None or not info.flat.is_unsharded or info not in self._uses:
            return
        with torch_private.unobserved():
            pieces = cut(info, raw_data.__get__(param).to(info.flat.dtype).reshape(-1))
        is_exact, writes = buffer.precision is Precision.EXACT, writes_of(info.flat)
        self._note_use(info, dict(enumerate(pieces)), is_exact, lambda: writes.has_write(info))

    def expert_shard_in_use(self, info: ParamInfo, values: Tensor) -> None:
        if info in self._uses:
            self._note_use(info, cut_expert_shard(info, values), True, lambda: False)

    def _note_use(self, info: ParamInfo, pieces: dict[int, Tensor], exact: bool, is_edited: Callable[[], bool]) -> None:
        uses = self._uses[info][-1]
        if uses and not (torch.is_grad_enabled() or torch_private.in_backward()):
            return  # Generation would pay for every token.
        trains = torch_private.in_backward() or (bool(probes.running) and torch.is_grad_enabled())
        with torch_private.unobserved():
            use = Use(exact, tuple((owner, digest(piece)) for owner, piece in pieces.items()))
            if use not in uses:
                uses[use] = Seen(
                    {owner: self._checksum(pieces[owner], known) for owner, known in use.digests}, is_edited()
                )
            uses[use].trains |= trains

    def rewritten(self, info: ParamInfo, *, from_buffer: bool) -> None:
        for seen in self._uses[info][-1].values():
            seen.edited |= from_buffer
        self._masters[info].append(self._read_master(info))
        self._uses[info].append({})

    def last_digest(self, info: ParamInfo) -> int:
        return self._masters[info][-1].kept.digest

    def conclude(self, infos: Iterable[ParamInfo] | None = None) -> None:
        """All ranks call this, once writes are committed."""
        chosen = list(self._masters if infos is None else infos)
        for info in chosen:
            with torch.enable_grad():
                self.in_use(info)
            self._check_at_rest(info)
        published = runtime.all_gather_object("auditing the weights", [self._masters[info] for info in chosen])
        passing_edits: dict[ParamInfo, float] = {}
        trained: set[str] = set()
        for position, info in enumerate(chosen):
            masters = [of_rank[position] for of_rank in published]
            self._check_replica(info, masters[self._world.rank][-1], masters[info.flat.replica_group.ranks[0]][-1])
            # Versions are counted back from the last write, since a rank that began auditing earlier has more of them.
            ages = range(1, min(map(len, masters)) + 1)
            owners = {age: [masters[owner][-age] for owner in info.flat.shard_group.ranks] for age in ages}
            for age in ages:
                for use, seen in self._uses[info][-age].items():
                    if seen.trains:
                        trained.add(info.name)
                    gap = _gap(use, seen, owners[age])
                    if gap is None:
                        self._tally.counts["weights", "copies equal their masters"] += 1
                    elif not seen.edited:
                        owner = info.flat.shard_group.ranks[gap[0]]
                        problem = f"This rank computed with other values than those of the master on rank {owner}."
                        self._fail(info, problem, gap[1], *_suspect(info))
                    elif seen.trains and all(_gap(use, seen, later) for later in owners.values()):
                        passing_edits[info] = gap[1]
            self._masters[info], self._uses[info] = self._masters[info][-1:], [{}]
        self._check_passing_edits(passing_edits, trained)

    def _check_passing_edits(self, edits: dict[ParamInfo, float], trained: set[str]) -> None:
        """A script may train with changed weights and then put the old ones back, but not on some ranks only."""
        unedited = runtime.all_gather_object("auditing the weights", trained - {info.name for info in edits})
        for info, size in edits.items():
            if others := [rank for rank, names in enumerate(unedited) if info.name in names]:
                self._fail(
                    info,
                    f"This rank trained with other values than the master's, which rank {others[0]} used.",
                    size,
                    "a hook or a kernel changed the weight on this rank only, and put it back afterwards.",
                    "look for writes to this parameter during forward or backward.",
                )

    def _checksum(self, values: Tensor, known_digest: int | None = None) -> Checksum:
        """Digest and sums of `values`. The costly sums are cached by digest, since most copies equal a master."""
        key = digest(values) if known_digest is None else known_digest, values.dtype
        if key not in self._checksums:
            stretches = real(values).tensor_split(min(values.numel() // _SHORTEST_STRETCH + 1, _MOST_SUMS))
            sums = torch.stack([part.sum(dtype=torch.float64) for part in stretches])
            self._checksums[key] = Checksum(key[0], sums.tolist())
        return self._checksums[key]

    def _read_master(self, info: ParamInfo) -> Master:
        with torch_private.unobserved():
            kept = _master_on_device(info)
            exact, of_kept = kept.to(info.flat.dtype), self._checksum(kept)
            quantized = self._checksum(self._through_int8(info, exact)) if info.flat.placement.quantized else None
            return Master(kept.dtype, of_kept, of_kept if exact is kept else self._checksum(exact), quantized)

    def _through_int8(self, info: ParamInfo, exact: Tensor) -> Tensor:
        if not exact.numel():
            return exact
        blocks = torch.nn.functional.pad(exact, (0, -exact.numel() % quantize.BLOCK)).view(-1, quantize.BLOCK)
        restored = quantize.from_int8(quantize.to_int8(blocks)).view_as(blocks)
        # Half a step of 1/127 of the block's largest value, with the step rounded up to bfloat16.
        bound = blocks.abs().amax(1, keepdim=True).float() * (0.5 / 127 * 1.02) + torch.finfo(torch.float32).tiny
        if ((restored - blocks).abs() > bound).any():
            self._fail(
                info,
                "Quantising this weight to int8 errs by more than half a step.",
                relative_difference(restored, blocks),
                "a faulty kernel or device.",
                "switch off zero_quantized_weights and zero_quantized_nontrainable_weights.",
            )
        return restored.view(-1)[: exact.numel()].to(exact.dtype)

    def _check_at_rest(self, info: ParamInfo) -> None:
        master, now = self._masters[info][-1], _master_on_device(info)
        if now.dtype == master.dtype and digest(now) != master.kept.digest:
            self._fail(
                info,
                "The master weight changed with no update, load or edit, so every cache of it is stale.",
                self._checksum(now).distance(master.kept),
                "a kernel that writes outside its own memory, a write through a raw pointer, or faulty memory.",
                "write weights only by load_state_dict or in-place torch operations. If none does, test this device.",
            )

    def _check_replica(self, info: ParamInfo, mine: Master, first: Master) -> None:
        if mine.kept.digest != first.kept.digest:
            self._fail(
                info,
                f"The master weight differs from its replica on rank {info.flat.replica_group.ranks[0]}.",
                mine.kept.distance(first.kept),
                "the ranks have drifted apart: the optimizer's state is damaged on one, or a device computes wrongly.",
                "resume from a checkpoint. If it happens again, test this device.",
            )

    def _fail(self, info: ParamInfo, problem: str, size: float, cause: str, advice: str) -> None:
        problem += f" The difference is {size:.3g}."
        self._tally.report("weights", info, problem, cause, advice, self._world.rank, size)


def _master_on_device(info: ParamInfo) -> Tensor:
    """The master piece, copied to the device: digests differ on the host, where `offload_states` may move it."""
    return info.master_piece().to(info.flat.device)


def _gap(use: Use, seen: Seen, masters: list[Master]) -> tuple[int, float] | None:
    """The first shard owner whose master piece differs from the values used, and the size of the difference."""
    for owner, used in seen.checksums.items():
        master = masters[owner]
        wanted = master.exact if use.exact or master.quantized is None else master.quantized
        if used.digest != wanted.digest:
            return owner, used.distance(wanted)
    return None


def _suspect(info: ParamInfo) -> tuple[str, str]:
    flat = info.flat
    if flat.placement.hpz_size > 1:
        cause = "hpZ's copy within the node is stale or damaged."
        return cause, "set zero_hpz_partition_size to 1. If the audit then passes, the fault is in that copy."
    if not flat.placement.persistent and not flat.master.is_on_device:
        return "the offloaded copy is stale or damaged.", "run without offloading, and test the disk or host memory."
    cause = "the whole copy of the weights is stale, or was damaged in transit or by a kernel or a raw write."
    return (
        cause,
        "look for code that writes to weights through raw pointers. If there is none, test this device and link.",
    )
