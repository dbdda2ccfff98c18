"""What RL frameworks do with several engines that share their devices with an inference server."""

import gc

import torch
import torch.distributed as dist

from device.cases import case, device, variants
from support.training import Stack, adamw, close, config, masters, seeded, squared, start, train
from truezero.compat.deepspeed.offload_states import get_state_devices
from truezero.zero import GatheredParameters, ZeroParamStatus


def allocated():
    gc.collect()
    return 0 if device().type == "cpu" else torch.accelerator.memory_allocated()


def by_offload_states(engine, to):
    if to == "cpu":
        engine.optimizer.offload_states(non_blocking=True), engine.empty_partition_cache()
    else:
        engine.optimizer.reload_states()


def by_rebinding(engine, to):
    moments = (value for state in engine.optimizer.state.values() for value in state.values() if value.ndim)
    for tensor in (*(getattr(param, "ds_tensor", param) for param in engine.parameters()), *moments):
        tensor.data = tensor.data.to(to)


MOVES = {"offload_states": by_offload_states, "rebinding": by_rebinding}


def run(settings, move, width):
    """The masters after three steps, and the largest share of its memory that the engine kept asleep."""
    before, kept = allocated(), 0
    engine = start(seeded(lambda: Stack(width)), settings, adamw)
    for step in range(3):
        train(engine, [step])
        with torch.no_grad():
            squared(engine, 0, 0)  # Leaves weights gathered for reuse.
        if move and step < 2:
            awake = allocated() - before
            move(engine, "cpu")
            kept = max(kept, (allocated() - before) / max(awake, 1))
            assert get_state_devices(engine, "optim_states") <= {torch.device("cpu")}
            move(engine, device())
            assert get_state_devices(engine, "hp_params") == {device()}
    return {name: values.cpu() for name, values in masters(engine.module).items()}, kept


@variants("move", {name: name for name in MOVES})
@case(delayed=False)
def test_a_sleeping_engine_holds_under_one_percent_and_goes_on_bit_for_bit(move):
    settings = config(3, precision="bf16", stage3_max_reuse_distance=10**9)
    (want, _), (got, kept) = run(settings, None, 256), run(settings, MOVES[move], 256)
    close(got, want, 0)
    assert kept < 0.01, kept


@case(delayed=False)
def test_weights_that_were_rebound_to_the_host_below_stage_3_come_back():
    settings = config(2, precision="bf16")
    close(run(settings, by_rebinding, 11)[0], run(settings, None, 11)[0], 0)


def gathered(params):
    return GatheredParameters([param for param in params if param.ds_status == ZeroParamStatus.NOT_AVAILABLE])


@case
def test_actor_critic_reference_and_average_in_one_process():
    def policy_loss(models, rank, step):
        with torch.no_grad():
            baseline = squared(models["reference"], rank, step) + squared(models["critic"], rank, step)
        return (squared(models["actor"], rank, step) - baseline).square() / 9, squared(models["critic"], rank, step)

    def descent(model):
        return torch.optim.SGD(model.parameters(), lr=0.05)

    seeds, trained = {"actor": 0, "critic": 1, "reference": 0, "average": 0}, ("actor", "critic")
    plain = {name: seeded(Stack, seed).to(device()) for name, seed in seeds.items()}
    engines = {
        name: start(seeded(Stack, seed), config(3), descent if name in trained else None)
        for name, seed in seeds.items()
    }
    ranks, server = dist.get_world_size(), {}
    for step in range(2):
        for name, loss in zip(trained, policy_loss(engines, dist.get_rank(), step), strict=True):
            engines[name].backward(loss), engines[name].step()
        sum(sum(policy_loss(plain, rank, step)) / ranks for rank in range(ranks)).backward()
        for name in trained:
            descent(plain[name]).step(), plain[name].zero_grad()
        for models in (engines, plain):
            for slow, fast in zip(models["average"].parameters(), models["actor"].parameters(), strict=True):
                with gathered([slow, fast] if models is engines else []):
                    slow.data.copy_(0.5 * slow.data + 0.5 * fast.data)
        for name, param in engines["actor"].module.named_parameters():
            with gathered([param]):
                server[name] = param.data.clone() if dist.get_rank() == 0 else None
        engines["actor"].optimizer.parameter_offload.setup_zero_stage3_hooks()
        engines["critic"].optimizer.offload_states(include=["optim_states", "hp_params", "lp_grads"])
        engines["critic"].empty_partition_cache(), engines["critic"].reload_states()
    saved = engines["average"]._consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        close(server, plain["actor"].state_dict())
        close(saved, {name: values.cpu() for name, values in plain["average"].state_dict().items()})
        assert engines["average"].module.state_dict().keys() == saved.keys()
    dist.barrier()
