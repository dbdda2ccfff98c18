"""Every use of a private torch API. Each has a test that fails when torch changes it."""

import contextlib
import ctypes
import functools
import importlib
import inspect
import os
import re
import sys
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import Any, Literal, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils import _device

Function = TypeVar("Function", bound=Callable[..., Any])
SavedHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# Tensor subclasses behave like plain tensors inside this context.
subclasses_off = torch._C.DisableTorchFunctionSubclass
# The `__torch_function__` of a subclass that works through `__torch_dispatch__` alone.
no_torch_function = torch._C._disabled_torch_function_impl
profiling: Callable[[], bool] = torch.autograd._profiler_enabled
saved_hooks_allowed: Callable[[], bool] = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
pop_saved_hooks: Callable[[], None] = torch._C._autograd._pop_saved_tensors_default_hooks
# What sdpa runs on CPUs. Unlike sdpa, the first also returns the log-sum-exp, which the second needs.
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
current_saved_hooks: Callable[[], SavedHooks | None]
current_saved_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
# Owners and names, for `semantics` to patch. Every `backward()` and `autograd.grad()` goes through the first.
BACKWARD_ENTRIES = ((torch.autograd, "_engine_run_backward"), (torch.autograd.graph, "_engine_run_backward"))
# Each non-reentrant checkpoint calls this as it begins, with the function that will recompute it.
CHECKPOINT_BEGIN = (torch.utils.checkpoint._CheckpointFrame, "__init__")
# It then calls this, which makes the saved-tensor hooks of its forward pass.
CHECKPOINT_HOOKS = (torch.utils.checkpoint._checkpoint_hook, "__init__")
# `clip_grad_norm_` calls this with the parameters and the limit, however the script has imported it.
CLIP_WITH_NORM = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")
# The `c10d` operators between two ranks. gloo hangs if one of them is waited for twice.
POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
# `new_group` calls this, however the script has imported it.
NEW_GROUP = (torch.distributed.distributed_c10d, "_new_group_with_tag")
# The class of all of torch's futures.
FUTURE = torch._C.Future


def allocator_settings() -> str:
    """The caching allocator's options, as in PYTORCH_ALLOC_CONF."""
    if read := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        return read()
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":  # torch 2.11 tells only here.
        return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]  # type: ignore[no-untyped-call]
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


# Takes all the options, since some that are left out go back to their defaults.
set_allocator_settings: Callable[[str], None] = torch._C._accelerator_setAllocatorSettings


def storage_id(tensor: Tensor) -> int:
    """Identifies the storage that a tensor views; 0 if it has none."""
    try:
        return torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    except NotImplementedError:
        return 0


def part_of_storage(whole: torch.UntypedStorage, start: int, stop: int) -> Any:
    """A storage for some bytes of `whole`. CUDA IPC takes only whole allocations, so it is shared as an offset."""
    part: Any = whole[start:stop]
    if whole.device.type != "cpu":
        part._share_cuda_ = functools.partial(_share_part, whole, start, stop - start)
    return part


def _share_part(whole: Any, start: int, nbytes: int) -> tuple[Any, ...]:
    device, handle, _, offset, *rest = whole._share_cuda_()
    return device, handle, nbytes, offset + start, *rest


def version_of(tensor: Tensor) -> int:
    """Counts the in-place operations on `tensor` and its views. Writes through `.data` or NumPy do not count."""
    if type(tensor) is Tensor:  # A step asks this of thousands of activations.
        return tensor._version
    with subclasses_off():
        return tensor._version


def views_alike(tensor: Tensor, other: Tensor) -> bool:
    """Whether both are the same view of the same memory."""
    same_layout = tensor.shape == other.shape and tensor.stride() == other.stride()
    return same_layout and Tensor.data_ptr(tensor) == Tensor.data_ptr(other)


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def other_users_of_storage(tensor: Tensor) -> int:
    """How many other tensors keep the storage of `tensor` alive."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2


def forbid_access(tensor: Tensor, message: str) -> None:
    """From now on, whatever reads this tensor's memory raises, also through a view."""
    if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        forbid(tensor.untyped_storage()._cdata, message)
        return
    # Only GPU builds have that. Elsewhere the tensor is marked as lazily negated. Its views inherit the mark, and torch
    # resolves it with a copy before any operator reads the values, so the copy can raise.
    _forbidden_storages()[1][tensor.untyped_storage()] = message
    torch._C._set_neg(tensor, True)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]


