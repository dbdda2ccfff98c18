"""Every use of a private torch API. Each has a test that fails when torch changes it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
SavedHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# Tensor subclasses behave like plain tensors inside this context.
subclasses_off = torch._C.DisableTorchFunctionSubclass
# The `__torch_function__` of a subclass that works through `__torch_dispatch__` alone.
no_torch_function = torch._C._disabled_torch_function_impl
# Identifies the storage that a tensor views; 0 if it has none.
storage_id: Callable[[Tensor], int] = torch._C._storage_id


def version_of(tensor: Tensor) -> int:
    """Counts the in-place operations on `tensor` and its views. Writes through `.data` or NumPy do not count."""
    with subclasses_off():
        return tensor._version


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def other_users_of_storage(tensor: Tensor) -> int:
    """How many other tensors keep the storage of `tensor` alive."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2


def hollow_tensor(cls: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of the tensor subclass `cls` with the metadata of `like` and no memory."""
    return Tensor._make_wrapper_subclass(cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device)


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operator changes in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For the engine's own tensor work: hidden from autograd, inference mode, dispatch modes and `torch.func`."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableTorchDispatch(),  # type: ignore[attr-defined]
        torch._C._DisableFuncTorch(),
    ):
        yield


def profiling() -> bool:
    return torch.autograd._profiler_enabled()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, unless it ends in an exception."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def current_saved_hooks() -> SavedHooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def push_saved_hooks(hooks: SavedHooks) -> None:
    torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def pop_saved_hooks() -> None:
    torch._C._autograd._pop_saved_tensors_default_hooks()


@contextlib.contextmanager
def step_hooks_run_once(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Run the optimizer's step hooks around the block, and not for each `step()` inside it."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    for hook in list(before.values()):
        hook(optimizer, (optimizer,), {})
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = type(before)(), type(after)()
    try:
        yield
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after
    for late_hook in list(after.values()):
        late_hook(optimizer, (optimizer,), {})


def set_group_timeout(group: Any, timeout: Any) -> None:
    torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def keeps_running_statistics(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._NormBase) and module.track_running_stats


def never_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but without importing the compiler until the function is first called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def tolerant_checkpoints() -> Any:
    """A context in which a compiled checkpoint accepts side effects, such as the context variables of transformers."""
    import torch._dynamo

    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def is_compiler_failure(error: BaseException) -> bool:
    import torch._dynamo

    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def map_instances(kind: type, action: Callable[[Any], Any], nested: Any) -> Any:
    """`nested`, which holds lists, tuples and dicts, with `action` applied to each instance of `kind` in it."""
    return torch.utils._pytree.tree_map_only(kind, action, nested)
