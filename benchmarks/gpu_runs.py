"""The runs of `gpu_check.py`. Each takes its name and a `Machine`, has a process of its own, and gives its figures."""

import contextlib
import copy
import functools
import random
from unittest import mock

import cost_model
import padded_jobs
import torch
import transformers
from gpu_training import PCIE, RANKS, add_lora, engine_step, measure, own_loss, train
from torch._dynamo.utils import counters
from torch.nn.utils.rnn import pad_sequence
from transformers import MistralConfig, Qwen3MoeConfig

import truezero
from truezero import initialize
from truezero.transforms.balance.planner import Costs, Row, plan_rows
from truezero.transforms.tokens import kernels


def node(name, machine):
    machine.open_group(RANKS)
    model = machine.model("Llama 3.1 8B")
    lengths = [64 * length for length in random.Random(0).choices(range(22, 33), k=15)]
    return train(name, model, machine.batches(model, 4, lengths), machine)


def post_training(job, longest, has_lora, name, machine):
    """Each step is that of the rank with the most real tokens among eight, or with `+balanced` of the busiest host."""
    machine.open_group(RANKS)
    model, is_flat = machine.model("Llama 3.1 8B"), name.endswith("+flat")
    if has_lora:
        add_lora(model, machine.device)
    if is_flat:
        use_varlen_attention(model)
    steps = [[machine.padded(job, model, longest, (step, rank)) for rank in range(RANKS)] for step in range(6)]
    if is_balanced := name.endswith("+balanced"):
        batches = [hosted_rows(ranks, model.config.hidden_size) for ranks in steps]
    else:
        batches = [max(ranks, key=lambda batch: int(batch["attention_mask"].sum())) for ranks in steps]
    scored = padded_jobs.JobLoss(model, "sft" if is_balanced else job, is_flat)  # Hosted rows are not in pairs.
    figures = train(name, scored, batches, machine, lambda engine, batch: engine(**batch)["loss"])
    return figures | {"weights": name} if is_balanced else figures


def hosted_rows(batches, width):
    """The rows that the planner of `balance_tokens` gives the busiest rank, as one batch."""
    arrays = [[batch[name].cpu().numpy() for name in ("input_ids", "attention_mask")] for batch in batches]
    rows = [[Row(int(real.argmax()), ids[real != 0]) for ids, real in zip(*each, strict=True)] for each in arrays]
    plan = plan_rows(rows, Costs(12 * width, shares_prefixes=True), [0] * RANKS)
    busiest = plan.loads.index(max(plan.loads))
    guests = [(rank, row) for rank, hosts in enumerate(plan.hosts) for row, host in enumerate(hosts) if host == busiest]
    fills = {"input_ids": 0, "attention_mask": 0, "labels": padded_jobs.NO_LABEL}
    return {
        name: pad_sequence([batches[rank][name][row] for rank, row in guests], batch_first=True, padding_value=fill)
        for name, fill in fills.items()
    }


sft = functools.partial(post_training, "sft", 4096, False)
dpo = functools.partial(post_training, "dpo", 1024, True)
grpo = functools.partial(post_training, "grpo", 4096, True)


def use_varlen_attention(model):
    """For rows that are laid end to end, as with trl's `padding_free`. sdpa would pay for the whole row's square."""

    def add_bounds(decoder, args, kwargs):
        positions = kwargs["position_ids"][0]
        bounds = torch.nn.functional.pad((positions == 0).nonzero()[:, 0], (0, 1), value=len(positions)).int()
        return args, kwargs | {"cu_seq_lens_q": bounds, "max_length_q": int(positions.max()) + 1}

    def attend(module, query, key, value, mask, *, cu_seq_lens_q, max_length_q, scaling, **kwargs):
        longest = query.new_empty(max_length_q, 0)
        segments = kernels.Segments([], [], None, cu_seq_lens_q, cu_seq_lens_q, longest)
        return kernels.attend_causally(sdpa, segments, 0, module, query, key, value, scaling=scaling), None

    sdpa = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register("varlen", attend)
    model.config._attn_implementation = "varlen"
    model.get_decoder().register_forward_pre_hook(add_bounds, with_kwargs=True)