@functools.cache
def _forbidden_storages() -> tuple[torch.library.Library, weakref.WeakKeyDictionary[Any, str]]:
    """The kernels that raise, which only negated tensors reach, and their message for each storage."""
    library, key = torch.library.Library("aten", "IMPL"), torch._C.DispatchKey.Negative
    below, messages = torch._C._dispatch_keyset_full_after(key), weakref.WeakKeyDictionary[Any, str]()

    def kernel(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with subclasses_off():
            for tensor in args:
                if isinstance(tensor, Tensor) and tensor.is_neg() and tensor.untyped_storage() in messages:
                    raise RuntimeError(messages[tensor.untyped_storage()])
            return operator.redispatch(keys & below, *args, **kwargs)

    aten = torch.ops.aten
    with warnings.catch_warnings(action="ignore"):  # They replace kernels that only pass the call on.
        for operator in (aten.copy_.default, aten.alias.default, aten.set_.source_Tensor):
            library.impl(operator, functools.partial(kernel, operator), key.name, with_keyset=True)
    # Assigning `.data` calls this, which reads no values. In inference mode it would get here before it is decomposed.
    library.impl("_has_compatible_shallow_copy_type", torch.library.fallthrough_kernel, key.name)
    return library, messages


@contextlib.contextmanager
def metadata_only() -> Iterator[None]:
    """Inside, calls such as `zeros_like` work on a tensor subclass whose memory must not be read."""
    with subclasses_off(), torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Negative, True):
        yield


def loads_by_copying(module: torch.nn.Module) -> bool:
    """Whether `load_state_dict` does nothing to the module's own parameters but check their shapes and `copy_`."""
    loader = getattr(module._load_from_state_dict, "__func__", None)
    is_plain = loader is torch.nn.Module._load_from_state_dict and not module._load_state_dict_pre_hooks
    has_extra_state = type(module).set_extra_state is not torch.nn.Module.set_extra_state
    return is_plain and not has_extra_state and not torch.__future__.get_swap_module_params_on_conversion()


def before_profilers_prepare(callback: Callable[[Any], None]) -> None:
    """From now on, pass each autograd profiler to `callback` before it takes over the process's one session."""
    plain = torch.autograd.profiler.profile._prepare_trace

    @functools.wraps(plain)
    def prepare(profiler: Any) -> None:
        callback(profiler)
        plain(profiler)

    torch.autograd.profiler.profile._prepare_trace = prepare  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Hide operators from the profiler, which asks each argument for its address when it records shapes."""
    is_profiling = profiling()
    if is_profiling:
        torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        if is_profiling:
            torch.autograd._enable_record_function(True)


def takes_default_device(function: Any) -> bool:
    """Whether this is a factory such as `torch.zeros`."""
    return function in _device._device_constructors()


def has_default_device() -> bool:
    """Whether the script has chosen one, as in `with torch.device(...)`."""
    return _device.CURRENT_DEVICE is not None


def hollow_tensor(cls: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of the tensor subclass `cls` with the metadata of `like`. Asking for its memory raises."""
    hollow = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(hollow)  # type: ignore[attr-defined]
    return hollow


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator says it changes in place."""
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def may_write_unmarked(operator: Any) -> bool:
    """Whether an operator may change more than `written_arguments`, as collectives and batch norms do."""
    return operator.namespace != "aten" or "batch_norm" in operator.__name__ or "instance_norm" in operator.__name__


def inside_custom_forward() -> bool:
    """Whether the caller is below the `forward` of an `autograd.Function`, which switches forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For the engine's own tensor work: hidden from autograd, inference mode, dispatch modes and `torch.func`."""
    # The public wrappers cost twice as much, and a step enters this a thousand times.
    with torch._C._InferenceMode(False), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():  # type: ignore[attr-defined]
        torch._C._set_grad_enabled(False)  # The first guard puts it back.
        yield


