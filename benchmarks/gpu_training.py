"""The models, the engines and the measurements that the runs of `gpu_check.py` share.

A run's name is an engine and its options, as in "truezero+budget". All engines compute in bf16, keep fp32 weights for a
fused AdamW, and clip. A run fails if truezero warns, as it does when a proof turns a transform off.
"""

import contextlib
import functools
import gc
import logging
import math
import time
from dataclasses import dataclass, field
from unittest import mock

import gpu_mirror
import padded_jobs
import torch
import torch.distributed as dist
import transformers
from shapes import sizes_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama  # noqa: F401  Loaded once, before the runs are forked.

from truezero import initialize

RANKS, NVLINK, PCIE = 8, 350e9, 20e9
ON_HOST = {"device": "cpu"}
# What each option of a name adds to truezero's config.
OPTIONS = {
    "budget": {"truezero": {"memory_budget": "90%"}},
    # A mirror's ranks have equal rows, which would be moved together and computed once. A run does the balancing.
    "fast": {"truezero": {"fast": True, "balance_tokens": False}},
    "balanced": {},
    "offload": {"truezero": {"offload_activations": True, "chunked_loss": True, "tiled_mlp": True}},
    "experts": {"expert_parallel": {"enabled": True, "autoep_size": RANKS}},
    "fp32": {"communication_data_type": "fp32"},
    "host": {"zero_optimization": {"stage": 3, "offload_optimizer": ON_HOST, "offload_param": ON_HOST}},
}


@dataclass
class Machine:
    """Fits the jobs to the device: toys for a dry run, and fewer layers and tokens on a card with less than 80 GB."""

    device: torch.device
    is_dry: bool
    share: float = 1
    log: list[logging.LogRecord] = field(default_factory=list)

    @classmethod
    def start(cls, dry_run):
        machine = cls(torch.device("cpu" if dry_run else "cuda:0"), dry_run)
        if dry_run:
            torch.set_num_threads(1)
        else:
            torch.cuda.set_device(0)
            machine.share = min(torch.cuda.get_device_properties(0).total_memory / 80e9, 1)
        handler = logging.Handler()
        handler.emit = machine.log.append
        logging.getLogger("truezero").addHandler(handler)
        torch.manual_seed(0)
        return machine

    def open_group(self, ranks=1, link=NVLINK):
        if ranks > 1:
            gpu_mirror.play_one_of(ranks, self.device, link)
        else:  # FSDP2 reduces the norm of offloaded gradients on the host.
            backend = "gloo" if self.is_dry else "cpu:gloo,cuda:nccl"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def model(self, size, config=LlamaConfig, checkpointing=True, **more):
        """With random weights, in bf16."""
        settings = config(**self._sizes(size) | more, use_cache=False, max_position_embeddings=1 << 17)
        with self.device:
            model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.train()

    def quantized(self, size):
        """In 4 bits with LoRA. Only the parts that call this need bitsandbytes and peft."""
        import qlora_model

        return qlora_model.build(self._sizes(size), self.device)

    def _sizes(self, size):
        sizes = sizes_of("toy" if self.is_dry else size)
        return sizes | {"num_hidden_layers": math.ceil(sizes["num_hidden_layers"] * self.share)}

    def batches(self, model, rows, lengths):
        """Full rows of random tokens. A dry run takes only five short batches."""
        lengths = [length // 64 for length in lengths[:5]] if self.is_dry else lengths
        shapes = [(rows, int(length * self.share) // 8 * 8) for length in lengths]
        ids = [torch.randint(model.config.vocab_size, shape, device=self.device) for shape in shapes]
        return [{"input_ids": each, "labels": each} for each in ids]

    def padded(self, job, model, longest, seed):
        """Eight rows of one of `padded_jobs.JOBS`, with real lengths."""
        scale = 1 / 32 if self.is_dry else self.share
        text = torch.randint(model.config.vocab_size, (1 << 16,))
        batch = padded_jobs.make_batch(padded_jobs.JOBS[job], text, 8, int(scale * longest), str(seed), scale)
        return {name: values.to(self.device) for name, values in batch.items()}

    def messages(self):
        """What truezero has said, as figures."""
        warnings = [record.getMessage() for record in self.log if record.levelno >= logging.WARNING]
        error = {"error": f"truezero warned: {warnings[0]}"} if warnings else {}
        return {"log": [record.getMessage() for record in self.log]} | error

    def synchronize(self):
        if self.device.type != "cpu":
            torch.accelerator.synchronize()


class Lora(nn.Module):
    def __init__(self, base, device, dropout):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(dropout)
        self.down = nn.Linear(base.in_features, 16, bias=False, device=device)
        self.up = nn.Linear(16, base.out_features, bias=False, device=device)
        nn.init.normal_(self.up.weight, std=0.002)  # In a mirror, zeros could leave this rank's shard no gradient.

    def forward(self, x):
        return self.base(x) + self.up(self.down(self.dropout(x.to(self.down.weight.dtype))))


def add_lora(model, device, dropout=0.0):
    model.requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj, attention.v_proj = (
            Lora(each, device, dropout) for each in (attention.q_proj, attention.v_proj)
        )


def own_loss(model, batch):
    return model(**batch).loss


def train(name, model, batches, machine, loss_of=own_loss, timed=None):
    engine, *options = name.split("+")
    build = truezero_step if engine == "truezero" else functools.partial(torch_step, is_sharded=engine == "fsdp2")
    figures = measure(build(model, options, loss_of, machine.device), batches, machine, timed)
    # Each engine cuts the weights in its own way, so in a mirror each has another model.
    return figures | {"weights": engine if dist.get_world_size() > 1 else "whole"}


def adamw(model):
    return torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-5, fused=True)


def truezero_step(model, options, loss_of, device):
    config = {"bf16": {"enabled": True}, "gradient_clipping": 1.0, "zero_optimization": {"stage": 3}}
    for option in options:
        config |= OPTIONS[option]
    return engine_step(initialize(model=model, optimizer=adamw(model), config=config)[0], loss_of)


def engine_step(engine, loss_of):
    def step(batch):
        engine.backward(loss := loss_of(engine, batch))
        engine.step()
        return loss.detach(), engine.get_global_grad_norm

    return step


def torch_step(model, options, loss_of, device, is_sharded):
    """FSDP2 with gradients that travel in bf16, or else plain PyTorch with autocast."""
    settings = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16),
        "offload_policy": CPUOffloadPolicy(device.type != "cpu") if "host" in options else OffloadPolicy(),
    }
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    for module in (*blocks, model):
        for param in module.parameters():  # Block by block, since the whole model may not fit in fp32.
            if param.requires_grad and param.dtype != torch.float32:
                param.data = param.data.float()
        if is_sharded:
            fully_shard(module, **settings)
    optimizer = adamw(model)

    def step(batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=not is_sharded):
            loss = loss_of(model, batch)
        loss.backward()
        gradients = [each.grad.to_local() if is_sharded else each.grad for each in optimizer.param_groups[0]["params"]]
        dist.all_reduce(squares := torch.nn.utils.get_total_norm(gradients).square())
        torch._foreach_mul_(gradients, squares.rsqrt().clamp(max=1))
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), squares.sqrt().item

    return step


