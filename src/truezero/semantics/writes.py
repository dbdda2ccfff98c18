"""`WriteTracker`, which finds what a script has written into unsharded weights, and commits it or refuses it."""

import contextlib
import enum
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, cast

import torch
from torch import Tensor

from truezero import torch_private
from truezero.core.flat_param import FlatParam, FlatState, ParamInfo
from truezero.core.rewrite import rewrite
from truezero.core.sharded_parameter import bind, raw_data
from truezero.core.unsharded import Precision
from truezero.distributed.watchdog import name_ranks
from truezero.errors import UsageError
from truezero.semantics.fingerprint import Fingerprint
from truezero.semantics.low_bits import LowBits

# What a `GatheredParameters` block must put back at its end: each parameter's modifier rank from before it.
OuterModifiers = Mapping[ParamInfo, int | None]


class WriteState(enum.Enum):
    """
    WATCHING --declaring--> DECLARED --commit--> COMMITTING --> WATCHING

    Only a block with a modifier rank goes through DECLARED.
    """

    WATCHING = enum.auto()
    # A block with a modifier rank has ended. The ranks will compare their buffers, so none may drop its own.
    DECLARED = enum.auto()
    COMMITTING = enum.auto()


@dataclass
class _Record:
    """What is known of the writes to one parameter."""

    # The parameter's version counter when its writes were last committed.
    committed_version: int
    # The rank whose writes count, inside `GatheredParameters(modifier_rank=...)`.
    modifier_rank: int | None = None
    # Whether `.data` was used inside that block. A write through it may leave the values as they were.
    handed_out: bool = False
    # What `.data` and `detach()` have returned. These must keep their values when `.data` is assigned.
    aliases: list[weakref.ref[Tensor]] = field(default_factory=list)
    # How often the script has got such an alias or overwritten the values, and how often it has assigned to `.data`.
    touches: int = 0
    assignments: int = 0
    # Whether its fingerprint was taken on suspicion, with no alias handed out.
    is_probed: bool = False
    # Set once such a fingerprint has shown a write. It is then compared at every step.
    always_watched: bool = False
    # The methods by which a pass has taken a view or the address of it.
    lent_by: set[str] = field(default_factory=set)


