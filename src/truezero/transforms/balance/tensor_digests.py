"""Digests the values of a decoder's buffers and other tensors, with no further wait for the device in a steady pass."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from truezero import torch_private
from truezero.distributed.streams import start_download
from truezero.semantics.fingerprint import Fingerprint

# In elements. A larger tensor, such as a table of positions, is read again only when its version has changed.
_LARGEST_READ = 1 << 14


class TensorDigests:
    """A write through `.data` shows in no version, so small tensors are read in every pass, beside the batch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._large, self._small = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # Inside `fetching`: each small tensor's part of the download, and the download's end.
        self._fetched = WeakIdKeyDictionary()
        self._arrival: torch.Event | None = None

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Begin to download the small tensors that earlier passes have had. Nothing may write to them inside."""
        if tensors := [each for each in self._small if each.device == self._device and not each.is_cpu]:
            self._download(tensors)
        try:
            yield
        finally:
            self._fetched.clear()

    def _download(self, tensors: list[Tensor]) -> None:
        with torch_private.unobserved():
            on_host, self._arrival = start_download(torch.cat(list(map(_bytes_of, tensors))))
            spans = itertools.pairwise(itertools.accumulate((each.nbytes for each in tensors), initial=0))
            self._fetched.update(
                (each, on_host[start:stop]) for each, (start, stop) in zip(tensors, spans, strict=True)
            )

    def of(self, tensor: Tensor) -> int:
        with torch_private.unobserved():
            if tensor.numel() > _LARGEST_READ:
                version = 0 if tensor.is_inference() else torch_private.version_of(tensor)
                if self._large.get(tensor, (None,))[0] != version:
                    self._large[tensor] = version, Fingerprint(_bytes_of(tensor)).digest
                return self._large[tensor][1]
            self._small[tensor] = None
            if (values := self._fetched.get(tensor)) is None:
                values = _bytes_of(tensor).cpu()
            elif self._arrival and not self._arrival.query():
                self._arrival.synchronize()
            return xxhash.xxh3_64_intdigest(values.numpy().tobytes())


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().reshape(-1).contiguous().view(torch.uint8)
