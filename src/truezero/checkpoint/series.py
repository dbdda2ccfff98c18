"""Which checkpoints in a folder belong together: by their tags, and by the run that saved them."""

import re
from collections.abc import Iterable

_COUNTER = re.compile(
    r"(?<![a-z])((?:global)?(?:step|iter|iteration|epoch|ep|batch|update|checkpoint|ckpt)s?[-_=]?)\d+", re.I
)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_REMEMBERED_SAVES = 10_000


def counts_progress(tag: str) -> bool:
    """Whether `tag` has a number that says how far training has come, as `epoch2` has and `seed2` has not."""
    return bool(_COUNTER.search(tag))


def is_same(tag: str, other: str) -> bool:
    """Whether two tags differ only in their counters or, if they have none, in their last number."""
    if counts_progress(tag):
        return _COUNTER.sub(r"\g<1>0", tag) == _COUNTER.sub(r"\g<1>0", other)
    return _LAST_NUMBER.sub("0", tag) == _LAST_NUMBER.sub("0", other)


def differ_only_in_numbers(tag: str, other: str) -> bool:
    return re.sub(r"\d+", "0", tag) == re.sub(r"\d+", "0", other)


def numbers(tag: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", tag)]


class SaveHistory:
    """The saves that led to an engine's state, by `Checkpoint.identity`. `keep_last` removes no others."""

    def __init__(self) -> None:
        self._inherited: list[str] = []
        self._own: list[str] = []

    def note_save(self, identity: str) -> None:
        self._own.append(identity)

    def note_resume(self, identities: Iterable[str]) -> None:
        self._inherited = list(identities)

    def identities(self) -> list[str]:
        return list(dict.fromkeys(self._inherited + self._own))[-_REMEMBERED_SAVES:]

    def may_replace(self, tag: str, old_tag: str, old_identity: str) -> bool:
        """Whether saving `tag` lets `keep_last` remove an older checkpoint.

        A run that starts from `seed1_step900` and saves `seed2_step910` is a branch, and leaves its parent alone.
        """
        if old_identity in self._own:
            return differ_only_in_numbers(tag, old_tag)
        return old_identity in self._inherited and is_same(tag, old_tag)