class WriteTracker:
    """Owns all that is known of a script's writes to one flat, from the write to its commit into the masters.

    An in-place operation shows in the parameter's version counter. A write through an alias, such as `.data`, does not,
    so a parameter is fingerprinted when an alias of it leaves the engine. The patches in this package report aliases
    and assignments, and `GatheredParameters` its blocks. The core calls only the methods of `flat_param.Writes`: it
    runs `find` before it drops a buffer or reads a master, and then has all ranks `commit`.
    """

    _with_ties: ClassVar[weakref.WeakSet["WriteTracker"]] = weakref.WeakSet()

    def __init__(self, flat: FlatParam) -> None:
        self._flat, self._state = flat, WriteState.WATCHING
        self._records = [_Record(torch_private.version_of(cast(Tensor, info.param))) for info in flat.infos]
        # The rest is by the parameter's index. First, the contents of the present buffer's views when last looked at.
        self._fingerprints: dict[int, Fingerprint] = {}
        # The parameters of the block that has made the state DECLARED.
        self._declared: set[int] = set()
        # The shape that an in-place operation such as `t_` gave a parameter, until that write has been refused.
        self._reshaped: dict[int, torch.Size] = {}
        # If `.data` was last set to another parameter's memory: that parameter, and its `assignments` then.
        self._ties: dict[int, tuple[ParamInfo, int]] = {}
        self._low_bits: dict[int, LowBits] = {}

    def _expect(self, *states: WriteState) -> None:
        if self._state not in states:
            expected = [state.name for state in states]
            raise AssertionError(f"The write tracker of {self._flat.name} is {self._state.name}, not {expected}.")

    # Following the flat.

    def watch(self, *, everything: bool = False) -> None:
        """Fingerprint the unsharded parameters that may be written in a way that leaves no other trace."""
        everything = everything or self._flat.is_in_first_step
        for index, record in enumerate(self._records):
            if everything or record.always_watched:
                self._probe(index)

    def undo_rebinding(self) -> None:
        """Bring back, with its values, each unsharded parameter to which `.data =` or `set_` has given other memory."""
        for info, view in zip(self._flat.infos, self._flat.bound_buffer.views, strict=True):
            if (param := info.param) is None or torch_private.views_alike(param, view):
                continue
            with torch_private.unobserved():
                values = raw_data.__get__(param)
                bind(param, view)
                # After `as_strided_`, elements may share memory, which a copy of the values would not keep.
                is_in_place = values.data_ptr() == view.data_ptr()
                if values.shape != view.shape or (
                    is_in_place and not values.permute(values.dim_order()).is_contiguous()
                ):
                    self._reshaped[info.index] = values.shape
                else:
                    self.overwrite(info, values)

    def forget_buffer(self) -> None:
        if self._declared and self._flat.state is not FlatState.FREED:
            self._expect(WriteState.WATCHING, WriteState.COMMITTING)
        self._fingerprints = {}

    @property
    def needs_buffer(self) -> bool:
        return bool(self._declared) or any(map(self._flat.is_aliased, [*self._fingerprints]))

    def after_rewrite(self, infos: Sequence[ParamInfo]) -> None:
        flat, is_commit = self._flat, self._state is WriteState.COMMITTING
        for info in infos if self._low_bits and not is_commit else ():
            self._low_bits.pop(info.index, None)
        for info, record in zip(flat.infos, self._records, strict=True):
            if (param := info.param) is not None:
                record.committed_version = torch_private.version_of(param)
            if not flat.open_blocks:
                record.handed_out = any(alias() is not None for alias in record.aliases)
        watched = [index for index in [*self._fingerprints] if flat.open_blocks or flat.is_aliased(index)]
        self._fingerprints = {}
        for index in watched:
            self._fingerprint(index)
        if flat.is_unsharded:
            self.watch()

    def accept_version(self, info: ParamInfo) -> None:
        self._records[info.index].committed_version = torch_private.version_of(cast(Tensor, info.param))

    def note_pass(self) -> None:
        flat = self._flat
        if not flat.is_unsharded or flat.master.dtype == flat.dtype:
            return
        for info, record in zip(flat.infos, self._records, strict=True):
            param = info.param
            if param is not None and (record.handed_out or torch_private.version_of(param) != record.committed_version):
                with torch_private.unobserved():
                    self._bits(info).note_use(flat.bound_buffer.views[info.index].view(-1)[info.piece.in_tensor])

    # What the script does.

    def track_alias(self, info: ParamInfo) -> None:
        """Call this before a script gets an alias of a gathered parameter."""
        self._records[info.index].is_probed = False
        self._fingerprint(info.index)

    def track_view(self, info: ParamInfo, storage: int) -> bool:
        """`track_alias` for a view, which may have outlived the unsharding. False if it does not lie in the buffer."""
        buffer = self._flat.buffer
        if buffer is None or not buffer.views or torch_private.storage_id(buffer.views[info.index]) != storage:
            return False
        self.track_alias(info)
        return True

    def remember_alias(self, info: ParamInfo, alias: Tensor) -> None:
        """The script has got `alias`, which must keep its values when `.data` is assigned."""
        record = self._records[info.index]
        record.aliases = [*(earlier for earlier in record.aliases if earlier() is not None), weakref.ref(alias)]
        record.handed_out, record.touches = True, record.touches + 1

    def probe_once(self, info: ParamInfo, method: str) -> None:
        """Fingerprint a weight the first time that a pass lends it out in this way, for a kernel that starts late."""
        lent_by = self._records[info.index].lent_by
        if method not in lent_by and self._flat.is_unsharded:
            lent_by.add(method)
            self._probe(info.index)

    def overwrite(self, info: ParamInfo, values: Tensor) -> None:
        """As `p.data = values`: earlier aliases keep the old values, as in `old = p.data; p.data = x; p.data = old`."""
        record, view = self._records[info.index], self._flat.bound_buffer.views[info.index]
        self._fingerprint(info.index)
        before, storage = view.clone(), torch_private.storage_id(view)
        values = values.clone() if torch_private.storage_id(values) == storage else values
        for alias in (reference() for reference in record.aliases):
            if alias is not None and torch_private.storage_id(alias) == storage:
                alias.data = before.as_strided(alias.shape, alias.stride(), alias.storage_offset())
        record.aliases, record.handed_out, record.touches = [], True, record.touches + 1
        view.copy_(values)

    def note_assignment(self, info: ParamInfo) -> None:
        """The script assigns to `.data`, which ends any tie that it has made with this parameter."""
        self._ties.pop(info.index, None)
        self._records[info.index].assignments += 1

    def note_tie(self, info: ParamInfo, source: ParamInfo) -> None:
        """The values just assigned lie in the memory of `source`, so one process would now have the two tied."""
        self._ties[info.index] = source, writes_of(source.flat)._records[source.index].assignments
        self._with_ties.add(self)

    @classmethod
    def take_tie(cls) -> str | None:
        """Names a parameter that one process would have sharing memory with another, if either trains. Told once."""
        for tracker in [*cls._with_ties]:
            while tracker._ties:
                index, (source, assignments) = tracker._ties.popitem()
                info = tracker._flat.infos[index]
                holds = writes_of(source.flat)._records[source.index].assignments == assignments
                params = [param for each in (info, source) if (param := each.param) is not None]
                if holds and len(params) == 2 and any(param.requires_grad for param in params):
                    return f"The .data of {info.name} was set to that of {source.name}"
            cls._with_ties.discard(tracker)
        return None

    def write_master(self, info: ParamInfo, piece: Tensor) -> None:
        """Replace this rank's piece of the master with values of the master's dtype. All ranks call this in step."""
        self._expect(WriteState.WATCHING)
        bits = self._bits(info)
        for _, master in rewrite([info]):
            bits.write_wide(master[info.piece.in_shard], piece)
        self._low_bits[info.index] = bits

    # `GatheredParameters`.

    def begin_block(self, infos: Sequence[ParamInfo], modifier_rank: int | None) -> OuterModifiers:
        """The flat is unsharded. Pass the result to `end_block`."""
        outer = {info: self._records[info.index].modifier_rank for info in infos}
        for info in infos:
            if info.param is not None:
                self.track_alias(info)
            if modifier_rank is not None:
                record = self._records[info.index]
                record.modifier_rank, record.handed_out = modifier_rank, False
        return outer

    @contextlib.contextmanager
    def declaring(self, infos: Sequence[ParamInfo]) -> Iterator[None]:
        """A block with a modifier rank ends. Inside, its parameters count as written until they are committed."""
        self._expect(WriteState.WATCHING)
        self._state, self._declared = WriteState.DECLARED, {info.index for info in infos if info.param is not None}
        try:
            yield
        finally:
            self._state, self._declared = WriteState.WATCHING, set()

    def end_block(self, outer: OuterModifiers) -> None:
        for info, modifier_rank in outer.items():
            self._records[info.index].modifier_rank = modifier_rank

    # Finding writes.

    def find(self) -> set[int]:
        flat = self._flat
        flat.restore_moved_views()
        if flat.is_unsharded:
            self.undo_rebinding()
        found = {*self._reshaped}
        for info, record in zip(flat.infos, self._records, strict=True):
            if (param := info.param) is not None and torch_private.version_of(param) != record.committed_version:
                found.add(info.index)
        for index in self._fingerprints.keys() - found:
            record = self._records[index]
            if self._has_changed(index):
                found.add(index)
                record.always_watched |= record.is_probed
                continue
            stays_watched = flat.is_unsharded and (record.always_watched or flat.is_in_first_step)
            if not (stays_watched or flat.open_blocks or flat.is_aliased(index)):
                del self._fingerprints[index]
        return found | self._declared

    def has_write(self, info: ParamInfo) -> bool:
        """Whether an unsharded parameter has a write that is yet to be committed. Unlike `find`, it changes nothing."""
        view, param = self._flat.bound_buffer.views[info.index], info.param
        return param is not None and (
            torch_private.version_of(param) != self._records[info.index].committed_version
            or not torch_private.views_alike(param, view)
            or (info.index in self._fingerprints and self._has_changed(info.index))
        )

    def activity(self, info: ParamInfo) -> tuple[int, int]:
        """Changes whenever the script writes to the parameter, or takes an alias through which it could."""
        return torch_private.version_of(cast(Tensor, info.param)), self._records[info.index].touches

    def _fingerprint(self, index: int) -> None:
        if index not in self._fingerprints:
            self._fingerprints[index] = self._present_fingerprint(index)

    def _probe(self, index: int) -> None:
        if index not in self._fingerprints:
            self._fingerprints[index], self._records[index].is_probed = self._present_fingerprint(index), True

    def _has_changed(self, index: int) -> bool:
        return not self._present_fingerprint(index).matches(self._fingerprints[index])

    def _present_fingerprint(self, index: int) -> Fingerprint:
        assert self._flat.buffer is not None
        with torch_private.unobserved():
            return Fingerprint(self._flat.buffer.views[index])

    def _bits(self, info: ParamInfo) -> LowBits:
        return self._low_bits.setdefault(info.index, LowBits(info))

    # Committing them.

    def commit(self) -> None:
        """A write counts if all ranks hold the same new values, or if the modifier rank made it."""
        self._expect(WriteState.WATCHING, WriteState.DECLARED)
        self._flat.wait()
        declared, self._declared, self._state = self._declared, set(), WriteState.COMMITTING
        try:
            self._commit(declared)
        finally:
            self._state = WriteState.WATCHING

    def _commit(self, declared: set[int]) -> None:
        flat, world = self._flat, self._flat.mesh.world
        buffer = flat.current_buffer
        views = buffer.make_views() if buffer and buffer.precision is Precision.EXACT else None
        written = self.find()
        written |= {at for at, each in enumerate(self._records) if each.modifier_rank == world.rank and each.handed_out}
        claims, digests = self._compare(written, declared, views)
        indexes = sorted({index for claim in claims for index in claim})

        accepted: dict[ParamInfo, Tensor] = {}
        refused: dict[ParamInfo, list[int]] = {}
        could_roll_back = True
        for index in indexes:
            info, reports = flat.infos[index], {rank: each[index] for rank, each in enumerate(claims) if index in each}
            writers = [rank for rank, (_, wrote) in reports.items() if wrote]
            # A block that only read leaves the caches valid. A rank may have committed it already, and have no buffer.
            if not writers and len({found[index] for found in digests if index in found}) <= 1:
                continue
            if views and all(found.get(index) == digests[world.rank][index] for found in digests):
                accepted[info] = views[index]
                continue
            source = _deciding_rank(flat, {modifier for modifier, _ in reports.values()}, writers)
            if source is None or index not in digests[source]:
                refused[info] = writers or list(reports)
                if not flat.master.is_view:
                    continue
                # The write went into the master itself, so the old values can only come from a rank that made none.
                source = next((rank for rank in range(world.size) if rank not in writers), 0)
                could_roll_back &= source not in writers
            accepted[info] = views[index] if views else torch.empty(info.shape, dtype=flat.dtype, device=flat.device)
            flat.mesh.all_ranks.broadcast(accepted[info], source)()

        pieces = {info: values.view(-1)[info.piece.in_tensor] for info, values in accepted.items()}
        votes = world.coordinator.all_gather_in_step([self._bits(info).is_undone(pieces[info]) for info in pieces])
        for _, master in rewrite([*accepted, *refused], from_buffer=True):
            for (info, piece), *undone in zip(pieces.items(), *votes, strict=True):
                is_undone = True in undone and False not in undone
                self._bits(info).write(master[info.piece.in_shard], piece, is_undone=is_undone)
        if refused:
            kept = "" if could_roll_back else " No rank had the old values any more, so all now have rank 0's."
            raise UsageError(_refusal(flat, refused) + kept)

    def _compare(
        self, written: set[int], declared: set[int], views: Sequence[Tensor] | None
    ) -> tuple[Sequence[dict[int, tuple[int | None, bool]]], Sequence[dict[int, int]]]:
        """Each rank's claims and digests, by index. A claim is the modifier rank, and whether it may have written."""

        def digests_of(indexes: Iterable[int]) -> dict[int, int]:
            return {at: Fingerprint(views[at]).digest for at in indexes} if views else {}

        exchange = self._flat.mesh.world.coordinator.all_gather_in_step
        claim = {index: (self._records[index].modifier_rank, index in written) for index in written | declared}
        reshaped, self._reshaped = {self._flat.infos[at].name: list(shape) for at, shape in self._reshaped.items()}, {}
        own = {} if reshaped else digests_of(claim)
        all_reshaped, claims, digests = zip(*exchange((reshaped, claim, own)), strict=True)
        _refuse_reshaping(all_reshaped)
        if any(each.keys() != claim.keys() for each in claims):
            digests = tuple(exchange(own | digests_of(set().union(*claims) - claim.keys())))
        return claims, digests


