"""Times each feature beside a peer, on a small Llama and on two that are ten times its size: wider, and deeper.

    python benchmarks/features.py                       # all, in about 25 minutes
    python benchmarks/features.py trainer --sizes deep

Batches are short, so that an engine's own costs show. A cost that grows faster than the model shows in `deep`. Each
cell is one run on 2 CPU ranks, and steps are the median of three. Run nothing else meanwhile. The part
`commands` exports what `loop` and `lora` have saved, and `lightning` needs `pip install lightning`.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

# Layers, width and vocabulary: 13, 135 and 119 million parameters.
SIZES = {"usual": (30, 192, 8192), "wide": (30, 576, 49152), "deep": (300, 192, 8192)}
TOKENS, STEPS = 32, 3
# With limits that make stage 3 really shard a model this small.
ZERO = {
    "stage": 3,
    "stage3_max_reuse_distance": 0,
    "stage3_param_persistence_threshold": 10_000,
    "stage3_gather_16bit_weights_on_model_save": True,
}
CONFIG = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, "zero_optimization": ZERO}
seconds = {}


@contextlib.contextmanager
def timed(name):
    def wait():
        return dist.is_initialized() and dist.barrier()

    wait()
    start = time.perf_counter()
    yield
    wait()
    seconds.setdefault(name, []).append(time.perf_counter() - start)


def llama(size):
    layers, width, vocabulary = SIZES[size]
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 192}
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": width * 8 // 3}
    shape = transformers.LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, use_cache=False, **sizes, **heads)
    return transformers.LlamaForCausalLM(shape)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model").train()


def adamw(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)


def loss_of(model):
    tokens = torch.randint(1000, (1, TOKENS))
    return model(input_ids=tokens, labels=tokens).loss


class Fsdp2:
    """FSDP2 and torch's distributed checkpoints, under the names of an engine's methods."""

    def __init__(self, model):
        from torch.distributed.fsdp import fully_shard

        for module in (*model.model.layers, model):
            fully_shard(module)
        self.module, self.optimizer, self.backward = model, adamw(model), torch.Tensor.backward

    def __call__(self, **batch):
        return self.module(**batch)

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.module.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _state(self):
        state = dist.checkpoint.state_dict.get_state_dict(self.module, self.optimizer)
        return dict(zip(("model_state_dict", "optim_state_dict"), state, strict=True))

    def save_checkpoint(self, folder):
        dist.checkpoint.save(self._state(), checkpoint_id=folder)

    def load_checkpoint(self, folder):
        dist.checkpoint.load(state := self._state(), checkpoint_id=folder)
        dist.checkpoint.state_dict.set_state_dict(self.module, self.optimizer, **state)

    def save_16bit_model(self, folder):
        options = dist.checkpoint.state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
        if whole := dist.checkpoint.state_dict.get_model_state_dict(self.module, options=options):
            torch.save(whole, folder / "whole.bin")


def engine_of(model, zero=None, **more):
    import truezero

    config = CONFIG | more | {"zero_optimization": ZERO | (zero or {})}
    return truezero.initialize(model=model, optimizer=adamw(model), config=config)[0]


def train(engine, name):
    for step in range(1 + STEPS):
        with timed(name if step else f"{name}, the first"):
            engine.backward(loss_of(engine))
            engine.step()


def own_loop(folder, is_peer):
    import torch.distributed.checkpoint.state_dict

    with timed("Start-up"):
        engine = (Fsdp2 if is_peer else engine_of)(load(folder))
    train(engine, "Step")
    for _ in range(STEPS):
        with timed("Evaluation"), torch.no_grad():
            loss_of(engine)
    for name, call in (("Save", engine.save_checkpoint), ("Load", engine.load_checkpoint)):
        with timed(name):
            call(folder / ("peer" if is_peer else "run"))
    with timed("Whole weights to a file"):
        engine.save_16bit_model(folder)


def options(folder, is_peer):
    host, disk = {"device": "cpu"}, {"device": "nvme", "nvme_path": str(folder)}
    audit = {"enabled": True, "first_steps": 1 + STEPS, "output": str(folder / "audit.json")}
    for name, settings in {
        "Step with fast": {"truezero": {"fast": True}},
        "Step with the audit": {"audit": audit},
        "Step with CPU offload": {"zero": {"offload_optimizer": host, "offload_param": host}},
        "Step with NVMe offload": {"zero": {"offload_optimizer": disk, "offload_param": disk}},
    }.items():
        train(engine := engine_of(load(folder), **settings), name)
        engine.destroy()


def experts(folder, is_peer):
    layers, width, _ = SIZES[folder.name]
    sizes = {"hidden_size": 192, "num_hidden_layers": layers // 10, "num_experts": 32 if width == 192 else 320}
    sizes |= {"moe_intermediate_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 64}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(vocab_size=1024, use_cache=False, **sizes))
    with timed("Start-up"):
        engine = Fsdp2(model) if is_peer else engine_of(model, expert_parallel={"enabled": True, "autoep_size": 2})
    train(engine, "Step")


def with_accelerate(folder, is_peer):
    import accelerate

    with timed("Start-up"):
        plugin = None if is_peer else accelerate.DeepSpeedPlugin(hf_ds_config=CONFIG)
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, cpu=is_peer)
        model, optimizer = accelerator.prepare(model := load(folder), adamw(model))
    for step in range(1 + STEPS):
        with timed("Step" if step else "Step, the first"):
            accelerator.backward(loss_of(model))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    for name, call in (("Save", accelerator.save_state), ("Load", accelerator.load_state)):
        with timed(name):
            call(str(folder / f"accelerate-{is_peer}"))


class Clock(transformers.TrainerCallback):
    """Names the time between Trainer's events."""

    def __init__(self, start):
        self.start, self.since = start, time.perf_counter()

    def lap(self, name):
        seconds.setdefault(name, []).append(time.perf_counter() - self.since)
        self.since = time.perf_counter()

    def on_train_begin(self, args, state, control, **_):
        self.lap(self.start)
        control.should_training_stop = state.global_step > 0

    def on_step_end(self, args, state, control, **_):
        self.lap("Step" if state.global_step > 1 else "Step, the first")

    def on_evaluate(self, *_, **__):
        self.lap("Evaluation")

    def on_save(self, *_, **__):
        self.lap("Save")


