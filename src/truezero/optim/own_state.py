"""What an optimizer keeps beside its own groups and each parameter's state, for saving and loading."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from truezero import log
from truezero.optim.updates import Updater
from truezero.optim.wrapped import family

# Group settings that choose how this process computes an update, not what the update is.
LOCAL_SETTINGS = frozenset({"params", "param_names", "fused", "foreach", "capturable", "differentiable"})


def collect(updater: Updater) -> dict[str, Any]:
    """By path in the family: a wrapped optimizer's groups, and the `state_dict` of a class that defines its own."""
    found = {}
    with updater.state.in_tables({}):
        for path, each in family(updater.optimizer).items():
            has_own = type(each).state_dict is not Optimizer.state_dict
            if path or has_own:
                found[path] = {
                    "sizes": _sizes(each),
                    "groups": [
                        {k: v for k, v in group.items() if k not in LOCAL_SETTINGS} for group in each.param_groups
                    ],
                    "entries": {key: value for key, value in each.state.items() if not isinstance(key, Tensor)},
                    "state_dict": each.state_dict() if has_own else None,
                }
    return _without_functions(found)


def mismatch(updater: Updater, saved: Mapping[str, Any]) -> str | None:
    """Why `restore` cannot take what `collect` saved, if it cannot. Older checkpoints have saved nothing."""
    optimizers = family(updater.optimizer)
    for path in sorted(saved.keys() | (optimizers.keys() - {""})) if saved else ():
        name = f"optimizer.{path}".removesuffix(".")
        if path not in saved or path not in optimizers:
            return f"Only {'the saved run' if path in saved else 'this run'} has an optimizer in {name}."
        if (sizes := _sizes(optimizers[path])) != saved[path]["sizes"]:
            return f"{name} has groups of {sizes} parameters, but was saved with groups of {saved[path]['sizes']}."
    return None


def _sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def restore(updater: Updater, saved: Mapping[str, Any]) -> None:
    """Call this if there is no `mismatch`, after `state.forget()`, and inside `ShardedOptimizer.unguarded()`."""
    for path, each in family(updater.optimizer).items():
        record, groups = saved.get(path), [dict(group) for group in each.param_groups]
        if record is None:
            if path:
                log.warn(f"No settings were saved for the wrapped {type(each).__name__}, so it keeps its present ones.")
            continue
        if record["state_dict"] is not None:
            own = each.state_dict()
            functions = {key: value for key, value in own.items() if callable(value)} if type(own) is dict else {}
            each.load_state_dict(functions | record["state_dict"] if functions else record["state_dict"])
        for group, before, settings in zip(each.param_groups, groups, record["groups"], strict=True):
            group.update(before | settings)
        each.state.update(record["entries"])


def _without_functions(value: Any) -> Any:
    """The script supplies those again when it builds the optimizer."""
    if type(value) is dict:
        return {key: _without_functions(item) for key, item in value.items() if not callable(item)}
    return [_without_functions(item) for item in value] if type(value) is list else value
