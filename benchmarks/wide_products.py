"""Computes bf16 matrix products and attention through fp32, for CPUs that have no bf16 instructions.

There torch's own products are so slow that they hide what an engine costs. This serves every engine alike, and its
temporaries are a few MiB, so the memory figures stay comparable.
"""

import warnings

import torch

# Elements of an fp32 temporary.
TILE = 1 << 20
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def _product(left, right, *, out):
    (rows, inner), columns = left.shape, right.shape[1]
    out.resize_(rows, columns)
    if left.dtype != torch.bfloat16:
        return out.addmm_(left, right, beta=0)
    longest = max(rows, inner, columns)
    step = max(TILE // max(sorted((rows, inner, columns))[1], 1), 1)
    parts = [slice(start, start + step) for start in range(0, longest, step)]
    if longest == inner:
        total = torch.zeros(rows, columns)
        for part in parts:
            total.addmm_(left[:, part].float(), right[part].float())
        return out.copy_(total)
    tall, narrow, result = (left, right.float(), out) if longest == rows else (right.T, left.T.float(), out.T)
    for part in parts:
        total = torch.empty_like(result[part], dtype=torch.float32)
        result[part] = total.addmm_(tall[part].float(), narrow, beta=0)
    return out


def _new_product(left, right):
    return _product(left, right, out=left.new_empty(0))


def _through_fp32(operator, narrowed):
    """The operator's own kernel on widened arguments. Of its results, the first `narrowed` go back to bf16."""
    kernel = torch.library.get_kernel(f"aten::{operator}", "CPU")

    def widened(value):
        return value.float() if torch.is_tensor(value) and value.dtype == torch.bfloat16 else value

    def run(keys, *args, **kwargs):
        results = kernel.call_boxed(keys, *map(widened, args), **{key: widened(kwargs[key]) for key in kwargs})
        return (*(result.to(args[0].dtype) for result in results[:narrowed]), *results[narrowed:])

    return run


def install():
    """Holds for as long as the returned object lives."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is replaced.
        library.impl("mm", _new_product, "CPU")
        library.impl("mm.out", _product, "CPU")
        for operator, narrowed in ((ATTENTION, 1), (f"{ATTENTION}_backward", 3)):
            library.impl(operator, _through_fp32(operator, narrowed), "CPU", with_keyset=True)
    return library
