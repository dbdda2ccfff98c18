"""Flash attention 2 as torch calls it on CUDA: its checks, its temporaries and its cost.

`varlen_attn` reaches these kernels on any simulated device. `scaled_dot_product_attention` does on a hollow one, and
otherwise takes torch's own path of matrix products.
"""

import functools
import itertools

import torch

from simulator.kernels import aten

# The speed of attention, as a share of a large matrix product's. benchmarks/published_runs.py has the evidence.
SHARE = 1 / 3


@functools.cache
def register():
    """The cache keeps the returned library alive. Its kernels would go with it."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "PrivateUse1")
    library.impl("_flash_attention_backward", _backward, "PrivateUse1")
    return library


def replace_sdpa():
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        register().impl("scaled_dot_product_attention", _sdpa, key)


def _sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """With a mask, CUDA has other kernels, which skip no pair. They cost what flash attention would for all pairs."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    sizes = query.shape[1], key.shape[1]
    output = aten._flash_attention_forward(query, key, value, None, None, *sizes, dropout_p, is_causal, False)[0]
    return output.transpose(1, 2)


def _forward(query, key, value, starts_q, starts_k, max_q, max_k, dropout, is_causal, debug, *, scale=None, **options):
    _check(query, key, value, starts_q, starts_k)
    window = _window(is_causal, **options)
    output = query.new_empty(query.shape)
    logsumexp = query.new_empty((*query.shape[:-3], query.shape[-2], query.shape[-3]), dtype=torch.float32)
    q, k, v, *starts = _access([query, key, value, starts_q, starts_k], writes=False)
    results = _access([output, logsumexp], writes=True)
    if torch.ops.sim.is_hollow():
        torch.ops.sim.compute(2 * _product_flops(query, starts_q, starts_k, max_q, max_k, window) / SHARE)
    else:
        assert not dropout, "The simulator's flash attention has no dropout."
        for rows, columns, weights, sums in _probabilities(q, k, starts, max_q, max_k, window, scale):
            results[0][rows] = torch.einsum("hqk,khd->qhd", weights, _for_each_head(v[columns], q))
            results[1][:, rows] = sums
    return output, logsumexp, *(query.new_empty(0, dtype=torch.int64) for _ in range(3))


def _backward(gradient, query, key, value, output, logsumexp, starts_q, starts_k, max_q, max_k, *rest, **options):
    scale, gradient = options.pop("scale", None), gradient.contiguous()
    window = _window(rest[1], **options)
    results = [torch.empty_like(tensor) for tensor in (query, key, value)]
    temporaries = _temporaries(query, key, starts_q)
    do, q, k, v, _, *starts = _access([gradient, query, key, value, output, starts_q, starts_k], writes=False)
    dq, dk, dv = _access(results + temporaries, writes=True)[:3]
    if torch.ops.sim.is_hollow():
        torch.ops.sim.compute(5 * _product_flops(query, starts_q, starts_k, max_q, max_k, window) / SHARE)
        return tuple(results)
    for rows, columns, weights, _ in _probabilities(q, k, starts, max_q, max_k, window, scale):
        upstream = do[rows].float()
        scores = torch.einsum("qhd,khd->hqk", upstream, _for_each_head(v[columns], q))
        scores = weights * (scores - (weights * scores).sum(-1, keepdim=True)) * _scale(q, scale)
        dq[rows] = torch.einsum("hqk,khd->qhd", scores, _for_each_head(k[columns], q))
        for result, left, right in ((dk, scores, q[rows].float()), (dv, weights, upstream)):
            result[columns] = torch.einsum("hqk,qhd->khd", left, right).unflatten(1, (k.shape[1], -1)).sum(2)
    return tuple(results)


def _temporaries(query, key, starts):
    """What backward holds beside its results: row sums and dq in fp32, and dk and dv for every query head."""
    heads, width = query.shape[-2:]
    rows = len(query) * -(-query.shape[1] // 128) * 128 if starts is None else len(query) + 128 * (len(starts) - 1)
    in_fp32 = [query.new_empty(rows, heads, size, dtype=torch.float32) for size in (1, -(-width // 32) * 32)]
    return in_fp32 + [key.new_empty(*key.shape[:-2], heads, width) for _ in range(2 * (key.shape[-2] != heads))]


def _check(query, key, value, starts_q, starts_k):
    if starts_q is None:  # From `_sdpa`, for which CUDA has kernels in every type.
        return
    rules = {
        "fp16 or bf16": query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16),
        "int32 offsets": starts_q.dtype == starts_k.dtype == torch.int32,
        "contiguous offsets of one length": starts_q.is_contiguous() and starts_q.shape == starts_k.shape,
        "contiguous heads": query.stride(-1) == key.stride(-1) == value.stride(-1) == 1,
        "heads of a multiple of 8, up to 256": query.shape[-1] % 8 == 0 and query.shape[-1] <= 256,
        "keys and values of one shape": key.shape == value.shape,
    }
    for rule, holds in rules.items():
        if not holds:
            raise RuntimeError(f"FlashAttention only supports {rule}")


def _access(tensors, writes):
    return [None if tensor is None else torch.ops.sim.access(tensor, writes, "attention") for tensor in tensors]


def _window(is_causal, window_size_left=None, window_size_right=None, **others):
    """How many keys a query sees before and after its own place."""
    assert all(value is None for value in others.values()), f"The simulator's flash attention lacks one of {others}."
    left, right = (1 << 40 if size is None or size < 0 else size for size in (window_size_left, window_size_right))
    return left, 0 if is_causal else right


def _product_flops(query, starts_q, starts_k, max_q, max_k, window):
    """The FLOPs of one matrix product over the visible pairs. Forward has two such products, and backward five.

    Offsets are known only if the host uploaded them. Otherwise every sequence is taken to be the longest.
    """
    known = [] if starts_q is None else [torch.ops.sim.uploaded(starts) for starts in (starts_q, starts_k)]
    if known and all(starts is not None for starts in known):
        lengths = zip(*(starts.diff().tolist() for starts in known), strict=True)
        pairs = sum(_visible_pairs(queries, keys, window) for queries, keys in lengths)
    else:
        pairs = query.shape[:-2].numel() / max(max_q, 1) * _visible_pairs(max_q, max_k, window)
    return 2 * pairs * query.shape[-2:].numel()


def _visible_pairs(queries, keys, window):
    def corner(side):
        """The area of the rectangle's part that a diagonal cuts off, `side` from the corner."""
        return (max(side, 0) ** 2 - max(side - queries, 0) ** 2 - max(side - keys, 0) ** 2) / 2

    return queries * keys - corner(keys - window[0]) - corner(queries - window[1])


def _probabilities(query, key, starts, max_q, max_k, window, scale):
    """For each sequence: its queries, its keys, the softmax and its logsumexp. The last query is at the last key."""
    spans = [itertools.starmap(slice, itertools.pairwise(offsets.tolist())) for offsets in starts]
    for rows, columns in zip(*spans, strict=True):
        queries, keys = rows.stop - rows.start, columns.stop - columns.start
        assert queries <= max_q and keys <= max_k, "CUDA would leave the rest of a longer sequence unwritten."
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), _for_each_head(key[columns], query))
        scores = (scores * _scale(query, scale)).masked_fill((ahead < -window[0]) | (ahead > window[1]), -torch.inf)
        sums = scores.logsumexp(-1)
        sums = sums.masked_fill(sums.isneginf(), torch.inf)  # A query that sees no key gives zeros.
        yield rows, columns, (scores - sums[..., None]).exp(), sums


def _for_each_head(shared, query):
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], dim=1)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale
