"""The parts of `gpu_check.py` that train a model. Each runs in a process of its own, and gives a dict of figures."""

import statistics
import time

import cost_model
import torch
import torch.distributed as dist

# Width, inner width, layers, heads, key heads, vocabulary.
SHAPES = {"7B": (4096, 11008, 32, 32, 32, 32000), "1B": (2048, 5632, 22, 32, 4, 32000), "toy": (32, 64, 3, 4, 2, 128)}
WARM_UP_STEPS, TIMED_STEPS = 5, 20


def llama(size, options):
    import transformers

    width, inner, layers, heads, key_heads, vocabulary = SHAPES["toy" if options.dry_run else size]
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).train()


def token_ids(model, rows, device, options):
    return torch.randint(model.config.vocab_size, (rows, 16 if options.dry_run else 2048), device=device)


def add_lora(model, device):
    from torch import nn

    class Lora(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.dropout = base, nn.Dropout(0.05)
            self.down = nn.Linear(base.in_features, 16, bias=False, device=device)
            self.up = nn.Linear(16, base.out_features, bias=False, device=device)
            torch.nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(self.dropout(x.to(self.down.weight.dtype))))

    model.requires_grad_(False)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)


def fine_tune(device, options):
    """Llama 2 7B's architecture with random weights: zero.Init, LoRA, stage 3, checkpointing and compilation."""
    from torch._dynamo.utils import counters

    import truezero

    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3 if options.dry_run else 1e-4}},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    with truezero.zero.Init(config_dict_or_path=config), device:
        model = llama("7B", options)
    add_lora(model, device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    engine = truezero.initialize(model=model, config=config)[0]
    ids = token_ids(model, 1, device, options)
    with torch.no_grad():
        eager = engine(input_ids=ids, labels=ids).loss.item()
    engine.compile("aot_eager" if options.dry_run else "inductor")

    def step():
        loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        return loss

    result = timed(step, ids, device)
    graphs, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    first, *_, last = result["losses"]
    adapters = {name: param for name, param in model.named_parameters() if name.endswith("up.weight")}
    untrained = [name for name, param in adapters.items() if not truezero.utils.safe_get_full_fp32_param(param).any()]
    assert abs(first - eager) < 0.01 * eager, f"the compiled loss is {first}, and the eager one {eager}"
    assert last < first and not engine.skipped_steps, f"the loss did not fall: {result['losses']}"
    assert not untrained, f"{untrained[0]} was never updated"
    assert graphs and not breaks, f"{graphs} graphs, with the breaks {dict(counters['graph_break'])}"
    return result | {"graphs": graphs}


def race(name, device, options):
    return timed(*contender(name, device, options), device)


def contender(name, device, options):
    """A step and its tokens. All have fp32 weights and AdamW, compute in bf16 (`plain` by autocast), and clip."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    import truezero

    with device:
        model = llama("1B", options)
    ids, offloads = token_ids(model, options.sequences, device, options), name.endswith("+offload")
    if name.startswith("fsdp2"):
        settings = {
            "mesh": init_device_mesh(device.type, (1,)),
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
            "offload_policy": CPUOffloadPolicy(pin_memory=not options.dry_run) if offloads else OffloadPolicy(),
        }
        for module in (*model.model.layers, model):
            fully_shard(module, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def torch_step():
        with torch.autocast(device.type, torch.bfloat16, enabled=name == "plain"):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def engine_step():
        loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        return loss

    if not name.startswith("truezero"):
        return torch_step, ids
    place = {"device": "cpu" if offloads else "none"}
    zero = {"stage": 3, "offload_optimizer": place, "offload_param": place}
    config = {"bf16": {"enabled": True}, "gradient_clipping": 1.0, "zero_optimization": zero}
    engine = truezero.initialize(model=model, optimizer=optimizer, config=config)[0]
    return engine_step, ids


def timed(step, ids, device):
    on_gpu = device.type == "cuda"
    losses = [step().item() for _ in range(WARM_UP_STEPS)]
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(TIMED_STEPS):
        start = time.perf_counter()
        losses.append(step().item())  # Waits for the device.
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if on_gpu else 0
    median = statistics.median(seconds)
    speed = {
        "step_seconds": median,
        "quartiles": statistics.quantiles(seconds)[::2],
        "tokens_per_second": ids.numel() / median,
    }
    return speed | {"peak_gb": peak / 1e9, "losses": losses}


def run(options):
    if options.part == "simulated":
        return simulated(options)
    device = torch.device("cpu" if options.dry_run else "cuda:0")
    if not options.dry_run:
        torch.cuda.set_device(device)
    if options.part == "costs":
        return cost_model.measure(device)
    # FSDP2 reduces the norm of offloaded gradients on the host.
    backend = "gloo" if options.dry_run else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    result = fine_tune(device, options) if options.part == "7B" else race(options.part, device, options)
    dist.destroy_process_group()
    return result


def simulated(options):
    """The `truezero` part on the simulator, with the costs that were measured here, if any."""
    if reason := cost_model.start_simulator(options.costs):
        return {"not_run": reason}
    step, _ = contender("truezero", torch.device("sim", 0), options)
    return {"step_seconds": cost_model.simulated_seconds(step), "is_calibrated": bool(options.costs)}
