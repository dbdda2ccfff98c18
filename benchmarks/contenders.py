"""The workloads and the engines that `compare.py` times. Each engine is a function that returns `step(batches)`."""

import importlib
from dataclasses import dataclass
from pydoc_data.topics import topics

import padded_jobs
import torch
import torch.distributed as dist
import transformers

SMOL, BERT = "HuggingFaceTB/SmolLM2-135M", "google/bert_uncased_L-2_H-128_A-2"
LEARNING_RATE = 1e-4


@dataclass(frozen=True)
class Workload:
    model: str
    stage: int
    dtype: torch.dtype
    rows: int
    tokens: int
    timed_steps: int
    accumulation: int = 1
    lora: bool = False
    checkpointing: bool = False
    # One of `padded_jobs.JOBS`. `tokens` is then the longest row.
    job: str | None = None


WORKLOADS = {
    "full": Workload(SMOL, 3, torch.bfloat16, 1, 256, 5),
    "accum": Workload(SMOL, 2, torch.bfloat16, 1, 256, 3, accumulation=4),
    "lora": Workload(SMOL, 3, torch.bfloat16, 1, 256, 5, lora=True, checkpointing=True),
    "bert": Workload(BERT, 1, torch.float32, 4, 64, 30, checkpointing=True),
    "sft": Workload(SMOL, 3, torch.bfloat16, 8, 512, 6, checkpointing=True, job="sft"),
    "dpo": Workload(SMOL, 3, torch.bfloat16, 8, 128, 6, lora=True, checkpointing=True, job="dpo"),
    "grpo": Workload(SMOL, 3, torch.bfloat16, 8, 512, 6, lora=True, checkpointing=True, job="grpo"),
}


def load_model(work):
    torch.manual_seed(0)
    kind = transformers.AutoModelForMaskedLM if work.model == BERT else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(work.model, dtype=torch.float32, use_cache=False).train()
    if work.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if not work.lora:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))


def load_batches(work, count):
    """The model's keywords for each batch, from another stretch of Python's help texts for each rank."""
    words = " ".join(topics.values()).split()
    share = len(words) // dist.get_world_size()
    text = " ".join(words[dist.get_rank() * share :][:share])
    ids = transformers.AutoTokenizer.from_pretrained(work.model)(text, return_tensors="pt", verbose=False).input_ids
    if work.job:
        job, seeds = padded_jobs.JOBS[work.job], (f"{dist.get_rank()} {step}" for step in range(count))
        return [padded_jobs.make_batch(job, ids[0], work.rows, work.tokens, seed) for seed in seeds]
    needed = count * work.rows * work.tokens
    batches = ids[0].repeat(needed // ids.numel() + 1)[:needed].view(count, work.rows, work.tokens)
    return [{"input_ids": rows, "labels": rows} for rows in batches]


def _blocks(model):
    return [block for module in model.modules() if isinstance(module, torch.nn.ModuleList) for block in module]


def _compile_blocks(model):
    # Without this, the context variables that transformers sets stop a checkpoint from compiling.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for block in _blocks(model):
        block.forward = torch.compile(block.forward)


def _adamw(params):
    return torch.optim.AdamW([p for p in params if p.requires_grad], LEARNING_RATE, weight_decay=0.0, fused=True)


def floor(model, work, compiled):
    """What a step would cost if sharding were free: the passes, and an update of this rank's share of the elements."""
    model.to(work.dtype)
    if compiled:
        _compile_blocks(model)
    share = sum(param.numel() for param in model.parameters() if param.requires_grad) // dist.get_world_size()
    stand_in = torch.randn(share, requires_grad=True)
    stand_in.grad = torch.randn(share)
    optimizer = _adamw([stand_in])

    def step(batches):
        for batch in batches:
            loss = model(**batch)["loss"]
            loss.backward()
        optimizer.step()
        model.zero_grad()
        return loss

    return step


def fsdp2(model, work, compiled):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if compiled:
        _compile_blocks(model)
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(param_dtype=work.dtype)}
    for block in _blocks(model):
        fully_shard(block, reshard_after_forward=work.stage == 3, **options)
    fully_shard(model, reshard_after_forward=False, **options)
    optimizer = _adamw(model.parameters())

    def step(batches):
        for left, batch in zip(reversed(range(len(batches))), batches, strict=True):
            model.set_reshard_after_backward(work.stage == 3 or not left)
            loss = model(**batch)["loss"]
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def zero(library, model, work, compiled, options):
    """DeepSpeed or truezero, with limits that make stage 3 really shard a model this small."""
    config = {
        "train_micro_batch_size_per_gpu": work.rows,
        "gradient_accumulation_steps": work.accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": work.dtype == torch.bfloat16},
        "zero_optimization": {
            "stage": work.stage,
            "reduce_bucket_size": 10_000_000,
            "stage3_max_live_parameters": 20_000_000,
            "stage3_max_reuse_distance": 20_000_000,
            "stage3_prefetch_bucket_size": 5_000_000,
            "stage3_param_persistence_threshold": 10_000,
        },
    }
    if "auto" in options:
        config["truezero"] = {"memory_budget": "4GB"}
    if "fast" in options:
        config["truezero"] = {"fast": True}
    if library == "deepspeed":
        torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    initialize = importlib.import_module(library).initialize
    engine = initialize(model=model, optimizer=_adamw(model.parameters()), config=config)[0]
    if compiled:
        engine.compile()

    def step(batches):
        for batch in batches:
            loss = engine(**batch)["loss"]
            engine.backward(loss)
            engine.step()
        return loss

    return step


def build_step(engine, work):
    library, *options = engine.split("+")
    model, compiled = load_model(work), "compile" in options
    if work.job:
        model = padded_jobs.JobLoss(model, work.job, flat="flat" in options).train()
    if library in ("floor", "fsdp2"):
        return {"floor": floor, "fsdp2": fsdp2}[library](model, work, compiled)
    return zero(library, model, work, compiled, options)