def _refuse_reshaping(by_rank: Sequence[dict[str, list[int]]]) -> None:
    for reshaped in by_rank:
        for name, shape in reshaped.items():
            raise UsageError(
                f"An in-place operation gave {name} the shape {shape} with a new layout, which was refused: a "
                "sharded parameter keeps its shape and layout. Change it before initialize()."
            )


def writes_of(flat: FlatParam) -> WriteTracker:
    """The flat's tracker, with the methods that the core does not know."""
    return cast(WriteTracker, flat.writes)


def _deciding_rank(flat: FlatParam, modifiers: set[int | None], writers: list[int]) -> int | None:
    """The rank whose values count when the ranks differ."""
    if declared := modifiers - {None}:
        modifier = declared.pop()
        # If only other ranks wrote, taking the modifier's values would silently drop their write.
        return modifier if not declared and (modifier in writers or not writers) else None
    return 0 if flat.placement.in_zero_init and 0 in writers else None


def _refusal(flat: FlatParam, refused: dict[ParamInfo, list[int]]) -> str:
    names = ", ".join(info.name for info in refused)
    writers = name_ranks(sorted({rank for ranks in refused.values() for rank in ranks}))
    cause = "the ranks do not hold the same new values"
    if flat.placement.quantized:
        cause += ", or it was made during a pass that computes with quantised weights"
    return (
        f"A write to {names} on {writers} was refused, because {cause}. Make the same edit on every rank, or make it "
        "on rank r inside zero.GatheredParameters(params, modifier_rank=r), with the same r on every rank."
    )
