"""Keeps trial runs from choosing the configurations of Triton's kernels.

An autotuned kernel benchmarks its configurations at its first call, and keeps the winner for all calls with that key.
Many keys, such as those of Liger's experts, leave out the number of tokens. So a trial on 11 tokens would choose for
the whole run, and through Triton's disk cache for later runs too.
"""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

from truezero.semantics.patching import patched


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """Inside, a kernel that is not yet tuned takes its first configuration that runs, and stays untuned."""
    if (module := sys.modules.get("triton.runtime.autotuner")) is None:
        yield
        return
    plain_run = module.Autotuner.run

    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        plain_bench, has_run = tuner._bench, False

        def bench(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_run
            timings = [math.inf] * 3 if has_run else plain_bench(*args, **kwargs)
            has_run |= timings[0] < math.inf
            return timings

        choices = vars(tuner).setdefault("_choices_of_trials", {})
        choices.update(tuner.cache)
        with patched(tuner, "cache", choices), patched(tuner, "cache_results", False), patched(tuner, "_bench", bench):
            return plain_run(tuner, *args, **kwargs)

    with patched(module.Autotuner, "run", run):
        yield
