"""Builds what `truezero plan` is asked about on the meta device: a model, its adapter, its quantisation."""

import copy
from typing import Any, NamedTuple

import torch
from torch import nn

from truezero.errors import UsageError
from truezero.features.memory.adapters import add_adapter, lora, saved_adapter
from truezero.features.memory.quantization import Quantization

# Quantised weights cannot train, so a quantised model with no adapter is planned with LoRA of this rank.
_ASSUMED_RANK = 16


class Job(NamedTuple):
    # With the shapes that the engine would shard.
    model: Any
    # The same with unpacked weights, for a trace of its activations.
    traced: Any
    # A second, frozen model.
    reference: nn.Module | None
    # The parameters of the model as it was published.
    numel: int
    # What was planned beyond full fine-tuning, in sentences.
    notes: list[str]


def load_job(
    name: str,
    *,
    quantization: Quantization | None = None,
    lora_rank: int | None = None,
    lora_targets: str | None = None,
    has_reference: bool = False,
) -> Job:
    """`name` is a transformers model or a peft adapter. Only their configs are read."""
    try:
        import transformers  # noqa: F401
    except ImportError:
        raise UsageError("truezero plan reads models through transformers. Run: pip install transformers") from None
    base, adapter = saved_adapter(name) or (name, None)
    if adapter and (lora_rank or lora_targets is not None):
        raise UsageError(f"{name!r} is an adapter already. Leave out the --lora options, or give its base, {base!r}.")
    config = _read_config(base, f", the base model of {name!r}" * (base != name))
    if adapter and (kind := _class_for(adapter.task_type, config)):
        config.architectures = [kind]
    own = Quantization.of_config(config, base)
    if own and quantization:
        raise UsageError(f"{base!r} is quantised to {own} already. Leave out --load-in-{quantization.bits}bit.")
    quantization, model = own or quantization, _build(config, base)
    numel, notes = _numel(model.parameters()), []
    layers = quantization.layers_of(model) if quantization else []
    if quantization:
        notes.append(f"{_numel(layer.weight for layer in layers):,} of the parameters are in {quantization}.")
    if not adapter and (lora_rank or lora_targets is not None or quantization):
        adapter = lora(model, lora_rank or _ASSUMED_RANK, lora_targets)
        notes += ["No --lora-r was given, so its value is assumed."] * (not lora_rank)
    if adapter:
        add_adapter(model, adapter)
        kind = f"LoRA of rank {adapter.r}" if adapter.peft_type == "LORA" else f"The {adapter.peft_type.value} adapter"
        notes.append(f"{kind} trains {_numel(param for param in model.parameters() if param.requires_grad):,}.")
    reference = copy.deepcopy(model).requires_grad_(False) if has_reference and not adapter else None
    if has_reference:
        without = "No reference model is counted: trl uses the same weights without the adapter."
        notes.append(without if adapter else "A frozen reference model is counted.")
    if not quantization:
        return Job(model, model, reference, numel, notes)
    traced, traced_layers = copy.deepcopy((model, layers))
    for layer, traced_layer in zip(layers, traced_layers, strict=True):
        quantization.pack(layer)
        quantization.imitate_products(traced_layer)
    return Job(model, traced, reference, numel, notes)


def _class_for(task: Any, config: Any) -> str | None:
    """An adapter's task can need another head than its base model was published with, as a reward model's does."""
    from transformers.models.auto import modeling_auto

    classes = {
        "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        "QUESTION_ANS": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    }
    return classes.get(getattr(task, "value", task), {}).get(config.model_type)


def _numel(tensors: Any) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _read_config(name: str, role: str) -> Any:
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config._attn_implementation = None  # The file may name a kernel that needs a GPU or another package.
    except Exception as error:  # transformers raises errors from many libraries.
        raise UsageError(
            f"Cannot read a model's config from {name!r}{role}. Give a name on the Hugging Face Hub, or a folder with "
            f"a config.json. transformers says: {str(error).strip().splitlines()[0]}"
        ) from error
    config.use_cache = False
    for key in ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop"):
        if hasattr(config, key):  # GPU attention kernels save no dropout mask, and the CPU's supports no dropout.
            setattr(config, key, 0.0)
    return config


def _build(config: Any, name: str) -> Any:
    import transformers

    named = getattr(transformers, (config.architectures or [""])[0], None)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    try:
        with torch.device("meta"):
            if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
                return named(config).float()  # type: ignore[call-arg]
            return (transformers.AutoModelForCausalLM if causal else transformers.AutoModel).from_config(config).float()
    except Exception as error:  # Whatever the model's own code raises.
        raise UsageError(f"Cannot build a model from the config of {name!r}. Check it: {error!r}") from error
