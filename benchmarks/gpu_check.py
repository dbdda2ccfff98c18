"""Checks the CUDA path on this machine's GPUs, with no network: parity, a 7B fine-tune, and speed beside PyTorch.

Every part runs in a process of its own. The exit code is 1 if a part fails; a missed speed target is only reported.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("hjson", "numpy", "pydantic", "pytest", "safetensors", "torch", "transformers", "xxhash")
# Width, inner width, layers, heads, key heads, vocabulary.
SHAPES = {"7B": (4096, 11008, 32, 32, 32, 32000), "1B": (2048, 5632, 22, 32, 4, 32000), "toy": (32, 64, 3, 4, 2, 128)}
CONTENDERS = ("plain", "fsdp2", "truezero", "fsdp2+offload", "truezero+offload")
# A contender, its baseline, and the least ratio of their speeds.
TARGETS = (("truezero", "plain", 0.98), ("truezero+offload", "fsdp2+offload", 1.5))
WARM_UP_STEPS, TIMED_STEPS = 3, 5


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
    import torch

    return torch.randint(model.config.vocab_size, (rows, 16 if options.dry_run else 2048), device=device)


def add_lora(model, device):
    import torch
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
    import torch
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
    """All have fp32 weights and AdamW, compute in bf16, and clip. `plain` gets there by autocast."""
    import torch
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
        return timed(torch_step, ids, device)
    place = {"device": "cpu" if offloads else "none"}
    zero = {"stage": 3, "offload_optimizer": place, "offload_param": place}
    config = {"bf16": {"enabled": True}, "gradient_clipping": 1.0, "zero_optimization": zero}
    engine = truezero.initialize(model=model, optimizer=optimizer, config=config)[0]
    return timed(engine_step, ids, device)


def timed(step, ids, device):
    import torch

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
    return {"tokens_per_second": ids.numel() / statistics.median(seconds), "peak_gb": peak / 1e9, "losses": losses}


def run_part_here(options):
    import torch
    import torch.distributed as dist

    device = torch.device("cpu" if options.dry_run else "cuda:0")
    if not options.dry_run:
        torch.cuda.set_device(device)
    # FSDP2 reduces the norm of offloaded gradients on the host.
    backend = "gloo" if options.dry_run else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    result = fine_tune(device, options) if options.part == "7B" else race(options.part, device, options)
    options.report.write_text(json.dumps(result))
    dist.destroy_process_group()


class Check:
    def __init__(self, options):
        self.options, self.failed = options, []
        self.deadline = time.monotonic() + options.seconds
        paths = filter(None, (str(ROOT / "src"), os.environ.get("PYTHONPATH")))
        self.env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
        self.env |= {"DS_ACCELERATOR": "cpu"} if options.dry_run else {}
        self.env["TRUEZERO_TEST_DEVICE"] = "cpu" if options.dry_run else "cuda"
        self.env.setdefault("GLOO_SOCKET_IFNAME", "lo")

    def run(self, name, *arguments, share=1.0):
        """Whether Python ran through with these arguments, within that share of the time that is left."""
        print(f"\n== {name}", flush=True)
        with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=self.env, process_group=0) as child:
            try:
                child.wait(max(share * (self.deadline - time.monotonic()), 0))
            except subprocess.TimeoutExpired:
                name += " (out of time: raise --seconds)"
                child.send_signal(signal.SIGINT)  # pytest then prints the failures that it has so far.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(5)
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
        self.failed += [name] * bool(child.returncode)
        return not child.returncode

    def measure(self, part, share):
        with tempfile.TemporaryDirectory() as folder:
            report = Path(folder) / "report.json"
            arguments = [__file__, "--part", part, "--report", report, "--sequences", str(self.options.sequences)]
            if self.run(part, *arguments, *["--dry-run"] * self.options.dry_run, share=share):
                return {part: json.loads(report.read_text())}
        return {}

    def report(self, results):
        print("\n| Run | Tokens per second | Peak, GB | First loss | Last loss |\n|---|---|---|---|---|")
        for name, result in results.items():
            label = f"7B, LoRA, {result['graphs']} graphs" if name == "7B" else f"1B, {name}"
            first, *_, last = result["losses"]
            speed, peak = result["tokens_per_second"], result["peak_gb"]
            print(f"| {label} | {speed:,.0f} | {peak:.1f} | {first:.3f} | {last:.3f} |")
        print()
        for name, baseline, least in TARGETS:
            if name in results and baseline in results:
                ratio = results[name]["tokens_per_second"] / results[baseline]["tokens_per_second"]
                verdict = "met" if ratio >= least else "MISSED"
                print(f"{name} runs at {ratio:.2f} times the speed of {baseline}. The target of {least} is {verdict}.")
                # Later steps on one repeated batch magnify the rounding of 16 bits.
                pairs = zip(results[name]["losses"][:3], results[baseline]["losses"][:3], strict=True)
                if not all(abs(ours - theirs) <= 0.02 * theirs for ours, theirs in pairs):
                    self.failed.append(f"the losses of {name} beside {baseline}")
        if self.options.dry_run:
            print("This was a dry run of toy models on CPU. Its figures mean nothing.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: parity 7B {' '.join(CONTENDERS)}")
    parser.add_argument(
        "--sequences", type=int, default=4, help="of 2,048 tokens, in the 1B batch; lower it on a small card"
    )
    parser.add_argument("--seconds", type=float, default=470, help="the time for everything")
    parser.add_argument("--dry-run", action="store_true", help="toy models on CPU, to check this script")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    options, known = parser.parse_args(), ("parity", "7B", *CONTENDERS)
    if options.part:
        return run_part_here(options)
    if unknown := set(options.parts) - set(known):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(known)}")
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    if not options.dry_run and subprocess.run(count, capture_output=True, text=True).stdout.strip() in ("", "0"):
        return print(f"Skipped: {sys.executable} has no torch that sees a CUDA GPU.")
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"Install these first, or put them on PYTHONPATH: {' '.join(missing)}")

    check, results, parts = Check(options), {}, options.parts or known
    for part in parts:
        share = 1.0 if part == parts[-1] else 0.5  # So that a part that hangs leaves time for the others.
        if part == "parity":
            check.run(part, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/device", share=share)
        else:
            results |= check.measure(part, share)
    check.report(results)
    return sys.exit(f"FAILED: {'; '.join(check.failed)}") if check.failed else print("All parts passed.")


if __name__ == "__main__":
    main()
