"""What the tests of models and loops share."""

import torch
import torch.distributed as dist
from torch import nn

from support.training import Stack, batch, same_weights, seeded, sgd, start
from truezero.core.runtime import info_of


def variant(forward, **parts):
    """A builder of a Stack that runs `forward(self, x)`, with an attribute from each builder in `parts`."""

    def build():
        model = type("Variant", (Stack,), {"forward": forward})()
        for name, make in parts.items():
            setattr(model, name, make())
        return model

    return build


def chain(make, depth=2):
    return lambda: nn.Sequential(*(make() for _ in range(depth)))


def fit(model, rank, step, **kwargs):
    torch.manual_seed(1000 * step + rank)
    return (model(batch(rank, step), **kwargs) - 1).square().mean()


def along(path_of):
    return lambda model, rank, step: fit(model, rank, step, path=path_of(rank, step))


def module_of(model):
    return getattr(model, "module", model)


def loop_parity(build, settings, passes, before_step=None, optimizer=sgd, steps=3):
    """`passes(model, rank, step, backward)` is one rank's work in a step, and `before_step(model, step)` follows it.

    It runs with the engine's backward and with torch's, and must give the weights of one process both times.
    """
    ranks, plain = dist.get_world_size(), seeded(build)
    plain_optimizer = optimizer(plain)
    for step in range(steps):
        for rank in range(ranks):
            passes(plain, rank, step, lambda loss, **options: (loss / ranks).backward(**options))
        if before_step:
            before_step(plain, step)
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    for through_engine in (True, False):
        engine = start(seeded(build), settings, optimizer)
        for step in range(steps):
            passes(engine, dist.get_rank(), step, engine.backward if through_engine else torch.Tensor.backward)
            if before_step:
                before_step(engine.module, step)
            engine.step()
        assert settings["zero_optimization"].get("stage3_max_reuse_distance") or not whole_flats(engine)
        same_weights(engine.module, plain)


def whole_flats(model):
    """The names of the units whose partitioned weights are whole on this rank."""
    flats = {info_of(param).flat for param in model.parameters()}
    return sorted(flat.name for flat in flats if flat.buffer and not flat.placement.persistent)


def biggest_tensor_bytes(loss):
    """Of all that the graph of `loss` keeps alive through saved-tensor hooks or by itself."""
    seen, nodes, sizes = set(), [loss.grad_fn], [0]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            for saved in (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")):
                kept = getattr(getattr(saved, "data", None), "tensor", getattr(saved, "data", None))
                sizes += [kept.untyped_storage().nbytes()] if isinstance(kept, torch.Tensor) else []
    return max(sizes)
