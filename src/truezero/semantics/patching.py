"""Replaces an attribute for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any

_INHERITED = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute inside the block. If another library has since patched over it, both patches stay."""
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
