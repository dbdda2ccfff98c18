"""Checks that a model can be trained, and that all ranks have the same one."""

import itertools
import json
import re

import torch
import xxhash
from torch import Tensor, nn

from truezero.config import Settings
from truezero.core.runtime import info_of, runtime
from truezero.core.subclasses import inner_tensors, is_wrapper
from truezero.distributed.world import World
from truezero.errors import UsageError
from truezero.plan.shard_plan import can_train, is_quantized

ACTIVITY = "initializing an engine"


def check_model(model: nn.Module, settings: Settings, world: World) -> None:
    with runtime.failing_together(ACTIVITY):
        _check_parameters(model, world)
        _check_no_aliases(model, world)
    description = _describe(model, settings, world)
    digests = runtime.all_gather_object(ACTIVITY, xxhash.xxh3_64_intdigest("\n".join(description).encode()))
    if other := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None):
        descriptions = runtime.all_gather_object(ACTIVITY, description if world.rank in (0, other) else None)
        pairs = itertools.zip_longest(descriptions[0], descriptions[other], fillvalue="nothing more")
        first, second = next((first, second) for first, second in pairs if first != second)
        raise UsageError(
            f"The ranks' models or settings differ: rank 0 has {first} where rank {other} has {second}. "
            "Give every rank the same model, config and TRUEZERO_ environment variables."
        )


def _check_parameters(model: nn.Module, world: World) -> None:
    for name, param in model.named_parameters():
        if isinstance(param, nn.UninitializedParameter):
            raise UsageError(f"{name} belongs to a lazy module. Run the model once before initialize().")
        if param.is_meta:
            raise UsageError(f"{name} is on the meta device and has no values. Build the model under zero.Init.")
        if is_quantized(param) and param.requires_grad:
            raise UsageError(f"{name} is a {type(param).__name__}, which cannot be sharded. Freeze it.")
        if param.requires_grad and not can_train(param.dtype):
            raise UsageError(f"{name} is {param.dtype}, which cannot be trained. Freeze it, or keep it in 16 bits.")
        if is_wrapper(param) and not inner_tensors(param):
            raise UsageError(
                f"{name} is a {type(param).__name__}, whose values cannot be found. Give it __tensor_flatten__."
            )
        if is_quantized(param) and param.device != world.device:
            raise UsageError(f"The quantised weight {name} is on {param.device}. Load the model onto {world.device}.")


def _check_no_aliases(model: nn.Module, world: World) -> None:
    """Sharding would separate tensors that share memory. A move to the device separates them in plain PyTorch too."""
    named = {tensor: name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
    for prefix, module in model.named_modules():
        views = {key: value for key, value in vars(module).items() if type(value) is Tensor and value.grad_fn}
        named |= {view: f"{prefix}.{key}".lstrip(".") for key, view in views.items()}
    plain = (tensor for tensor in named if type(tensor) in (Tensor, nn.Parameter) and not info_of(tensor))
    here = [each for each in plain if each.device == world.device and each.layout == torch.strided and each.numel()]
    for first, second in itertools.pairwise(sorted(here, key=lambda tensor: (tensor.data_ptr(), -tensor.nbytes))):
        trained = any(isinstance(each, nn.Parameter) and each.requires_grad for each in (first, second))
        if trained and second.data_ptr() < first.data_ptr() + first.nbytes and _has_no_gaps(first):
            raise UsageError(
                f"{named[first]} and {named[second]} share memory, which sharding would separate. To tie them, use one "
                "nn.Parameter in both places, and take any view of it inside forward. Otherwise clone one of them."
            )


def _has_no_gaps(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _inner_layout(param: Tensor) -> list[str]:
    if param.layout != torch.strided:  # Its size depends on its values, so it is compared and not broadcast.
        values = param.detach().to_dense().cpu().view(-1).view(torch.uint8).numpy()
        return [f"sparse, with the hash {xxhash.xxh3_64_hexdigest(values.data)}"]
    return [f"{path} {inner.dtype} {list(inner.shape)}" for path, inner in inner_tensors(param).items() if path]


def _name_of(value: object) -> str:
    """Describe an object among the settings, such as a schedule's function, without its address."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _describe(model: nn.Module, settings: Settings, world: World) -> list[str]:
    shared = settings.shared_by_ranks(world.size)
    lines = [f"{path} = {json.dumps(value, default=_name_of, skipkeys=True)}" for path, value in shared.items()]
    first_names: dict[nn.Parameter, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        notes = [f"tied to {first_names[param]}"] if first_names.setdefault(param, name) != name else []
        notes += ["frozen"] * (not param.requires_grad) + ["partitioned"] * bool(info_of(param))
        notes += _inner_layout(param) if is_quantized(param) else []
        lines.append(", ".join([f"parameter {name} ({param.dtype} {list(param.shape)}", *notes]) + ")")
    return lines + [f"buffer {name} ({buffer.dtype} {list(buffer.shape)})" for name, buffer in model.named_buffers()]
