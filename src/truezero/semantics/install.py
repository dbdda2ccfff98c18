"""Puts the lasting patches of torch in place. The runtime removes them when the last flat that needs them is freed."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from truezero import torch_private
from truezero.core.extension import nested
from truezero.core.flat_param import FlatContext, FlatParam
from truezero.core.gather_scheduler import GatherScheduler
from truezero.core.runtime import runtime
from truezero.plan.shard_plan import FlatPlan
from truezero.semantics.accessors import ACCESSORS
from truezero.semantics.build import build_flat
from truezero.semantics.collectives import noting_status, watch_collectives
from truezero.semantics.patching import patched
from truezero.semantics.views import VIEW_PATCHES

# Replacements by the owner and the name of the attribute.
Patches = Mapping[tuple[Any, str], Any]


def manage(
    plan: FlatPlan, params: Sequence[nn.Parameter], context: FlatContext, scheduler: GatherScheduler
) -> FlatParam:
    """Build a flat, and make sure of the patches that it needs. All ranks call this in step."""
    flat = build_flat(plan, params, context, scheduler)
    if runtime.managed_patches is None:
        runtime.managed_patches = _apply({**_for_managed_parameters(), **runtime.extra_patches})
        runtime.managed_patches.enter_context(torch_private.set_data_through_property())
    if runtime.sharded_patches is None and not flat.placement.persistent:
        runtime.sharded_patches = _apply(_for_sharded_parameters())
    if runtime.sharded_patches and flat.placement.packed and "__init__" not in vars(BackwardCFunction):
        runtime.sharded_patches.enter_context(patched(BackwardCFunction, "__init__", _note_context))
    watch_collectives()
    return flat


def add_patches(patches: Patches) -> None:
    """From now on, these are in place too while any parameter is managed."""
    runtime.extra_patches.update(patches)
    if runtime.managed_patches is not None:
        runtime.managed_patches.enter_context(_apply(patches))


def _apply(patches: Patches) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for (owner, name), replacement in patches.items():
        stack.enter_context(patched(owner, name, replacement))
    return stack


def _for_managed_parameters() -> Patches:
    accessors = {(nn.Parameter, name): accessor for name, accessor in ACCESSORS.items()}
    entries = {place: _watching_backward(getattr(*place)) for place in torch_private.BACKWARD_ENTRIES}
    return accessors | VIEW_PATCHES | entries | {(sys, "exit"): noting_status(sys.exit)}


def _watching_backward(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap autograd's entry point to see a backward pass fail. torch's callback runs only after a success."""

    @functools.wraps(run)
    def run_watched(roots: Any, *args: Any, **kwargs: Any) -> Any:
        with runtime.backward.watch(), nested(each.around_autograd(roots) for each in runtime.each_extension()):
            return run(roots, *args, **kwargs)

    return run_watched


@torch_private.starts_no_graph
def _note_context(context: BackwardCFunction) -> None:
    runtime.calls.watch_context(context)


def _for_sharded_parameters() -> Patches:
    begin_checkpoint = getattr(*torch_private.CHECKPOINT_BEGIN)
    disable_hooks = torch.autograd.graph.disable_saved_tensors_hooks

    @torch_private.never_compiled
    def begin_reopening(frame: Any, recompute_fn: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        begin_checkpoint(frame, runtime.calls.reopening(recompute_fn), *args, **kwargs)

    # `torch.func` refuses to start under saved-tensor hooks, and says so through this function.
    @functools.wraps(disable_hooks)
    @contextlib.contextmanager
    def lifting_ours(error_message: str) -> Iterator[None]:
        with runtime.calls.without_handles(), disable_hooks(error_message):
            yield

    return {
        torch_private.CHECKPOINT_BEGIN: begin_reopening,
        (torch.autograd.graph, "disable_saved_tensors_hooks"): lifting_ours,
    }
