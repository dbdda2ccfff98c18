"""The sizes of the models that the benchmarks build with random weights."""

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_SHAPES = {
    "TinyLlama 1.1B": (2048, 5632, 22, 32, 4, 32000),
    "Llama 2 7B": (4096, 11008, 32, 32, 32, 32000),
    "Llama 2 70B": (8192, 28672, 80, 64, 8, 32000),
    "Llama 3.1 8B": (4096, 14336, 32, 32, 8, 128256),
    "MPT 7B": (4096, 16384, 32, 32, 32, 50368),
    "half of Qwen3-30B-A3B": (2048, 6144, 24, 32, 4, 151936),
    "toy": (32, 64, 2, 4, 2, 128),
}


def sizes_of(model):
    """As keywords of a transformers config."""
    return dict(zip(_SIZES, _SHAPES[model], strict=True))
