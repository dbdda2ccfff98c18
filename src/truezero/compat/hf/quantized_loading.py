"""Has `from_pretrained` shard a quantised model as it loads, and `save_pretrained` gather a torchao model."""

import functools
import os
from typing import Any

from truezero.compat import alias


def shard_while_loading(module: Any) -> None:
    """Patch `transformers.modeling_utils`, which skips `zero.Init` for a quantised model, and would load it whole."""
    plain_load, plain_warm_up = module.convert_and_load_state_dict_in_model, module.caching_allocator_warmup

    def applies(model: Any) -> bool:
        return getattr(model, "is_quantized", False) and module.is_deepspeed_zero3_enabled() and alias.is_in_use()

    @functools.wraps(plain_load)
    def load(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not applies(model):
            return plain_load(model, *args, **kwargs)
        from unittest import mock

        from truezero.zero import Init

        sharding = Init(config_dict_or_path=module.deepspeed_config()).of_quantized_weights()
        # transformers' threads would read ahead without limit, straight onto the device.
        with sharding, mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
            return plain_load(model, *args, **kwargs)

    @functools.wraps(plain_warm_up)
    def warm_up(model: Any, *args: Any, **kwargs: Any) -> None:
        if not applies(model):  # It allocates the whole model's bytes at once.
            plain_warm_up(model, *args, **kwargs)

    module.convert_and_load_state_dict_in_model, module.caching_allocator_warmup = load, warm_up


def save_plain_tensors(module: Any) -> None:
    """Patch torchao's `flatten_tensor_state_dict`, which refuses a deferred entry because of its class."""
    if (plain := getattr(module, "flatten_tensor_state_dict", None)) is None:
        return

    @functools.wraps(plain)
    def flatten(tensors_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        from truezero.semantics.gather_on_use import DeferredDetach

        DeferredDetach.materialize_entries(tensors_dict.values())
        return plain(tensors_dict, *args, **kwargs)

    module.flatten_tensor_state_dict = flatten