def varlen(name, machine):
    """With shared prompts and no padding, each gradient must be about as near to fp32's as the padded batch's is."""
    machine.open_group()
    window = (8 if machine.is_dry else 200) if name == "window" else None
    model = machine.model("TinyLlama 1.1B", MistralConfig, num_hidden_layers=2, sliding_window=window)
    first, second = (machine.padded("grpo", model, 1024, seed) for seed in range(2))
    exact, padded = copy.deepcopy(model).float(), copy.deepcopy(model)
    for plain in (exact, padded):
        own_loss(plain, second).backward()

    compact = {"remove_padding": True, "share_prefixes": True}
    config = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}, "truezero": compact}
    engine = initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0), config=config)[0]
    if name == "compiled":
        engine.compile("aot_eager" if machine.is_dry else "inductor")
    engine_step(engine, own_loss)(first)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.backward(own_loss(engine, second))
    kernel = "truezero::cpu_varlen" if machine.is_dry else "torch_attn::_varlen_attn"
    assert kernel in {event.name for event in profile.events()}, f"{kernel} was not called"

    errors = []
    for (path, ours), theirs, want in zip(
        model.named_parameters(), padded.parameters(), exact.parameters(), strict=True
    ):
        gradients = truezero.utils.safe_get_full_grad(ours), theirs.grad
        errors.append([float((each - want.grad).norm() / want.grad.norm()) for each in gradients])
        assert errors[-1][0] < 3 * errors[-1][1] + 0.005, f"{path}: the errors compact and padded are {errors[-1]}"
    worst = map(max, zip(*errors, strict=True))
    return dict(zip(("compact_error", "padded_error"), worst, strict=True)) | machine.messages()


def experts(name, machine):
    """The mirror has no other ranks' experts to ask. So the results are not one process's, and the proof is off."""
    from truezero.distributed.group import Group

    machine.open_group(RANKS)
    shape = {"num_experts": 16, "moe_intermediate_size": 16} if machine.is_dry else {"head_dim": 128}
    model = machine.model("half of Qwen3-30B-A3B", Qwen3MoeConfig, **shape)
    with (
        mock.patch("truezero.transforms.base.proof.Proof.check"),
        mock.patch.object(Group, "all_to_all", Group.all_to_all_with_own),  # The mirror sends a rank's own part back.
    ):
        return train(name, model, machine.batches(model, 1, [4096] * 5), machine)


def long_sequence(name, machine):
    machine.open_group(RANKS)
    model = machine.model("Llama 3.1 8B")
    return train(name, model, machine.batches(model, 1, [65536] * 2), machine, timed=1)


def transport(name, machine):
    machine.open_group(RANKS, PCIE)
    model = machine.model("Llama 3.1 8B")
    toys = mock.patch.multiple(
        "truezero.features.memory.gradient_dtype", _FEWEST_ELEMENTS=0, _WORTHWHILE=0, _PEER_BYTES=0
    )
    with toys if machine.is_dry else contextlib.nullcontext():
        figures = train(name, model, machine.batches(model, 1, [4096] * 4), machine, timed=2)
    assert name != "truezero" or "travel in 16 bits" in str(figures["log"]), "the gradients still travel in fp32"
    return figures


def single_rank(name, machine):
    machine.open_group()
    model = machine.model("TinyLlama 1.1B", checkpointing=False)
    return train(name, model, machine.batches(model, 4, [2048] * 8), machine)


def compiled_lora(name, machine):
    machine.open_group()
    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3 if machine.is_dry else 1e-4}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    with truezero.zero.Init(config_dict_or_path=config):
        model = machine.model("Llama 2 7B")
    add_lora(model, machine.device, dropout=0.05)
    adapters = {path: param for path, param in model.named_parameters() if path.endswith("up.weight")}
    for param in adapters.values():
        torch.nn.init.zeros_(param)
    engine = initialize(model=model, config=config)[0]
    (batch,) = machine.batches(model, 1, [2048])
    with torch.no_grad():
        eager = own_loss(engine, batch).item()
    engine.compile("aot_eager" if machine.is_dry else "inductor")
    figures = measure(engine_step(engine, own_loss), [batch] * 10, machine)
    first, *_, last = figures["losses"]
    untrained = [path for path, param in adapters.items() if not truezero.utils.safe_get_full_fp32_param(param).any()]
    graphs, breaks = counters["stats"]["unique_graphs"], dict(counters["graph_break"])
    assert abs(first - eager) < 0.01 * eager, f"the compiled loss is {first}, and the eager one {eager}"
    assert last < first, f"the loss did not fall: {figures['losses']}"
    assert not untrained, f"{untrained[0]} was never updated"
    assert graphs and not breaks, f"{graphs} graphs, with the breaks {breaks}"
    return figures


def qlora(name, machine):
    machine.open_group()
    model = machine.quantized("Llama 3.1 8B")
    return train(name, model, machine.batches(model, 1, [2048] * 6), machine)


def large_qlora(name, machine):
    """The model is built whole, since a mirror cannot regroup shards. Memory counts from the first step on."""
    machine.open_group(2)
    model = machine.quantized("Llama 2 70B")
    figures = train(name, model, machine.batches(model, 1, [2048] * 4), machine, timed=2)
    # A tenth is for the context and NCCL. On a smaller card the job has shrunk, and the figure proves nothing.
    assert machine.share < 1 or figures["reserved_gb"] < 0.9 * 40, f"it reserves {figures['reserved_gb']:.1f} GB"
    return figures


def costs(name, machine):
    return cost_model.measure(machine.device)
