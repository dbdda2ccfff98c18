"""A transformers model on the meta device, and its activations. Only the model's config is read."""

import copy
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from truezero import log
from truezero.config import Settings
from truezero.config.blocks import Bf16
from truezero.errors import UsageError
from truezero.estimator.activations import Trace, trace_activations
from truezero.plan.experts import find_experts


def load_on_meta(name: str) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise UsageError("truezero plan reads models through transformers. Run: pip install transformers") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config._attn_implementation = None  # The file may name a kernel that needs a GPU or another package.
    except Exception as error:  # transformers raises errors from many libraries.
        raise UsageError(
            f"Cannot read a model's config from {name!r}. Give a name on the Hugging Face Hub, or a folder with a "
            f"config.json. transformers says: {str(error).strip().splitlines()[0]}"
        ) from error
    config.use_cache = False
    for key in ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop"):
        if hasattr(config, key):  # GPU attention kernels save no dropout mask, and the CPU's supports no dropout.
            setattr(config, key, 0.0)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    try:
        with torch.device("meta"):
            if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
                return named(config).float()  # type: ignore[call-arg]
            return (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config(config).float()
    except Exception as error:  # Whatever the model's own code raises.
        raise UsageError(f"Cannot build a model from the config of {name!r}. Check it: {error!r}") from error


def language_loss(model: Any, tokens: int) -> Tensor:
    """The loss on `tokens` dummy tokens, in as few sequences as the model's context length allows."""
    rows = -(-tokens // (getattr(model.config, "max_position_embeddings", None) or tokens))
    ids = torch.zeros(rows, -(-tokens // rows), dtype=torch.long)
    if model.get_output_embeddings() is not None and "labels" in inspect.signature(model.forward).parameters:
        return model(input_ids=ids, labels=ids).loss
    return model(input_ids=ids)[0].float().mean()


def traces_of(model: Any, settings: Settings, tokens: int) -> dict[bool, Trace]:
    """Activation traces without and with gradient checkpointing. One empty trace if the model needs real values."""
    variants = {False: model}
    if model.supports_gradient_checkpointing:
        variants[True] = copy.deepcopy(model)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Its successor is too new.
            variants[True].gradient_checkpointing_enable({"use_reentrant": False})
    scale = 1
    if next(find_experts(model), None):  # Without values, torch's grouped products run only in bf16.
        scale, settings = settings.dtype.itemsize // 2, Settings(bf16=Bf16(enabled=True))
    try:
        traces = {
            recomputes: trace_activations(variant, settings, lambda twin: language_loss(twin, tokens))
            for recomputes, variant in variants.items()
        }
        return {on: {name: scale * nbytes for name, nbytes in trace.items()} for on, trace in traces.items()}
    except Exception as error:  # Whatever the model's own code raises.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        log.warn(f"Activations are left out, since this model does not run on tokens without values ({reason}).")
        return {False: Trace()}
