"""With spread experts, every stage, placement and optimizer gives the numbers of one process."""

import pytest
import torch
import torch.distributed as dist

import truezero
from support.expert_lora import with_lora
from support.experts import experts_of, mixture, next_token, spread, tokens_travelling
from support.language import equals_one_process
from support.pool import pooled
from support.training import adamw, close, masters, parity, seeded, start, train, train_plain
from truezero.core.runtime import info_of
from truezero.optim.muon import Muon

slow = pytest.mark.slow
CPU = {"device": "cpu"}
QWEN = mixture()
LAYOUTS = {
    "stage 3 over 2": spread(2, 3, accumulation=2, clip=0.5),
    "stage 0 over 2": spread(2, 0, accumulation=2, clip=0.5),
    "stage 0 over 4": spread(4, 0, clip=0.5),
    "stage 1 over 2": spread(2, 1, accumulation=2, clip=0.5),
    "stage 2 over 4": spread(4, 2, accumulation=2),
    "stage 3 over 4": spread(4, 3, stage3_max_reuse_distance=10**9, stage3_param_persistence_threshold=10**5),
    "mics": spread(2, 3, clip=0.5, mics_shard_size=2),
    "hpz": spread(2, 3, zero_hpz_partition_size=2),
    "stage 2 offloaded": spread(2, 2, accumulation=2, clip=0.5, offload_optimizer=CPU),
    "stage 3 offloaded": spread(4, 3, clip=0.5, offload_optimizer=CPU, offload_param=CPU),
    "budget": spread(2, 3, accumulation=2, ours={"memory_budget": "20GB"}),
    "small waves": spread(4, 3, ours={"tiled_mlp": 9}),
}


def quick(names, *chosen):
    return [name if name in chosen else pytest.param(name, marks=slow) for name in names]


@pytest.mark.parametrize("name", quick(LAYOUTS, "stage 3 over 2", "stage 0 over 2"))
@pooled(ranks=4)
def test_equals_one_process(name):
    with tokens_travelling():
        parity(QWEN, LAYOUTS[name], next_token, steps=5 if name == "budget" else 2)


@slow
@pooled(ranks=4)
def test_offloaded_to_disk(tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    parity(QWEN, spread(2, offload_optimizer=disk, offload_param=disk), next_token, adamw, steps=2)


@slow
@pooled(ranks=3)
def test_three_ranks_and_sizes_that_nothing_aligns_with():
    parity(mixture(num_experts=6, moe_intermediate_size=7, experts_implementation="eager"), spread(3), next_token)


@pytest.mark.parametrize("stage", [2, pytest.param(0, marks=slow)])
@pooled(ranks=4)
def test_gradients_and_their_norm_are_divided_by_the_ranks_and_count_each_expert_once(stage):
    engine, plain = start(seeded(QWEN), spread(2, stage, clip=1e6)), seeded(QWEN)
    engine.backward(next_token(engine, dist.get_rank(), 0))
    train_plain(plain, None, [0], lambda *args: 2 * next_token(*args), accumulation=2)
    for param, want in zip(engine.module.parameters(), plain.parameters(), strict=True):
        close(param.grad.clone(), want.grad)
    assert plain.model.layers[0].mlp.gate.weight.grad.any()  # The router is not cut off from the loss.
    engine.step()
    close(engine.get_global_grad_norm(), torch.nn.utils.get_total_norm([p.grad for p in plain.parameters()]).item())


@pooled(ranks=4)
def test_a_rank_owns_parts_of_its_own_experts_only_and_never_gathers_the_others():
    engine = start(seeded(QWEN), spread(2, stage3_max_reuse_distance=10**9))
    train(engine, range(1), next_token)
    for param in experts_of(engine.module).parameters():
        info, half = info_of(param), param.numel() // 2
        own = info.piece.in_tensor
        assert param.shape[0] == 8 and info.flat.buffer is None
        assert not info.piece.numel or own.start // half == (own.stop - 1) // half == dist.get_rank() % 2


@slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stage", [3, 1])
@pooled(ranks=4)
def test_lora_on_the_experts_with_checkpointing(stage, reentrant):
    with tokens_travelling():
        parity(with_lora(mixture(reentrant=reentrant)), spread(2, stage, 2, clip=0.5), next_token, steps=2)


@slow
@pooled(ranks=4)
def test_lora_on_transposed_square_experts_with_one_expert_on_each_rank():
    build = mixture("gpt_oss", num_local_experts=4, intermediate_size=32, sliding_window=5)
    parity(with_lora(build), spread(4), next_token, steps=2)


@slow
@pytest.mark.parametrize("size", [1, 2])
@pooled(ranks=4)
def test_lora_on_the_experts_with_tiles(size):
    parity(with_lora(QWEN), spread(size, ours={"tiled_mlp": 9}), next_token, steps=2)


OPTIMIZERS = {
    "muon": lambda model: Muon([param for param in model.parameters() if param.ndim > 1], lr=1e-3),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters(), lr=1e-2),
}


@slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("stage", [0, 3])
@pooled(ranks=4)
def test_optimizers_that_need_whole_tensors(stage, name):
    engine, plain = start(seeded(QWEN), spread(2, stage), OPTIMIZERS[name]), seeded(QWEN)
    before = seeded(QWEN).state_dict()
    train(engine, range(2), next_token)
    train_plain(plain, OPTIMIZERS[name](plain), range(2), next_token)
    for key, got in masters(engine.module).items():
        want = plain.get_parameter(key)
        # Muon orthogonalises in bf16.
        assert (got - want).norm() <= (0.05 if name == "muon" else 1e-3) * (want - before[key]).norm(), key


@slow
@pytest.mark.parametrize("precision", ["bf16", "fp16", "autocast", "zero++"])
@pooled(ranks=4)
def test_16_bit_gradients_are_as_close_to_fp32_as_those_of_gathered_experts(precision):
    build = mixture(num_experts=4, num_experts_per_tok=4, experts_implementation="eager")  # No choice can flip.
    plain, errors = seeded(build), []
    train_plain(plain, None, [0], next_token, accumulation=2)
    for size in (1, 2):
        zero = {"zero_quantized_weights": True, "zero_quantized_gradients": True} if precision == "zero++" else {}
        settings = spread(size, 3, 2, precision=precision if precision.endswith("16") else None, **zero)
        if precision == "autocast":
            settings["torch_autocast"] = {"enabled": True, "dtype": "bfloat16"}
        engine = start(seeded(build), settings)
        engine.backward(next_token(engine, dist.get_rank(), 0))
        got = truezero.utils.safe_get_full_grad(experts_of(engine.module).down_proj)
        errors.append((got - experts_of(plain).down_proj.grad).norm() / experts_of(plain).down_proj.grad.norm())
    assert errors[1] < min(1.5 * errors[0], 0.2)


@pytest.mark.parametrize(("size", "stage"), [(4, 3), pytest.param(2, 1, marks=slow)])
@pooled(ranks=4)
def test_the_auxiliary_loss_with_accumulation_and_split_sequences(size, stage):
    build = mixture(reentrant=False, output_router_logits=True, router_aux_loss_coef=0.5)
    with tokens_travelling():
        ours = {"sequence_parallel": 2, "chunked_loss": 9, "tiled_mlp": 9, "offload_activations": True}
        equals_one_process(build, spread(size, stage, 2, clip=0.5, ours=ours), "left padded", length=23)


@slow
@pytest.mark.parametrize(
    ("how", "reentrant"), [("blocks", None), ("blocks", False), ("blocks", True), ("split", False), ("whole", False)]
)
@pooled(ranks=2)
def test_compiled(how, reentrant):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def prepare(engine):
        engine.compile(backend, fullgraph=True) if how != "whole" else engine.module.compile(backend=backend)

    torch._dynamo.reset()
    with tokens_travelling():
        ours = {"sequence_parallel": 2, "tiled_mlp": 9} if how == "split" else {}
        equals_one_process(mixture(reentrant=reentrant), spread(2, 3, clip=0.5, ours=ours), prepare=prepare)
    assert how == "whole" or any("scaled_dot_product_attention" in graph.code for graph in graphs)
