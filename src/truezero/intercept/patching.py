"""Replaces an attribute for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any

_INHERITED = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """If another library has since patched over the replacement, both stay: removing ours would remove theirs."""
    original = vars(owner).get(name, _INHERITED)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
