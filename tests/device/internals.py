"""Every use of truezero's internals by the device tests. Functions that patch return a context manager."""

from unittest import mock

from truezero.sharding import fingerprint, places
from truezero.transport import reduce
from truezero.transport.group import Group
from truezero.transport.world import get_world

fold = fingerprint.fold


def without_the_wait_for_uploads():
    return mock.patch.object(places.SideWork, "wait_on_device", lambda work: None)


def without_the_wait_for_downloads():
    return mock.patch.object(places.SideWork, "wait_on_host", lambda work: None)


def without_the_wait_for(collective):
    """`collective` is "all_gather" or "reduce_scatter". It still starts, and the host's collectives keep their wait."""
    start = getattr(Group, collective)

    def start_and_forget(group, *args):
        wait = start(group, *args)
        return wait if group.is_gloo else lambda: None

    return mock.patch.object(Group, collective, start_and_forget)


def before_side_copies(action):
    """Call `action()` on the side stream, ahead of each upload and download."""
    side_stream = places.side_stream

    def after_action(*args):
        with (stream := side_stream(*args)):
            action()
        return stream

    return mock.patch.object(places, "side_stream", after_action)


def around_device_collectives(context):
    """Launch each collective that is not gloo's inside `context()`."""
    start = Group._start

    def inside(group, *args):
        if group.is_gloo:
            return start(group, *args)
        with context():
            return start(group, *args)

    return mock.patch.object(Group, "_start", inside)


def with_the_reducer_of_nccl():
    """Engines on gloo sum their gradients by reduce-scatter, as those on NCCL do."""
    return mock.patch.object(reduce, "AllToAll", lambda group: reduce.ReduceScatter(group, None))


def uses_the_reducer_of_nccl(engine):
    return isinstance(engine._sharded.gradients.reduction.reducer, reduce.ReduceScatter)


def swap_through_host(outgoing, incoming):
    """The all-to-all of gloo ranks that share a card."""
    get_world().group("gather")._swap_through_host(outgoing, incoming)()
