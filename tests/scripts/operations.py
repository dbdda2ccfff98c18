"""Finds every in-place method and writing operator of torch, each with arguments that it accepts."""

import faulthandler
import functools
import itertools
import multiprocessing
import os
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import torch

SHAPE = (4, 4)


def values(seed=0):
    """Inside the domain of nearly every function, and well conditioned as a matrix."""
    return torch.rand(SHAPE, generator=torch.Generator().manual_seed(seed)) / 8 + 0.2 + torch.eye(4) / 2


_FORMS = {
    "matrix": lambda: values(1),
    "row": lambda: values(2)[0],
    "mask": lambda: values(3) > 0.26,
    "order": lambda: torch.tensor([2, 0, 3, 1]),
    "orders": lambda: torch.tensor([[2, 0, 3, 1]]).T.expand(4, 4).contiguous(),
    "batch": lambda: torch.stack([values(4), values(5)]),
    "matrices": lambda: [values(1)],
    "index list": lambda: (torch.tensor([2, 0, 3, 1]),),
    "function": lambda: lambda first, *others: first / 2 + sum(others),
}
_METHOD_ARGUMENTS = (
    *([], [0.5], ["matrix"], ["matrix", "matrix"], ["matrix", 0.5], [0.25, 0.5], [1], [0, 1], ["mask", 0.5]),
    *(["mask", "matrix"], [0, "order", "matrix"], [0, "order", 0.5], [0, "orders", "matrix"], ["row", "row"]),
    *(["batch", "batch"], [0, "order", "matrix", "prod"], [0, "orders", "matrix", "sum"], ["index list", "matrix"]),
    *(["order", "row"], [-0.5], [2, 0, 0.5], ["function"], ["matrix", "function"], ["matrix", "matrix", "function"]),
)
_BY_TYPE = {
    "Tensor": ["matrix", "row", "mask", "order", "orders", "batch"],
    "List[Tensor]": ["matrices"],
    "List[Optional[Tensor]]": ["index list"],
    "number": [0.5, 1],
    "float": [0.5],
    "int": [0, 1, 4],
    "bool": [False],
    "str": ["sum", "prod"],
    "List[int]": [[0], [4, 4], [1, 1]],
    "List[number]": [[0.5]],
}
# With made-up arguments their results come from whatever lies behind a tensor, and so differ between ranks.
_READ_OUT_OF_BOUNDS = {"_pdist_backward.out", "_reshape_alias_copy.out"}
# Two calls with the same arguments may give different results, also in one process.
_UNREPEATABLE = {"linalg_lstsq.out", "empty_like.out", "empty_strided.out", "new_empty.out", "new_empty_strided.out"}
_UNREPEATABLE |= {"empty.out", "empty.names_out", "empty_permuted.out"}


def _made(argument):
    return _FORMS[argument]() if isinstance(argument, str) and argument in _FORMS else argument


def apply(operation, target):
    """An operation is plain data: a method's name or an operator's, and its arguments."""
    name, arguments = operation
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if "." not in name:
            return getattr(target, name)(*map(_made, arguments))
        special = {"target": target, "targets": [target]}
        made = {key: special[each] if each in ("target", "targets") else _made(each) for key, each in arguments.items()}
        return functools.reduce(getattr, name.split("."), torch.ops.aten)(**made)


def _works(operation, make=values):
    """Whether it changes a plain tensor's values, to finite ones, alike each time, and leaves its shape."""
    try:
        results = [make(), make()]
        for target in results:
            apply(operation, target)
        first, second = results
        is_sound = first.shape == SHAPE and torch.equal(first, second) and bool((first.abs() < 1e4).all())
        return is_sound and not torch.equal(first, values())
    except Exception:
        return False


def works_on_a_parameter(operation):
    return _works(operation, lambda: torch.nn.Parameter(values()))


def method_names():
    return [name for name in dir(torch.Tensor) if name.endswith("_") and not name.startswith("_")] + [
        f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
    ]


def methods():
    found = (next(filter(_works, ((name, each) for each in _METHOD_ARGUMENTS)), None) for name in method_names())
    return list(filter(None, found))


def _candidates(name, schema):
    written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    choices = {}
    for argument in schema.arguments:
        kind = str(argument.type)
        if argument.name == written[0]:
            choices[argument.name] = ["targets" if kind.startswith("List") else "target"]
        elif not argument.has_default_value():
            inner = _BY_TYPE.get(kind.removeprefix("Optional[").removesuffix("]"), [])
            choices[argument.name] = [None, *inner] if kind.startswith("Optional") else _BY_TYPE.get(kind, [])
    combinations = itertools.islice(itertools.product(*choices.values()), 300)
    return ((name, dict(zip(choices, each, strict=True))) for each in combinations)


def _find(name):
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    schema = functools.reduce(getattr, name.split("."), torch.ops.aten)._schema
    # torch refuses to resize a parameter, as some `out=` operators do on their way.
    return next(filter(works_on_a_parameter, _candidates(name, schema)), None)


def operators():
    """The search runs in a child process, since a kernel that checks nothing may crash on made-up arguments."""
    names = []
    for full in sorted(name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")):
        name = full if "." in full else f"{full}.default"
        schema = functools.reduce(getattr, name.split("."), torch.ops.aten)._schema
        if schema.is_mutable and name not in _READ_OUT_OF_BOUNDS | _UNREPEATABLE:
            names.append(name)
    found, pool = [], None
    for name in names:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            found.append(pool.submit(_find, name).result())
        except BrokenProcessPool:
            pool = None
    if pool:
        pool.shutdown()
    return list(filter(None, found))
