"""Measure ZeRO++ on two hosts of two ranks each: the bytes that cross between them, and what happens to the loss.

    python benchmarks/zeropp.py bytes
    python benchmarks/zeropp.py loss off all
    python benchmarks/zeropp.py plot docs/images/zeropp-loss.svg

The hosts are network namespaces joined by a veth pair, which this script creates and removes. That needs Linux,
iproute2 and root. Nothing is timed. `loss` leaves its curves in `--folder`, where `plot` finds them, and goes on
from there if it was interrupted.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

from namespaces import bytes_at_interface, launch

PRETRAINED = "google/bert_uncased_L-2_H-128_A-2"
HPZ, QWZ, QGZ = {"zero_hpz_partition_size": 2}, {"zero_quantized_weights": True}, {"zero_quantized_gradients": True}
SETTINGS = {"off": {}, "hpZ": HPZ, "qwZ": QWZ, "qgZ": QGZ, "all": HPZ | QWZ | QGZ}
# Each with the settings that it is run under. The first is what the others are compared with.
WORKLOADS = {
    "full": ({}, list(SETTINGS)),
    "accumulation 4": ({"accumulation": 4}, ["off", "all"]),
    "LoRA": ({"lora": True}, ["off", "all"]),
    "weights kept for backward": ({"reuse_distance": 10**9}, ["off", "all"]),
}


def start(model, setting, learning_rate, accumulation=1, reuse_distance=0, bf16=False):
    import torch

    import truezero

    # As for a model that does not fit: weights are let go after each use, and only tiny ones stay whole.
    zero = {"stage": 3, "stage3_max_reuse_distance": reuse_distance, "stage3_param_persistence_threshold": 1000}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": bf16},
        "zero_optimization": zero | SETTINGS[setting],
    }
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], learning_rate)
    return truezero.initialize(model=model, optimizer=optimizer, config=config)[0]


def bytes_per_step(setting, lora=False, accumulation=1, reuse_distance=0, steps=2):
    import peft
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, use_cache=False))
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    engine = start(model, setting, 1e-4, accumulation, reuse_distance, bf16=True)
    tokens = torch.arange(2)[None] + engine.global_rank
    counts = []
    for _ in range(1 + steps):  # The first step fills hpZ's cache of frozen weights, and is not counted.
        for _ in range(accumulation):
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
        counts.append(bytes_at_interface())
    return (counts[-1] - counts[0]) / steps


def count_bytes():
    for workload, (options, settings) in WORKLOADS.items():
        counts = {setting: bytes_per_step(setting, **options) for setting in settings}
        for setting, count in counts.items() if os.environ["RANK"] == "0" else ():
            print(f"| {workload} | {setting} | {count / 1e6:.2f} MB | {counts['off'] / count:.2f} |", flush=True)


def model_and_text(length=64):
    """The model with its vocabulary cut to the tokens of the text, rows for training and held-out ones, and [MASK]."""
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoTokenizer, BertForMaskedLM

    tokenizer, model = AutoTokenizer.from_pretrained(PRETRAINED), BertForMaskedLM.from_pretrained(PRETRAINED)
    # Topics quote each other, and a paragraph must not be on both sides of the split.
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    ids = [id for row in tokenizer(list(paragraphs), add_special_tokens=False)["input_ids"] for id in row]
    kept, ids = torch.tensor([tokenizer.mask_token_id, *ids]).unique(return_inverse=True)
    by_token = {name: value[kept] for name, value in model.state_dict().items() if len(value) == len(tokenizer)}
    model.resize_token_embeddings(len(kept))
    model.load_state_dict(by_token, strict=False)
    rows = ids[1 : 1 + (len(ids) - 1) // length * length].view(-1, length)
    held_out = torch.arange(len(rows)) % 8 == 0
    return model, rows[~held_out], rows[held_out], ids[0]


def record_curve(setting, steps, folder, every=25, rows_per_rank=4):
    import torch
    import torch.distributed as dist

    model, training, held_out, mask_token = model_and_text()
    engine = start(model, setting, learning_rate=5e-4)
    engine.lr_scheduler = torch.optim.lr_scheduler.LinearLR(engine.optimizer.optimizer, 1.0, 0.0, steps)
    rank, ranks = engine.global_rank, engine.world_size

    def loss_of(rows, generator=None):
        masked = torch.rand(rows.shape, generator=generator) < 0.15
        return engine(input_ids=rows.masked_fill(masked, mask_token), labels=rows.masked_fill(~masked, -100)).loss

    unfinished = folder / f"{setting}-{steps}"
    curve = dict(engine.load_checkpoint(unfinished)[1]["curve"]) if (unfinished / "latest").exists() else {}
    for step in range(engine.global_steps, steps + 1):
        if step not in curve and (step % every == 0 or step == steps):
            engine.eval()
            with torch.no_grad():
                loss = loss_of(held_out[rank::ranks], torch.Generator().manual_seed(rank))
            dist.all_reduce(loss)
            curve[step] = loss.item() / ranks
            engine.save_checkpoint(unfinished, client_state={"curve": list(curve.items())})
        if step < steps:
            engine.train()
            torch.manual_seed(step * ranks + rank)  # Every setting gets the same rows, masks and dropout.
            engine.backward(loss_of(training[torch.randint(len(training), (rows_per_rank,))]))
            engine.step()
    if rank == 0:
        sizes = f"{model.num_parameters():,} parameters, {training.numel():,} + {held_out.numel():,} tokens"
        print(f"{setting}: held-out loss from {curve[0]:.4f} to {curve[steps]:.4f} ({sizes})", flush=True)
        (folder / f"{setting}.json").write_text(json.dumps(curve))
        shutil.rmtree(unfinished)


def plot(folder, image):
    import matplotlib.pyplot as plt

    paths = {setting: folder / f"{setting}.json" for setting in SETTINGS}
    curves = {setting: json.loads(path.read_text()) for setting, path in paths.items() if path.exists()}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "zeropp"})
    figure, (losses, gaps) = plt.subplots(1, 2, figsize=(8, 2.8), layout="constrained")
    for setting, curve in curves.items():
        steps, gap = list(map(int, curve)), [100 * (loss / curves["off"][step] - 1) for step, loss in curve.items()]
        style = "-" if setting == "off" else "--"
        losses.plot(steps, list(curve.values()), style, label=f"ZeRO++: {setting}")
        gaps.plot(steps, gap, style)
        print(f"{setting}: {gap[-1]:+.2f}% at the end, {max(gap, key=abs):+.2f}% at most")
    losses.set(xlabel="step", ylabel="held-out loss")
    gaps.set(xlabel="step", ylabel="difference from off, %", ylim=(-1, 1))
    losses.legend(frameon=False)
    figure.savefig(image, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/zeropp"))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("bytes")
    loss = commands.add_parser("loss")
    loss.add_argument("settings", nargs="+", choices=SETTINGS)
    loss.add_argument("--steps", type=int, default=300)
    commands.add_parser("plot").add_argument("image", type=Path)
    options = parser.parse_args()

    if options.command == "plot":
        plot(options.folder, options.image)
    elif "RANK" not in os.environ:
        if options.command == "loss":
            from huggingface_hub import snapshot_download

            # The two hosts reach nothing but each other.
            snapshot_download(PRETRAINED, allow_patterns=["*.json", "*.txt", "*.safetensors"])
            options.folder.mkdir(parents=True, exist_ok=True)
        launch([__file__, *sys.argv[1:]])
    elif options.command == "bytes":
        count_bytes()
    else:
        for setting in options.settings:
            record_curve(setting, options.steps, options.folder)


if __name__ == "__main__":
    main()