def measure(step, batches, machine, timed=None):
    """Take all batches, which warms up each shape. Then time the last `timed` of them, or all, in reverse."""
    losses, norms, again = [], [], batches[::-1][:timed]
    with watching_memory(machine.device) as memory:
        for batch in batches:
            loss, norm = step(batch)
            losses.append(loss.item()), norms.append(norm())
        machine.synchronize()
        start = time.perf_counter()
        later = [step(batch)[0] for batch in again]
        machine.synchronize()
        seconds = time.perf_counter() - start
    losses += [loss.item() for loss in later]
    assert all(map(math.isfinite, losses + norms)) and all(norms), f"the losses are {losses}, and the norms {norms}"
    tokens = sum(int(each.get("attention_mask", each["input_ids"] >= 0).sum()) for each in again)
    speed = {"step_seconds": seconds / len(again), "tokens_per_second": tokens / seconds}
    return speed | memory | {"losses": losses, "norms": norms} | machine.messages()


@contextlib.contextmanager
def watching_memory(device):
    """Yields a dict that gets the allocator's peaks in the block. They are read before a budget resets them."""
    memory, reset = {"peak_gb": 0, "reserved_gb": 0, "retries": 0}, torch.accelerator.reset_peak_memory_stats

    def read_and_reset(*args):
        stats = torch.accelerator.memory_stats()
        for key, stat in (("peak_gb", "allocated_bytes.all.peak"), ("reserved_gb", "reserved_bytes.all.peak")):
            memory[key] = max(memory[key], stats[stat] / 1e9)
        memory["retries"] = stats["num_alloc_retries"]
        reset(*args)

    if device.type == "cpu":
        yield memory
        return
    gc.collect()
    torch.accelerator.empty_cache()
    reset()
    with mock.patch.object(torch.accelerator, "reset_peak_memory_stats", read_and_reset):
        yield memory
    read_and_reset()
