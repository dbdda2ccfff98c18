"""Every use of truezero's internals by the device tests. Functions that patch return a context manager."""

import contextlib
from unittest import mock

from truezero.core.runtime import runtime
from truezero.core.storage import SideCopy, Storage
from truezero.distributed import reducers
from truezero.distributed.group import GlooGroup, Group
from truezero.distributed.world import World
from truezero.features.memory import gradient_dtype, ladder, meter, offload
from truezero.features.memory.host import HostMemory
from truezero.features.memory.kept_activations import KeptActivations
from truezero.features.memory.ladder import Speeds, Spending
from truezero.semantics import build, fingerprint
from truezero.semantics.work import ScriptWork

fold = fingerprint.fold


def without_the_wait_for_uploads():
    return mock.patch.object(SideCopy, "wait_on_device", lambda work: None)


def without_the_wait_for_downloads():
    return mock.patch.object(SideCopy, "wait_on_host", lambda work: None)


def without_the_wait_for(collective):
    """`collective` is "all_gather" or "reduce_scatter". It still starts, and the host's collectives keep their wait."""
    start = getattr(Group, collective)

    def start_and_forget(group, *args):
        wait = start(group, *args)
        return wait if isinstance(group, GlooGroup) else lambda: None

    return mock.patch.object(Group, collective, start_and_forget)


def before_side_copies(action):
    """Call `action()` on the side stream, ahead of each upload and download."""
    side_stream = Storage.side_stream

    @contextlib.contextmanager
    def after_action(storage, direction):
        with side_stream(storage, direction) as copy:
            action()
            yield copy

    return mock.patch.object(Storage, "side_stream", after_action)


def around_device_collectives(context):
    """Launch each collective that is not gloo's inside `context()`."""
    start = Group._launch

    def inside(group, *args):
        if isinstance(group, GlooGroup):
            return start(group, *args)
        with context():
            return start(group, *args)

    return mock.patch.object(Group, "_launch", inside)


def with_the_reducer_of_nccl():
    """Engines on gloo sum their gradients by reduce-scatter, as those on NCCL do."""
    return mock.patch.object(GlooGroup, "has_reduce_scatter", True)


def uses_the_reducer_of_nccl(engine):
    return isinstance(engine._sharded.flats[0].grad.reduction.reducer, reducers.ReduceScatter)


def all_to_all_through_host(outgoing, incoming):
    """The all-to-all of gloo ranks that share a card."""
    runtime.connect().group([range(2)], "gather")._through_host(outgoing, incoming)()


def open_groups_of_one(wanted):
    """A single rank then calls its back end's collectives too."""
    World.opens_groups_of_one = wanted


def with_broadcasts_of(numel):
    return mock.patch.object(build, "_BROADCAST_NUMEL", numel)


@contextlib.contextmanager
def with_a_slow_link():
    """The engine then sends even a small model's gradients in 16 bits, and finds spare memory worth spending."""
    speeds = mock.patch.object(meter, "measure_speeds", lambda *args: Speeds(link=1e6, memory=1e12))
    with speeds, mock.patch.object(gradient_dtype, "_FEWEST_ELEMENTS", 0):
        yield


@contextlib.contextmanager
def spending(**shares):
    """The budget gives each named use this share of what it could take, whatever that gains."""

    def choose(profile, spare):
        return Spending(**{use: int(share * getattr(profile.wanted, use)) for use, share in shares.items()})

    def allow(cache, nbytes):
        cache.allowance = min(nbytes, int(shares["activations"] * cache.wanted))

    with mock.patch.object(ladder, "_spend", choose), mock.patch.object(KeptActivations, "allow", allow):
        yield


@contextlib.contextmanager
def noting_what_is_wanted():
    """Gives a list, to which each planning of a budget adds what every use would take in full."""
    wanted = []
    with mock.patch.object(ladder, "_spend", lambda profile, spare: wanted.append(profile.wanted) or Spending()):
        yield wanted


@contextlib.contextmanager
def noting_what_is_spare():
    """Gives a list, to which each planning of a budget adds the bytes that it may spend."""
    amounts = []

    def choose(profile, spare):
        amounts.append(spare)
        return Spending(activations=profile.wanted.activations)

    with mock.patch.object(ladder, "_spend", choose):
        yield amounts


@contextlib.contextmanager
def noting_rounds():
    """Gives a list, to which each exchange of all ranks adds what it is for."""
    activities, exchange = [], runtime.executor.all_gather_object

    def noting(activity, value=None):
        activities.append(activity)
        return exchange(activity, value)

    with mock.patch.object(runtime.executor, "all_gather_object", noting):
        yield activities


def with_host_memory(available):
    return mock.patch.object(offload, "host_memory", lambda: HostMemory(10**9, available))


def without_prefetching_activations():
    return mock.patch.object(offload, "_TOO_LARGE_TO_PREFETCH", 0)


def with_pinned_pieces_of(nbytes):
    return mock.patch.object(offload, "_PIECE_BYTES", nbytes)


def wait_for_launch(work):
    """On ranks that have had an engine, an asynchronous collective is launched only once all have called it."""
    if isinstance(work, ScriptWork):
        work.launched()


def reconnect():
    """The next engine opens new communicators."""
    world = runtime.connect()
    world._handles = {key: handle for key, handle in world._handles.items() if key[0] == "control"}