def with_trainer(folder, is_peer):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (64, TOKENS))]
    settings = {"use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "deepspeed": None if is_peer else CONFIG}
    settings |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "max_steps": 1 + STEPS}
    settings |= {"eval_strategy": "steps", "eval_steps": 1 + STEPS, "save_steps": 1 + STEPS, "disable_tqdm": True}
    own, of_ddp = (folder / f"trainer-{each}" for each in (is_peer, True))
    starts = {"Start-up": None, "Start-up with a resume": own} | ({} if is_peer else {"The same from DDP's": of_ddp})
    for name, source in starts.items():
        clock, args = Clock(name), transformers.TrainingArguments(str(own), **settings)
        trainer = transformers.Trainer(load(folder), args, None, rows, rows[:2], callbacks=[clock])
        trainer.train(source and str(source / f"checkpoint-{1 + STEPS}"))
        if not source:
            with timed("Whole weights to a file"):
                trainer.save_model()


def with_lightning(folder, is_peer):
    import lightning

    from truezero.lightning import TruezeroStrategy

    clock = Clock("Start-up")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = load(folder)

        def configure_optimizers(self):
            return adamw(self)

        def training_step(self, _):
            return loss_of(self.model)

        def on_train_start(self):
            clock.lap("Start-up")

        def on_train_batch_end(self, outputs, batch, index):
            clock.lap("Step" if index else "Step, the first")

    strategy = "ddp" if is_peer else TruezeroStrategy(config=CONFIG)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        strategy=strategy, accelerator="cpu", devices=2, max_steps=1 + STEPS, gradient_clip_val=1.0, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(64)))
    with timed("Save"):
        trainer.save_checkpoint(folder / f"lightning-{is_peer}.ckpt")


def with_lora(folder, is_peer):
    import peft

    with timed("Start-up"):
        model = peft.get_peft_model(load(folder), peft.LoraConfig(target_modules="all-linear"))
        engine = engine_of(model)
    train(engine, "Step")
    with timed("Save"):
        engine.save_checkpoint(folder / "lora", exclude_frozen_parameters=True)


def commands(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name, words in {
        "check": ["check", folder / "config.json"],
        "plan": ["plan", folder / "model", "--ranks", "8"],
        "export": ["export", folder / "run", folder / "exported"],
        "export --merge": ["export", folder / "lora", folder / "merged", "--merge"],
    }.items():
        with timed(name):
            subprocess.run([sys.executable, "-m", "truezero", *words], check=True, capture_output=True)


# Each part, with its peer.
PARTS = {
    "loop": (own_loop, "FSDP2"),
    "options": (options, None),
    "experts": (experts, "FSDP2"),
    "accelerate": (with_accelerate, "DDP"),
    "trainer": (with_trainer, "DDP"),
    "lightning": (with_lightning, "DDP"),
    "lora": (with_lora, None),
    "commands": (commands, None),
}


def measure(part, folder, is_peer):
    if part == "commands":
        seconds.clear()
        commands(folder)
        return dict(seconds)
    launcher = [sys.executable, "-m", "truezero", "run", "--num_gpus", "2", "--no_local_rank"]
    run = subprocess.run([*launcher, __file__, part, "--in", folder] + ["--peer"] * is_peer, capture_output=True)
    if run.returncode:
        sys.exit(run.stderr.decode())
    return json.loads((folder / "seconds.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--in", dest="folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder:
        dist.init_process_group("gloo")
        PARTS[args.parts[0]][0](args.folder, args.peer)
        if os.environ["RANK"] == "0":
            (args.folder / "seconds.json").write_text(json.dumps(seconds))
        return
    table = {}
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            llama(size).save_pretrained((folder := Path(scratch, size)) / "model")
            for part in args.parts:
                peer = measure(part, folder, True) if PARTS[part][1] else {}
                for name, times in measure(part, folder, False).items():
                    beside = f" ({statistics.median(peer[name]):.2f})" if name in peer else ""
                    table.setdefault((part, name), []).append(f"{statistics.median(times):.2f}{beside}")
                    print(size, part, name, table[part, name][-1], file=sys.stderr, flush=True)
    print("| Part (peer) | Seconds for |", " | ".join(f"`{size}`" for size in args.sizes), "|")
    for (part, name), cells in table.items():
        print(f"| {part} ({PARTS[part][1] or 'none'}) | {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
