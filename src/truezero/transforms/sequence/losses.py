"""Makes the gradient that of one process when the script slices its sequences, however it forms its loss.

The engine sums gradients over a group, which is right if each rank backpropagates its slice's share of the loss. Each
backward pass is searched for the two other usual forms, and its gradient is scaled to a share:

    The loss is                                                           Scaled by
    combined over the group by a differentiable all-gather or all-reduce  1 / ranks, since every rank has all of it
    the model's own mean over its slice, or such a term                   the slice's share of the labels

A gathered value need not make the loss whole: ring attention gathers keys, and a script may take its slice again. So
the ranks also compare their losses, or their gradients at the collective. They do so on the device, with no host wait.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truezero import torch_private
from truezero.core.runtime import info_of, runtime
from truezero.errors import ConfigError
from truezero.semantics.collectives import SUMMED_OVER
from truezero.semantics.patching import patched
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.graph import Node, children, nodes_of, reachable
from truezero.transforms.sequence.groups import groups

# In the metadata of the node that made a slice's mean loss: which output it is, and the slice's share of the labels.
SHARE_OF_LABELS = "truezero share of labels"
# In torch's thread-local storage during a pass that has been scaled, so that a second engine leaves it alone.
_SCALED = "truezero scaled the loss"
# Nodes that pass a scalar's gradient on as it is.
_NO_FACTOR = {f"{name}Backward0" for name in ("Add", "Clone", "Mean", "Squeeze", "Sum", "ToCopy", "Unsqueeze", "View")}
_PARTS_IN_A_SUMMARY = 8
# Gradients that are equal on paper may differ by this much, since some kernels add in no fixed order.
_ROUNDING = 1e-4


class SlicedLosses:
    """Watches the backward passes of an engine whose script slices its sequences."""

    def __init__(self, model: ShardedModel, cleanup: contextlib.ExitStack) -> None:
        self._model, self._device = weakref.ref(model), model.world.device
        self._group = groups.of_script
        self._ranks = tuple(dist.get_process_group_ranks(self._group))
        self._has_communicated = False
        for place in torch_private.BACKWARD_ENTRIES:
            cleanup.enter_context(patched(*place, functools.partial(self._backward, getattr(*place))))

    def _backward(self, run: Callable[..., Any], roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        if model is None or model.closed or runtime.calls.in_pass() or torch_private.thread_local(_SCALED):
            return run(roots, gradients, *args, **kwargs)
        graph = _Graph(roots, self._ranks)
        if graph.meshes and model.mesh not in graph.meshes:
            return run(roots, gradients, *args, **kwargs)
        scaling = _Scaling(self._group, self._device, graph)
        with torch_private.thread_local_set(_SCALED, True), scaling.applied(roots, gradients) as scaled:
            result = run(roots, scaled, *args, **kwargs)
        self._has_communicated |= scaling.model_has_communicated or self._ranks in groups.by_ranks
        if graph.meshes and not self._has_communicated:
            raise ConfigError(
                f"The sequence-parallel size is {len(self._ranks)} (from sequence_parallel_size, mpu or mesh_param), "
                "but the model exchanges nothing between ranks, so they do not compute slices of one sequence. To "
                f'split a transformers model, set "truezero": {{"sequence_parallel": {len(self._ranks)}}} instead, or '
                "call UlyssesSPAttentionHF.register_with_transformers first. In a model of your own, use "
                "DistributedAttention. Otherwise remove the setting."
            )
        return result


class _Graph:
    """A loss's autograd graph, cut at the last of torch's collectives that give all of `ranks` one value."""

    def __init__(self, roots: Iterable[Any], ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        after = reachable(nodes_of(roots), stop=self._replicates)
        before = reachable(child for node in after if self._replicates(node) for child in children(node))
        # In the order of the search, which is the same on all ranks.
        self.collectives = [node for node in after if self._replicates(node) and node not in before]
        # These may be collectives of the script's own making, which shows only in backward.
        self.custom = [
            node
            for node in after
            if torch_private.is_custom_node(node) and not self._replicates(node) and node not in before
        ]
        # Whether the loss also uses this rank's activations directly. Leaves, such as a tied head, have no children.
        self.has_local_part = any(node in before and children(node) for node in after)
        infos = (info_of(node.variable) for node in after | before if type(node).__name__ == "AccumulateGrad")
        self.meshes = {info.flat.mesh for info in infos if info}

    def _replicates(self, node: Node) -> bool:
        return set(self.ranks) <= set(torch_private.ranks_given_one_value(node))


class _Scaling:
    """Scales the gradients of one backward pass."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, graph: _Graph) -> None:
        self._group, self._device, self._graph = group, device, graph
        self._is_whole = torch.zeros((), dtype=torch.bool, device=device)
        # The nodes that come before a collective of the script's, and whose gradients are shares already.
        self._shares: dict[Node, None] = {}
        self._collectives_of_the_loss = runtime.script_collectives

    @property
    def model_has_communicated(self) -> bool:
        return runtime.script_collectives > self._collectives_of_the_loss

    @contextlib.contextmanager
    def applied(self, roots: Any, gradients: Any) -> Iterator[tuple[Any, ...]]:
        """Gives the gradients that the pass is to start from."""
        graph = self._graph
        if graph.collectives:
            # Scaling at the root also reaches weights that come after the collective, such as a head on a pooled state.
            values = [each for each in (*roots, *gradients) if isinstance(each, Tensor)]
            self._is_whole = self._are_equal(values, 0.0, possibly=not graph.has_local_part)
            gradients = self._divided_if(self._is_whole, gradients)
        with contextlib.ExitStack() as hooks:
            for node in _unweighted_means(roots[0]) if len(roots) == 1 and not graph.collectives else ():
                hooks.enter_context(node.register_prehook(functools.partial(_weigh_mean, node)))
            for node in graph.collectives + graph.custom:
                hooks.enter_context(node.register_hook(functools.partial(self._after, node)))
            yield gradients

    def _after(self, node: Node, outgoing: tuple[Any, ...], incoming: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """If a collective's backward has summed equal gradients, they came from a term that every rank has whole."""
        graph = self._graph
        has_summed = node in graph.collectives or set(graph.ranks) <= set(node.metadata.get(SUMMED_OVER, ()))
        if not has_summed or node in self._shares:
            return None
        self._shares |= reachable(children(node), stop=self._shares.__contains__)
        is_whole = self._are_equal([each for each in incoming if each is not None], _ROUNDING)
        if node in graph.collectives and not graph.has_local_part:
            self._collectives_of_the_loss = runtime.script_collectives
        return self._divided_if(is_whole & ~self._is_whole, outgoing)

    def _divided_if(self, condition: Tensor, gradients: Iterable[Any]) -> tuple[Any, ...]:
        return _times(torch.where(condition, 1 / len(self._graph.ranks), 1.0), gradients)

    @torch.no_grad()
    def _are_equal(self, tensors: list[Tensor], tolerance: float, *, possibly: bool = True) -> Tensor:
        """Whether all ranks of the group have these values, judged by the sums and norms of a few parts."""
        summary = torch.full((2, _PARTS_IN_A_SUMMARY), 0.0 if possibly else torch.nan, device=self._device)
        for place, tensor in enumerate(tensors, 1):
            parts = tensor.flatten().tensor_split(_PARTS_IN_A_SUMMARY)
            sums = torch.stack([part.sum(dtype=torch.float32) for part in parts])
            norms = torch.stack([torch.linalg.vector_norm(part).float() for part in parts])
            summary += place * torch.stack([sums, norms]).to(self._device)
        summaries = [torch.empty_like(summary) for _ in self._graph.ranks]
        dist.all_gather(summaries, summary, group=self._group)
        return ((torch.stack(summaries) - summaries[0]).abs() <= tolerance * summaries[0].abs().max()).all()


def _unweighted_means(root: Any) -> list[Node]:
    """The nodes of the model's own means that are terms of `root`, with no factor but that of `engine.backward`."""
    node: Node = root.grad_fn if isinstance(root, Tensor) else None
    if node is not None and runtime.backward.is_open and runtime.backward.scaling.applied != 1:
        node = children(node)[0]
    terms = reachable([node], stop=lambda node: SHARE_OF_LABELS in node.metadata or node.name() not in _NO_FACTOR)
    return [term for term in terms if SHARE_OF_LABELS in term.metadata]


def _weigh_mean(node: Node, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    at, share = node.metadata[SHARE_OF_LABELS]
    return (*gradients[:at], *_times(share, [gradients[at]]), *gradients[at + 1 :])


def _times(factor: Tensor, gradients: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(None if each is None else (each * factor.to(each.device)).to(each.dtype) for each in gradients)