@contextlib.contextmanager
def as_in_a_script() -> Iterator[None]:
    """Inside `unobserved`, for the user's code: tensor subclasses carry out their own operators again."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.PythonTLSSnapshot, False),
    ):
        yield


def weight_of_calling_linear() -> Tensor | None:
    """If the code that has called into truezero is `nn.Linear.forward`, that layer's weight."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("truezero."):
        frame = frame.f_back
    is_linear = frame is not None and frame.f_code.co_qualname == "Linear.forward"
    is_linear = is_linear and frame.f_globals["__name__"] == torch.nn.Linear.__module__
    return frame.f_locals["self"]._parameters.get("weight") if is_linear else None


def calls_under_way(module: torch.nn.Module) -> int:
    """How many calls of `module` are on this thread's stack."""
    return sum(frame.f_locals.get("self") is module for frame in _module_calls())


def inside_module_call() -> bool:
    return next(_module_calls(), None) is not None


def _module_calls() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "_call_impl":
            yield frame


def read_by_module_cast() -> bool:
    """Whether the caller's caller is the loop behind `Module.to`, `float` and their like."""
    return sys._getframe(2).f_code is torch.nn.Module._apply.__code__


def read_for_state_dict() -> bool:
    """Whether the caller's caller lists a module's tensors for `state_dict()`."""
    return sys._getframe(2).f_code.co_name == "_save_to_state_dict"


def read_for_fake_tensor() -> bool:
    """Whether the caller's caller describes a tensor for the compiler, as it does each parameter and its `.grad`."""
    return sys._getframe(2).f_globals.get("__name__") == "torch._subclasses.meta_utils"


def inside_autocast() -> bool:
    """Also within an operation whose arguments autocast has cast, where `is_autocast_enabled` says no."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph` set."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


def next_node_number() -> int:
    """Autograd numbers the nodes that each thread makes."""
    return torch.autograd._get_sequence_nr()


def is_in_node_before(number: int) -> bool:
    """Whether the caller is in the backward of a node that was made before `next_node_number` gave `number`."""
    return (node := running_node()) is not None and node._sequence_nr() < number


def in_reentrant_checkpoint() -> bool:
    """Whether the caller is in the recomputation of one of torch's reentrant checkpoints."""
    return type(running_node()).__name__ == "CheckpointFunctionBackward"


