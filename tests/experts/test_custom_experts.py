"""Experts with code and state of the script's own give the numbers of one process, whether or not tokens can travel."""

import types

import pytest
import torch
import torch.distributed as dist

import truezero
from support.experts import experts_of, mixture, next_token, reasons_for_gathering, spread, tokens_travelling
from support.pool import pooled
from support.training import close, parity, seeded, start
from truezero.utils import safe_get_full_grad

slow = pytest.mark.slow
QWEN = mixture(num_hidden_layers=1)


def scaled_by(factor_of, prepare=lambda experts: None):
    """Builds a model whose experts multiply the routing weights by `factor_of(experts, chosen)`."""

    def forward(self, hidden, chosen, routing):
        return type(self).forward(self, hidden, chosen, routing * factor_of(self, chosen))

    def build():
        experts = experts_of(model := QWEN())
        experts.forward = types.MethodType(forward, experts)
        prepare(experts)
        return model

    return build


def counting(experts, chosen):
    experts.calls += 1
    return experts.calls


GATHERED = {
    "table in the config": (
        "scales, which has an entry for each expert",
        lambda experts, chosen: torch.tensor(experts.config.scales)[chosen],
        lambda experts: setattr(experts.config, "scales", [at / 4 for at in range(8)]),
    ),
    "buffer": (
        "scales, which has an entry for each expert",
        lambda experts, chosen: experts.scales[chosen],
        lambda experts: experts.register_buffer("scales", torch.arange(8) / 4),
    ),
}


@pytest.mark.parametrize("kind", ["table in the config", pytest.param("buffer", marks=slow)])
@pooled(ranks=2)
def test_a_table_by_expert_is_read_at_the_right_entries(kind):
    reason, factor_of, prepare = GATHERED[kind]
    with reasons_for_gathering() as reasons:
        parity(scaled_by(factor_of, prepare), spread(2), next_token, steps=1)
    assert reason in reasons[0]


@pooled(ranks=2)
def test_a_list_in_the_config_that_the_experts_do_not_read_is_no_obstacle():
    with tokens_travelling():
        parity(
            scaled_by(lambda *_: 2, lambda each: setattr(each.config, "other", [0] * 8)), spread(2), next_token, steps=1
        )


class Decaying(torch.autograd.Function):
    """Its backward adds a decay, once in each call."""

    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.new_ones(())

    @staticmethod
    def backward(ctx, gradient):
        return 0.1 * ctx.saved_tensors[0]


@pooled(ranks=2)
def test_experts_that_add_a_gradient_to_their_weights():
    build = scaled_by(lambda experts, _: Decaying.apply(experts.down_proj))
    engine, plain = start(seeded(build), spread(2)), seeded(build)
    with reasons_for_gathering() as reasons:
        engine.backward(next_token(engine, 0, 0))
    next_token(plain, 0, 0).backward()
    close(safe_get_full_grad(experts_of(engine.module).down_proj), experts_of(plain).down_proj.grad)
    assert "add a gradient in their own backward" in reasons[0]


@pooled(ranks=2)
def test_experts_that_count_their_calls():
    build = scaled_by(counting, lambda experts: setattr(experts, "calls", 0))
    engine, plain = start(seeded(build), spread(2)), seeded(build)
    for step in range(2):
        close(next_token(engine, dist.get_rank(), step), next_token(plain, dist.get_rank(), step))


@pooled(ranks=2)
def test_dropout_inside_the_experts():
    def build():
        experts_of(model := QWEN()).act_fn = torch.nn.Dropout(0.5)
        return model

    engine, plain = start(seeded(build), spread(2)), seeded(build)
    with reasons_for_gathering() as reasons:
        close(*(seeded(lambda model=model: next_token(model, 0, 0)) for model in (engine, plain)))
    assert "draw random numbers" in reasons[0]


@pytest.mark.parametrize("where", ["dict", pytest.param("config", marks=slow), pytest.param("tensor", marks=slow)])
@pooled(ranks=2)
def test_owners_use_the_value_that_the_caller_had_in_forward(where):
    def assign(experts, value):
        experts.options["gain"] = value if where == "dict" else 1.0
        experts.config.gain = value if where == "config" else 1.0
        experts.gain = torch.tensor(value if where == "tensor" else 1.0)

    def loss_of(model, rank, step):
        assign(experts_of(model), 1.0 + rank * step)
        loss = next_token(model, rank, step)
        assign(experts_of(model), 7.0)
        return loss

    def prepare(experts):
        experts.options = {}
        assign(experts, 1.0)

    build = scaled_by(lambda experts, _: experts.options["gain"] * experts.config.gain * experts.gain, prepare)
    parity(build, spread(2), loss_of, steps=2)


@pooled(ranks=2)
def test_a_global_hook_sees_only_its_own_ranks_tokens():
    def loss_of(model, rank, step):
        def scale(module, args, output):
            return output * (1 + rank) if module is experts_of(model).act_fn else None

        if rank == 0:  # So it serves a rank that has a hook, and the other way round.
            return next_token(model, rank, step)
        with torch.nn.modules.module.register_module_forward_hook(scale):
            return next_token(model, rank, step)

    parity(QWEN, spread(2), loss_of, steps=1)


@pooled(ranks=2)
def test_a_hook_declared_tokenwise_runs_on_the_owners_also_after_it_is_removed():
    def loss_of(model, rank, step):
        with experts_of(model).act_fn.register_forward_hook(truezero.tokenwise(lambda module, args, out: 3 * out)):
            return next_token(model, rank, step)

    with tokens_travelling():
        parity(QWEN, spread(2), loss_of, steps=1)
