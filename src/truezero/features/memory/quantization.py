"""What bitsandbytes does to a model's memory, for `truezero plan`. Only shapes are needed, so it may be absent."""

from dataclasses import dataclass
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from truezero.errors import UsageError

# 4-bit weights have a scale for each block. Double quantisation rounds those to a byte, in blocks of their own.
_BLOCK, _SCALES_IN_A_BLOCK = 64, 256


@dataclass(frozen=True)
class Quantization:
    bits: int
    is_double: bool = False
    # `bnb_4bit_quant_storage` and `bnb_4bit_compute_dtype`. None computes in the input's dtype.
    storage: torch.dtype = torch.uint8
    compute: torch.dtype | None = None
    # Patterns of the layers that stay as they are. None leaves the choice to transformers, which skips the head.
    skipped: list[str] | None = None

    @classmethod
    def of_config(cls, config: Any, name: str) -> "Quantization | None":
        """Read the `quantization_config` in the config of the transformers model `name`."""
        import transformers

        parts = (config, *(getattr(config, key, None) for key in config.sub_configs))
        block = next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)
        if block is None:
            return None
        keys = block if isinstance(block, dict) else {}
        is_bitsandbytes = keys.get("load_in_4bit") or keys.get("load_in_8bit")  # Old configs name no method.
        if (method := keys.get("quant_method") or "bitsandbytes") != "bitsandbytes":
            raise UsageError(
                f"{name!r} is quantised with {method}, and truezero plan can size only bitsandbytes. For a rough "
                "figure, plan the unquantised model with --load-in-4bit or --load-in-8bit."
            )
        try:
            if not is_bitsandbytes:
                raise ValueError("it sets neither load_in_4bit nor load_in_8bit")
            given: Any = transformers.BitsAndBytesConfig(**keys)
            if given.load_in_8bit and given.llm_int8_has_fp16_weight:
                raise ValueError("llm_int8_has_fp16_weight keeps the weights in 16 bits")
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError(
                f"Cannot plan the quantization_config of {name!r}: {error}. Correct it in config.json."
            ) from None
        if given.load_in_8bit:
            return cls(8, skipped=given.llm_int8_skip_modules)
        dtypes = given.bnb_4bit_quant_storage, given.bnb_4bit_compute_dtype
        return cls(4, given.bnb_4bit_use_double_quant, *dtypes, given.llm_int8_skip_modules)

    def __str__(self) -> str:
        return f"{self.bits} bits" + " with double quantisation" * self.is_double

    def layers_of(self, model: Any) -> list[nn.Module]:
        """The layers that `from_pretrained` quantises."""
        from transformers.pytorch_utils import Conv1D
        from transformers.quantizers.base import HfQuantizer
        from transformers.quantizers.quantizers_utils import should_convert_module

        skipped = HfQuantizer.get_modules_to_not_convert(model, self.skipped, model._keep_in_fp32_modules)
        return [
            module
            for name, module in model.named_modules()
            if type(module) in (nn.Linear, Conv1D) and should_convert_module(name, skipped)
        ]

    def imitate_products(self, layer: nn.Module) -> None:
        """For a trace: have `layer` allocate what the quantised layer would."""
        from transformers.pytorch_utils import Conv1D

        def forward(layer: Any, x: Tensor) -> Tensor:
            weight = layer.weight if isinstance(layer, Conv1D) else layer.weight.t()
            return _Product.apply(x.to(self.compute or x.dtype), weight, self.bits).to(x.dtype)

        layer.forward = MethodType(forward, layer)

    def pack(self, layer: Any) -> None:
        """Give `layer` a weight on the meta device that has the shapes of the quantised one, with its scales."""

        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device="meta")

        numel, state = layer.weight.numel(), SimpleNamespace(shape=layer.weight.shape)
        if self.bits == 8:
            packed = empty(*state.shape, dtype=torch.int8)
            state.absmax = empty(layer.out_features if isinstance(layer, nn.Linear) else layer.nf)
        else:
            packed, blocks = empty(-(-numel // (2 * self.storage.itemsize)), 1, dtype=self.storage), -(-numel // _BLOCK)
            state.absmax = empty(blocks, dtype=torch.uint8 if self.is_double else torch.float32)
            if self.is_double:
                state.state2 = SimpleNamespace(absmax=empty(-(-blocks // _SCALES_IN_A_BLOCK)), code=empty(256))
        layer.weight = nn.Parameter(packed, requires_grad=False)
        layer.weight.quant_state = state


def quantized_numel(model: nn.Module) -> int:
    """How many numbers the packed weights of `model` stand for."""
    return sum(state.shape.numel() for param in model.parameters() if (state := vars(param).get("quant_state")))


class _Product(torch.autograd.Function):
    """bitsandbytes' product with a frozen weight, which it dequantises for a moment."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bits: int) -> Tensor:
        # The 8-bit one keeps its input as an attribute, which not even a checkpoint frees.
        ctx.weight, ctx.input = weight, x.detach() if bits == 8 else None
        return x @ (weight if bits == 8 else weight.to(x.dtype, copy=True))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.weight.to(gradient.dtype, copy=True).t(), None, None