def targets_of_grad(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """From the arguments of `_engine_run_backward`: the leaves whose gradients `autograd.grad` is to return."""
    inputs = () if kwargs.get("accumulate_grad", True) else args[4]
    return [each if isinstance(each, Tensor) else getattr(each.node, "variable", None) for each in inputs]


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends, unless it ends in an exception."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def thread_local(key: str) -> Any:
    """What `thread_local_set` has stored, or None. Autograd carries it into the threads of a backward pass."""
    return torch._C._get_obj_in_tls(key) if torch._C._is_key_in_tls(key) else None


@contextlib.contextmanager
def thread_local_set(key: str, value: Any) -> Iterator[None]:
    outer = thread_local(key)
    _stash(key, value)
    try:
        yield
    finally:
        if outer is None and hasattr(torch._C, "_remove_obj_from_tls"):
            torch._C._remove_obj_from_tls(key)
        else:
            _stash(key, outer)


def _stash(key: str, value: Any) -> None:
    if _stash_takes_no_reference():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    torch._C._stash_obj_in_tls(key, value)


@functools.cache
def _stash_takes_no_reference() -> bool:
    """torch 2.11 later releases a reference that it never took, and the process then crashes."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe := object()))
    before = sys.getrefcount(probe)
    torch._C._stash_obj_in_tls("truezero probe", probe)
    takes_none = sys.getrefcount(probe) == before
    if hasattr(torch._C, "_remove_obj_from_tls"):
        torch._C._remove_obj_from_tls("truezero probe")
    return takes_none


def push_saved_hooks(hooks: SavedHooks) -> None:
    torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def run_first(param: Any, hook: torch.utils.hooks.RemovableHandle) -> None:
    """Put a post-accumulate hook before the parameter's others. Autograd would not notice `move_to_end`."""
    hooks = param._post_accumulate_grad_hooks
    for key in [key for key in hooks if key != hook.id]:
        hooks[key] = hooks.pop(key)


def add_missing_hook_tables(optimizer: torch.optim.Optimizer) -> None:
    """Wrappers such as Lookahead often skip `Optimizer.__init__`."""
    for name in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            if not hasattr(optimizer, table := f"_optimizer_{name}_{when}_hooks"):
                setattr(optimizer, table, OrderedDict())


@contextlib.contextmanager
def step_hooks_run_once(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Run the optimizer's step hooks and the global ones around the block, and not for each `step()` inside it."""
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    module = sys.modules["torch.optim.optimizer"]
    global_before, global_after = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks
    for hook in [*global_before.values(), *before.values()]:
        hook(optimizer, (optimizer,), {})
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = type(before)(), type(after)()

    def for_others(hook: Callable[..., Any], stepped: torch.optim.Optimizer, *args: Any) -> Any:
        return None if stepped is optimizer else hook(stepped, *args)

    originals = [(table, key, hook) for table in (global_before, global_after) for key, hook in table.items()]
    for table, key, hook in originals:
        table[key] = functools.partial(for_others, hook)
    try:
        yield
    finally:
        for table, key, hook in originals:
            if key in table:
                table[key] = hook
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = before, after
    for late_hook in [*after.values(), *global_after.values()]:
        late_hook(optimizer, (optimizer,), {})


def set_group_timeout(group: Any, timeout: Any) -> None:
    torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)


def chosen_timeout(group: Any) -> timedelta | None:
    """The timeout of a process group, unless it is one of torch's defaults."""
    defaults = torch.distributed.constants.default_pg_timeout, torch.distributed.constants.default_pg_nccl_timeout
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return max((each._timeout for each in options if each and each._timeout not in defaults), default=None)


def without_prefixes(store: Any) -> Any:
    return getattr(store, "_underlying_non_prefix_store", store)


def torchrun_hooks() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """By owner and name: the signal handler that torchrun installs as it starts ranks, and its method for a restart."""
    processes = importlib.import_module("torch.distributed.elastic.multiprocessing.api")
    agent = importlib.import_module("torch.distributed.elastic.agent.server.api").SimpleElasticAgent
    return (processes, "_terminate_process_handler"), (agent, "_restart_workers")


def host_backend(group: Any) -> Any:
    """What sends a process group's CPU tensors. Its calls skip the dispatcher. A group written in Python is its own."""
    return group._get_backend(torch.device("cpu")) if group._device_types else group


def ranks_in_this_job(group: Any) -> list[int] | None:
    """A group's global ranks. None if it has a store of its own, as one has that joins a trainer to a server."""
    world: Any = torch.distributed.distributed_c10d._world
    if group not in world.pg_map:
        return None
    own, default = (world.pg_map[each][1]._underlying_non_prefix_store for each in (group, world.default_pg))
    return list(world.pg_group_ranks[group]) if own is default else None


def is_coalescing(group: Any) -> bool:
    """Whether the group's calls are being collected into one launch, as `batch_isend_irecv` does on NCCL."""
    return group in torch.distributed.distributed_c10d._world.pg_coalesce_state


def around_collectives(
    run: Callable[[str, dict[str, Any], Callable[[dict[str, Any]], Any]], Any], subclass: type[Tensor]
) -> torch.library.Library:
    """While the result lives, `run(name, arguments, launch)` carries out every operator that takes a process group.

    The dispatcher overlooks a tensor subclass in a list of lists, such as `all_gather`'s outputs, which the back end
    would then use on a thread of its own. An operator that has a `subclass` there is dispatched to it first.
    """
    library, key = torch.library.Library("c10d", "IMPL"), torch._C.DispatchKey.BackendSelect
    below = torch._C._dispatch_keyset_full_after(key)

    @starts_no_graph
    def kernel(operator: Any, name: str, names: list[str], keys: Any, *args: Any) -> Any:
        lists = (inner for each in args if isinstance(each, list) for inner in each if isinstance(inner, list))
        if any(isinstance(tensor, subclass) for inner in lists for tensor in inner):
            return subclass.__torch_dispatch__(operator, (subclass,), args, {})  # type: ignore[arg-type]
        given = dict(zip(names, args, strict=False))
        arguments = given | {"process_group": torch.distributed.ProcessGroup.unbox(given["process_group"])}
        return run(name, arguments, lambda changed: operator.redispatch(keys & below, *(given | changed).values()))

    for name in (name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")):
        operator = getattr(torch.ops.c10d, name).default
        if "process_group" in (names := [argument.name for argument in operator._schema.arguments]):
            library.impl(operator, functools.partial(kernel, operator, name, names), key.name, with_keyset=True)
    return library


def instances_in(kind: Any, nested: Any) -> list[Any]:
    """The objects of `kind` that `map_instances` would visit."""
    found: list[Any] = []
    map_instances(kind, found.append, nested)
    return found


def wait_for_collective(result: Any) -> None:
    """Given what any operator has returned, wait for the communication that it has started, if any."""
    for part in result if isinstance(result, tuple | list) else (result,):
        if isinstance(part, Tensor):
            torch.ops._c10d_functional.wait_tensor(part)
        elif isinstance(part, torch.distributed.Work):
            part.wait()
        elif isinstance(part, torch.ScriptObject) and part._type().name() == "Work":  # type: ignore[attr-defined]
            work = torch.distributed.Work.unbox(part)
            if work is not None:  # NCCL gives none for a blocking call.
                work.wait()


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def keeps_running_statistics(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._NormBase) and module.track_running_stats


def never_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but without importing the compiler until the function is first called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def starts_no_graph(function: Function) -> Function:
    """Where the compiler meets a call of this outside a graph, it leaves that call and all below it alone.

    Unlike `never_compiled`, this costs nothing for each call, and does not break a graph that is being traced.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def hide_from_compiler(*subclasses: type) -> None:
    """The compiler breaks its graph at tensors of these classes, and does not try to trace them."""
    import torch._dynamo

    torch._dynamo.config.nontraceable_tensor_subclasses.update(subclasses)


def varying(tensor: Tensor, *dims: int) -> Tensor:
    """The compiler takes these dimensions for variable in its first graph already, and not only once they change."""
    import torch._dynamo

    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
    return tensor


def region_settings(sharers: int = 1) -> Any:
    """A context for calling a compiled block. Dynamo's limit on a function's graphs counts for each of its `sharers`.

    A checkpoint in it accepts side effects, such as the context variables of transformers. And a graph serves only
    modules with the hooks that it was traced with: by default, Dynamo would skip a hook that the first block lacked.
    """
    import torch._dynamo

    config = torch._dynamo.config
    limit = sharers * config.recompile_limit
    return config.patch(
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        skip_nnmodule_hook_guards=False,
        recompile_limit=limit,
        accumulated_recompile_limit=max(limit, config.accumulated_recompile_limit),
    )


def compilations() -> tuple[int, int]:
    """How many graphs Dynamo has made, and how often it has given up on a function that had too many."""
    from torch._dynamo.utils import counters

    refusals = sum(count for reason, count in counters["unimplemented"].items() if "recompile limit" in reason[:60])
    return counters["stats"]["unique_graphs"], refusals


def compiler_is_looking() -> bool:
    """Whether the caller is the compiler itself, at work on some frame."""
    return torch._guards.CompileContext.try_get() is not None


def is_compiler_failure(error: BaseException) -> bool:
    import torch._dynamo

    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def fake_tensors() -> Any:
    """A context in which new tensors have a device but no memory, and operators choose their usual kernels."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def watching_results(notice: Callable[[Tensor], Any]) -> Any:
    """A context in which every tensor that an operator returns is shown to `notice`, in backward too."""

    def run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        map_instances(Tensor, notice, results := operator(*args, **kwargs))
        return results

    return dispatch_mode(run)


def map_instances(kind: type, action: Callable[[Any], Any], nested: Any) -> Any:
    """`nested`, which holds lists, tuples and dicts, with `action` applied to each instance of `kind` in it."""
    return torch.utils._pytree.tree_map_only(kind, action, nested)


def hooks_of(module: torch.nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """The tables of the hooks that run when `module` is called."""
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def global_module_hooks() -> list[dict[int, Callable[..., Any]]]:
    """The tables of the hooks that run when any module is called."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def gradient_hooks_of(tensor: Any) -> list[dict[int, Callable[..., Any]]]:
    """The tables of the hooks that run before and after a tensor's gradient is accumulated."""
    with subclasses_off():
        return [tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}]


def fate_of_gradient(leaf: Tensor) -> Literal["accumulated", "returned", "unused"]:
    """What the running backward pass will do with a leaf's gradient. `autograd.grad` returns it."""
    with subclasses_off():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    try:
        return "accumulated" if torch._C._will_engine_execute_node(node) else "unused"
    except RuntimeError:
        return "returned"


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own parameters. Unlike an attribute, an entry may be set to a plain tensor."""
    return module._parameters


def has_buffers(module: torch.nn.Module) -> bool:
    """Whether the module has buffers of its own. `named_buffers` takes many times as long to say so."""
    return bool(module._buffers)


# What the audit needs in order to watch a step without changing it.


def calls_through(module: torch.nn.Module) -> Callable[..., Any] | None:
    """What a call of `module` goes to in place of its hooks and `forward`. `module.compile()` sets this."""
    return vars(module).get("_compiled_call_impl")


def route_calls(module: torch.nn.Module, through: Callable[..., Any] | None) -> None:
    """Unlike a hook, this is unseen by the compiler in a module without hooks, and is not copied with the module."""
    vars(module).pop("_compiled_call_impl", None)
    if through is not None:
        vars(module)["_compiled_call_impl"] = through


def uncompiled_call(module: torch.nn.Module) -> Callable[..., Any]:
    return module._call_impl


def transparent(function: Function) -> Function:
    """The compiler starts no graph in this function's frame, and treats what it calls as if it were not there."""
    import torch._dynamo

    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def compiled_from(function: Any) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """For a function or method that `torch.compile` returned: the original and the back end. Otherwise None."""
    wrapper = getattr(function, "__func__", function)
    if getattr(wrapper, "_torchdynamo_wrapper_id", None) != id(wrapper) or not inspect.isfunction(wrapper):
        return None
    if wrapper.__code__.co_name != "compile_wrapper":  # `torch.compiler.disable` leaves the same marks.
        return None
    backend = inspect.getclosurevars(wrapper).nonlocals["self"].callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    original = wrapper._torchdynamo_orig_callable  # type: ignore[attr-defined]
    return original if wrapper is function else functools.partial(original, function.__self__), backend


def eager_draws() -> Any:
    """A context in which inductor compiles random operations to the draws of eager execution."""
    import torch._inductor.config

    return torch._inductor.config.patch(fallback_random=True)


def running_node() -> Any:
    """The node of the autograd graph that backward is at, or None."""
    return torch._C._current_autograd_node()


def is_custom_node(node: Any) -> bool:
    """Whether an autograd node belongs to a `Function` written in Python or in a C++ extension."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or type(node).__name__ == "CppFunction"


def ranks_given_one_value(node: Any) -> list[int]:
    """If torch's differentiable all-gather, all-reduce or broadcast made this autograd node: its group's ranks."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return []
    function = node._forward_cls  # type: ignore[attr-defined]
    if function.__module__ == "torch.distributed.nn.functional":
        if function.__name__ not in ("_AllGather", "_AllGatherBase", "_AllReduce", "_Broadcast"):
            return []
        group = node.group or torch.distributed.group.WORLD  # type: ignore[attr-defined]
    elif re.search("_c10d_functional(_autograd)?_all_(gather|reduce)", function.__name__):
        group = node.group_name  # type: ignore[attr-defined]
        resolve: Any = torch.distributed.distributed_c10d._resolve_process_group
        group = resolve(group) if isinstance(group, str) else group
    else:
        return []
    return ranks_in_this_job(group) or []


def dispatch_mode(run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which `run(operator, args, kwargs)` carries out every ATen operator."""

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(func, args, kwargs or {})

    return Mode()


def function_of(node: Any) -> Any:
    """The custom `autograd.Function` whose call makes this node."""
    return node._forward_cls


@contextlib.contextmanager
def set_data_through_property() -> Iterator[None]:
    """`aten.set_data` bypasses `__torch_dispatch__`. For tensors that define it, make the operator assign `.data`."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("set_data", lambda self, new_data: setattr(self, "data", new_data), "PythonTLSSnapshot")
    try:
        yield
    finally:
        library._destroy()  # type: ignore[no-untyped-call]
