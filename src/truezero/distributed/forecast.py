"""Predicts the rounds of a pass from the last step, so that ranks can agree on all of them at once.

A *sequence* is what a rank posts between two waits: usually one forward or backward pass.
"""

from collections import deque
from typing import Any

import xxhash

# The requests that a rank posts in one round: ((kind, target), detail) for each.
Post = tuple[tuple[tuple[int, int], Any], ...]

# A wrong forecast wastes up to one pass's traffic. After each, more steps must be alike before the next, up to this.
_MOST_REPEATS = 16
# A script that only generates never ends a step.
_MOST_POSTS = 1 << 16


class Forecast:
    """One rank's record of its posts. The `Coordinator` proposes what it predicts, and follows what all accept."""

    def __init__(self) -> None:
        # Accepted by all ranks, and still to be launched by this one.
        self.pending: deque[Post] = deque()
        self._proposed: list[Post] = []
        # The posts of the last step and of this one, with None at the end of each sequence.
        self._last_step: list[Post | None] = []
        self._this_step: list[Post | None] = []
        self._matches_last_step = True
        self._repeats = self._repeats_needed = 0
        self._is_skipped = False

    def note(self, post: Post | None) -> None:
        """None ends a sequence."""
        at = len(self._this_step)
        if at < _MOST_POSTS and (post is not None or not self._is_between_sequences(at)):
            self._this_step.append(post)
            self._matches_last_step &= self._last_step[at : at + 1] == [post]

    def _is_between_sequences(self, at: int) -> bool:
        return at == 0 or self._this_step[at - 1] is None

    def propose(self) -> bytes | None:
        """If the post just noted begins a sequence as in the last step: a digest of the rest of that sequence."""
        at, self._proposed = len(self._this_step), []
        if (
            self._matches_last_step
            and self._repeats >= self._repeats_needed
            and self._is_between_sequences(max(at - 1, 0))
        ):
            while at < len(self._last_step) and (post := self._last_step[at]) is not None:
                self._proposed.append(post)
                at += 1
        return xxhash.xxh3_64_digest(repr(self._proposed).encode()) if self._proposed else None

    def accept(self) -> None:
        """All ranks have proposed the same."""
        self.pending.extend(self._proposed)

    def note_miss(self) -> None:
        self._matches_last_step = False
        if not self._is_skipped:
            self._repeats_needed = min(2 * self._repeats_needed + 1, _MOST_REPEATS)

    def skip_step(self) -> None:
        """This step has passes that the next will not have, so it is neither predicted nor learned from."""
        self._is_skipped, self._matches_last_step = True, False

    def end_step(self) -> None:
        if not self._is_skipped:
            self._repeats = self._repeats + 1 if self._this_step == self._last_step else 0
            self._last_step = self._this_step
        self._this_step, self._matches_last_step, self._is_skipped = [], True, False

    def forget(self) -> None:
        """The last step says nothing about what comes, for instance because a model has been deleted."""
        self._last_step, self._matches_last_step, self._repeats_needed = [], False, 0
