"""The cases fail when truezero loses one of its waits, and pass with it."""

import pytest

from device import delays, internals, test_offload
from device.pool import RankFailure

pytestmark = pytest.mark.usefixtures("only_simulated")


def an_offload_case():
    test_offload.test_offloaded_gradients_have_the_right_scale.__wrapped__(test_offload.PLACEMENTS["3-both"])


def without_the_wait_for_uploads():
    internals.open_groups_of_one(False)  # These ranks end with the race.
    with internals.without_the_wait_for_uploads():
        an_offload_case()


def without_the_wait_for_downloads():
    with internals.without_the_wait_for_downloads():
        an_offload_case()


def without_the_wait_for(collective):
    with internals.without_the_wait_for(collective):
        an_offload_case()


def under_the_delays_for_cards():
    for timing in delays.timings(delayed=True):
        with timing():
            an_offload_case()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_case_passes_with_every_wait(devices, ranks):
    devices.run(an_offload_case, ranks=ranks)


def test_the_delays_for_cards_add_no_race(devices):
    devices.run(under_the_delays_for_cards)


def test_a_missing_wait_for_an_upload_is_a_race(devices):
    """With no communicator. An all-gather would follow the upload, and the wait for it would cover both."""
    with pytest.raises(RankFailure, match=r"race: .* what copy_ writes"):
        devices.run(without_the_wait_for_uploads, ranks=1)


def test_a_missing_wait_for_a_download_is_a_race(devices):
    with pytest.raises(RankFailure, match=r"race: .* what copy_ reads"):
        devices.run(without_the_wait_for_downloads)


@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter"])
def test_a_missing_wait_for_a_collective_is_a_race(devices, collective):
    with pytest.raises(RankFailure, match=rf"race: .* what {collective} writes"):
        devices.run(without_the_wait_for, {"collective": collective})
