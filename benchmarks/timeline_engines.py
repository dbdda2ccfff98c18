"""The model and the engines of `timeline.py`. Each engine gives a function that takes one optimizer step."""

import warnings
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import truezero


@dataclass(frozen=True)
class Job:
    width: int = 4096
    inner: int = 14336
    depth: int = 32
    ranks: int = 8
    link: float = 350e9  # Bytes a second that one rank sends in a large collective.
    tokens: int = 4096
    stage: int = 3
    accumulation: int = 1
    lora: bool = False
    muon: bool = False
    # qwZ and qgZ.
    zeropp: bool = False
    # How many ranks share each sequence, under a budget.
    sequence: int = 1


def build(job):
    sizes = {
        "hidden_size": job.width,
        "intermediate_size": job.inner,
        "num_hidden_layers": job.depth,
        "vocab_size": 128256,
    }
    heads = {"num_attention_heads": job.width // 128, "num_key_value_heads": 8, "max_position_embeddings": job.tokens}
    with torch.device("sim"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, use_cache=False))
    with warnings.catch_warnings(action="ignore"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model.train()


def loss_of(model, ids):
    return model(input_ids=ids, labels=ids).loss


def floor(model, job, options):
    if "keep" in options:
        model.gradient_checkpointing_disable()
    for p in model.parameters():
        p.data = p.data.bfloat16()
    shard = torch.empty(sum(p.numel() for p in model.parameters() if p.requires_grad) // job.ranks, device="sim")
    shard.grad = torch.empty_like(shard)
    optimizer = torch.optim.AdamW([shard], fused=True)

    def step(ids):
        for _ in range(job.accumulation):
            loss_of(model, ids).backward()
            model.zero_grad()
        optimizer.step()

    return step


def fsdp2(model, job, options):
    for p in model.parameters():
        p.data = p.data if p.requires_grad else p.data.bfloat16()
    mesh = init_device_mesh("sim", (job.ranks,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16 if "bf16" in options else torch.float32)
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=job.stage == 3 and module is not model)
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, fused=True)

    def step(ids):
        for i in range(job.accumulation):
            model.set_reshard_after_backward(job.stage == 3 or i == job.accumulation - 1)
            loss_of(model, ids).backward()
        local = [p.grad.to_local() for p in trainable]
        squares = torch.stack(torch._foreach_norm(local)).square().sum()
        torch.distributed.all_reduce(squares)
        torch._foreach_mul_(local, (1 / squares.sqrt()).clamp(max=1))
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(model, job, options):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": job.accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": job.stage},
    }
    if "bf16" in options:
        config["communication_data_type"] = "bf16"
    if "auto" in options:
        config["truezero"] = {"memory_budget": "72GB", "sequence_parallel": job.sequence}
    if "compact" in options:
        config["truezero"] = config.get("truezero", {}) | {"remove_padding": True, "share_prefixes": True}
    if job.zeropp:
        config["zero_optimization"] |= {"zero_quantized_weights": True, "zero_quantized_gradients": True}
    if job.muon:
        config["optimizer"] = {"type": "Muon"}
    optimizer = None if job.muon else torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    engine = truezero.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(ids):
        for _ in range(job.accumulation):
            engine.backward(loss_of(engine, ids))
            engine.step()

    return step


ENGINES = {"floor": floor, "fsdp2": fsdp2, "truezero": ours}
