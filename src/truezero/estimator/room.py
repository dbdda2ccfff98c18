"""How much of a memory budget is left for activations, before any step has been measured."""

from truezero.config.memory import USABLE_SHARE, parse_amount
from truezero.device_memory import memory_in_use
from truezero.estimator.activations import Trace
from truezero.estimator.estimate import estimate
from truezero.sharding.model import ShardedModel
from truezero.tuning import meter


def room_for_activations(model: ShardedModel) -> int:
    """In bytes. What is in memory now beside the weights, such as a reference model, is taken to stay."""
    assert model.settings.truezero.memory_budget is not None
    device = meter.capacity(model.world)
    asked = parse_amount(model.settings.truezero.memory_budget).in_bytes(device.total)
    state = estimate(model.module, model.settings, model.world.size, Trace())
    others = max(memory_in_use(model.world.device) - state.weights, 0)
    return min(asked, int(USABLE_SHARE * (device.free + device.reserved))) - state.peak - others
