"""What a link of a wrapper chain is pickled as. Files from `torch.save(model)` hold this path, so it must not move."""

from collections.abc import Callable
from typing import Any


def _same(inner: Callable[..., Any]) -> Callable[..., Any]:
    return inner
