"""What CUDA has and a new back end lacks: `p.data = x` across devices, convolutions, histc and recurrent layers."""

import functools

import torch
import torch._decomp
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


@functools.cache
def register():
    """The cache keeps the returned library alive. Its kernels would go with it."""
    library = torch.library.Library("aten", "IMPL")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
    library.impl("convolution_overrideable", functools.partial(_on_host, aten.convolution), "PrivateUse1")
    library.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    library.impl("histc", functools.partial(_on_host, _histc), "PrivateUse1")
    for recurrent in (aten.lstm.input, aten.gru.input):
        library.impl(recurrent, torch._decomp.decomposition_table[recurrent], "AutogradPrivateUse1")
    return library


def _can_share_data(one, other):
    return one.layout == other.layout and one.is_meta == other.is_meta


def _on_host(operator, *args):
    """Run the CPU's `operator` as one kernel of the device, with no copy that the host would wait for."""
    read = [torch.ops.sim.access(arg, False, "kernel") if torch.is_tensor(arg) else arg for arg in args]
    return tree_map_only(torch.Tensor, _as_result, operator(*read))


def _as_result(values):
    result = torch.empty_like(values, device="sim")
    torch.ops.sim.access(result, True, "kernel").copy_(values)
    return result


def _convolution_backward(gradient, x, weight, *rest):
    return _on_host(aten.convolution_backward, gradient, x, weight, [gradient.shape[1]], *rest)


def _histc(x, *args):
    """CUDA counts integers too, which the CPU refuses."""
    return aten.histc(x.double(), *args).to(x.dtype)
