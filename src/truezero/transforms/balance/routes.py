"""Moves `[rows, length, ...]` tensors between the ranks' own batches and the batches that they compute."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from truezero import torch_private
from truezero.distributed.group import Group
from truezero.transforms.tokens.kernels import upload


class Routes:
    """One pass's plan, seen from this rank. All ranks of the group call `send` and `bring_back` in step.

    The hosted batch has the rows in the order of their ranks. Each keeps its columns, and so its positions, and is
    padded on the right with zeros. The two directions are each other's transposes.
    """

    def __init__(
        self, group: Group, hosts: Sequence[Sequence[int]], widths: Sequence[int], device: torch.device
    ) -> None:
        """`hosts` and `widths` have an entry for each rank of the group."""
        self._group, self._widths, own = group, widths, np.array(hosts[group.index])
        self._sent = np.bincount(own, minlength=group.size).tolist()
        # By rank: which of its rows this one computes.
        self._guests = [np.flatnonzero(np.equal(each, group.index)) for each in hosts]
        self._spans = list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *map(len, self._guests)]))))
        self.shape = sum(map(len, self._guests)), max(itertools.compress(widths, map(len, self._guests)))
        self.own_shape = len(own), widths[group.index]
        by_host = own.argsort(kind="stable")
        self._by_host, self._as_given = upload(by_host, device), upload(by_host.argsort(), device)

    def hosted(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """What `send` gives, from every rank's array on the host."""
        result = np.zeros(self.shape, arrays[0].dtype)
        for array, guests, span in zip(arrays, self._guests, self._spans, strict=True):
            if len(guests):
                result[span, : array.shape[1]] = array[guests]
        return result

    def send(self, own: Tensor) -> Tensor:
        with torch_private.unobserved():
            rest = own.shape[2:]
            incoming = [
                own.new_empty(len(at), width, *rest) for at, width in zip(self._guests, self._widths, strict=True)
            ]
            outgoing = own.index_select(0, self._by_host).contiguous().split(self._sent)
            self._exchange(outgoing, incoming)
            result = own.new_zeros(*self.shape, *rest)
            for part, span in zip(incoming, self._spans, strict=True):
                if len(part):
                    result[span, : part.shape[1]] = part
        return result

    def bring_back(self, hosted: Tensor) -> Tensor:
        with torch_private.unobserved():
            outgoing = [
                hosted[span, :width].contiguous() for span, width in zip(self._spans, self._widths, strict=True)
            ]
            by_host = hosted.new_empty(*self.own_shape, *hosted.shape[2:])
            self._exchange(outgoing, by_host.split(self._sent))
            return by_host.index_select(0, self._as_given)

    def _exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        outgoing, incoming = ([part.view(-1) for part in parts] for parts in (outgoing, incoming))
        wait = self._group.all_to_all(outgoing, incoming)
        incoming[self._group.index].copy_(outgoing[self._group.index])
        wait()
