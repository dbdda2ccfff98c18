"""Checks that a model's experts can be spread, and wraps them."""

from torch import nn

from truezero import log
from truezero.config import Settings
from truezero.core.runtime import info_of
from truezero.errors import ConfigError
from truezero.plan.experts import Experts, expert_weights, find_experts
from truezero.plan.placement import mesh_shape
from truezero.plan.shard_plan import is_quantized
from truezero.sharding.model import ShardedModel
from truezero.transforms.base.proof import proof_of
from truezero.transforms.experts.call import ExpertParallel, ExpertsForward
from truezero.transforms.experts.dispatch import Dispatcher
from truezero.transforms.experts.layer import Layer
from truezero.transforms.experts.load import ExpertLoad

_INSTEAD = "Remove the expert_parallel block, and train the model with ZeRO stage 3."


def check_experts(module: nn.Module, settings: Settings, ranks: int, *, trains: bool) -> None:
    """Frameworks give a reward model the config of the model that trains, so only that one must have experts."""
    if settings.expert_ranks == 1:
        if settings.expert_parallel.enabled and ranks > 1:
            log.warn_once("expert_parallel is enabled, but autoep_size is 1 or missing, so no experts are spread.")
        return
    mesh_shape(settings, ranks)
    if not expert_weights(module, settings.expert_ranks) and trains:
        raise ConfigError(
            f"expert_parallel finds no module with transformers' experts interface in {type(module).__name__}. "
            f"Experts of your own get it from the decorator use_experts_implementation. Or: {_INSTEAD}"
        )
    for experts in find_experts(module):
        if obstacle := _obstacle(experts):
            raise ConfigError(f"expert_parallel cannot spread {experts.path}: {obstacle}. {_INSTEAD}")


def _obstacle(experts: Experts) -> str | None:
    module, stacked = experts.module, set(experts.stacked.values())
    if not stacked or any(map(is_quantized, module.parameters())):
        return "its weights are quantised, or do not have one row for each expert"
    if any(map(nn.utils.parametrize.is_parametrized, module.modules())):
        return "a parametrization computes its weights"
    for wrapper in experts.wrappers:
        if not hasattr(wrapper, "get_delta_factors"):
            return f"it is wrapped in {type(wrapper).__name__}, and only LoRA's target_parameters from peft 0.22 works"
        if wrapper.get_param() not in stacked or wrapper.get_param().ndim != 3 or wrapper.get_param().itemsize < 2:
            return f"LoRA targets {wrapper.parameter_name}, which is no stack of matrices with 16 bits or more"
    return None


def apply_expert_parallel(model: ShardedModel) -> None:
    """All ranks call this. The wrappers stay when the engine closes, since the experts stay spread."""
    settings, own = model.settings, set(model.infos.values())
    found = {each.module: each for each in find_experts(model.module)} if settings.expert_ranks > 1 else {}
    # Frozen experts that an earlier engine shares with this one stay as that engine has placed them.
    chosen = [each for each in found.values() if own.issuperset(map(info_of, each.stacked.values()))]
    if not chosen:
        return
    layers = [Layer(number, experts) for number, experts in enumerate(chosen)]
    dispatcher, load = Dispatcher(model, layers), ExpertLoad(layers, settings.expert_ranks)
    model.extend(load)
    transform = ExpertParallel(dispatcher, load)
    for layer in layers:
        # The module itself too, since `merge_and_unload` takes peft's wrappers away.
        for module in dict.fromkeys((layer.module, layer.outermost)):
            ExpertsForward(transform, layer).install(None, module)
            transform.switch(module)
    proof_of(model).add(transform)
    zero = settings.zero
    quantizes = zero.quantized_weights or zero.quantized_nontrainable_weights or zero.quantized_gradients
    log.inform(
        f"The experts of {len(layers)} layers are spread over {settings.expert_ranks} ranks"
        + (". ZeRO++ applies to the other weights only" if quantizes or zero.hpz_partition_size > 1 else "")
    )
