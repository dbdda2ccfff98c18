"""The loader that `initialize(training_data=...)` returns, and one that never ends."""

from truezero.data.loader import DistributedLoader, RepeatingLoader

__all__ = ["DistributedLoader", "RepeatingLoader"]
