"""This rank's shard of a flat's weights. It is the only true copy: all others are caches of it."""

import torch
from torch import Tensor

from truezero.core.storage import Storage, StorageTier, StoredTensor, copy_to, fetch, move_to, prefetch
from truezero.plan.placement import Placement


class MasterShard:
    """Every write raises `version`. Each cache records the version that it was made from, and is checked when read."""

    def __init__(self, values: Tensor, placement: Placement, storage: Storage) -> None:
        self.version = 0
        # Where the shard belongs. `move` may take it elsewhere for a while.
        self.tier = storage.tiers[placement.master_tier]
        # Persistent weights that have the master's dtype and device are the master, and need no second copy.
        self.is_view = placement.persistent and values.dtype == placement.dtype and self.tier.holds(values)
        self.stored: StoredTensor = values if self.is_view else copy_to(self.tier, values)
        self._on_device = storage.on_device
        self._cache_tier = None if placement.persistent else storage.tiers[placement.cache_tier]
        # An offloaded master, rounded to the dtype of computation.
        self._rounded: StoredTensor | None = None
        self._rounded_version = -1

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    @property
    def is_on_device(self) -> bool:
        return self._on_device.holds(self.stored)

    def for_all_gather(self, dtype: torch.dtype) -> Tensor:
        """What an all-gather in `dtype` starts from. A master on the device is cast as it is copied, with no cache."""
        tier = self._cache_tier
        if tier is None or self.is_on_device or (tier.holds(self.stored) and self.dtype == dtype):
            return fetch(self.stored)
        if self._rounded is None:
            self._rounded, self._rounded_version = tier.empty(self.stored.shape, dtype), -1
        rounded = fetch(self._rounded)
        if self._rounded_version != self.version:
            rounded.copy_(fetch(self.stored), non_blocking=True)
            self._rounded_version = self.version
        return rounded

    def prefetch_for_all_gather(self) -> None:
        prefetch(self.stored if self._rounded is None else self._rounded)

    def mark_written(self) -> None:
        self.version += 1
        # After an update on the host, the new weights travel while the host updates the next flat.
        if self._rounded is not None and self._cache_tier and self._cache_tier.device != self.tier.device:
            self.for_all_gather(self._rounded.dtype)

    def convert(self, dtype: torch.dtype, tier: StorageTier) -> None:
        """Give the shard another dtype and another tier, for good."""
        self.stored = copy_to(tier, fetch(self.stored), dtype)
        self.tier, self.is_view, self._rounded = tier, False, None

    def move(self, tier: StorageTier) -> None:
        """Move the shard temporarily, for `offload_states`. `move(self.tier)` moves it back."""
        if not self.is_view and not tier.holds(self.stored):
            self.stored, self._rounded = move_to(tier, self.stored), None

    def set_tier(self, tier: StorageTier) -> None:
        """Keep the shard in `tier` from now on."""
        self.tier = tier
        self.move(tier)

    def drop_cache(self) -> None:
        self._rounded = None

    def free(self) -> None:
        self.stored, self._rounded = torch.empty(0, dtype=self.dtype), None
