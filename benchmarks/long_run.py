"""Does a long run with checkpointing and compilation learn like an eager one? And would we see it if not?

BERT-tiny learns to fill in masked words of Python's help texts, with ZeRO-1 and dropout 0.1. All runs get the same
batches, and seeds change only the dropout. The control recomputes with another dropout mask than its forward had.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

MODEL = "google/bert_uncased_L-2_H-128_A-2"
ROWS, LENGTH, MASKED, TEXT_ROWS, LEARNING_RATE = 4, 32, 5, 256, 2e-3
SEEDS = {f"eager, seed {seed}": ("eager", seed) for seed in range(3)}
RUNS = SEEDS | {
    "checkpointing": ("checkpoint", 4),
    "checkpointing, compiled": ("compiled", 5),
    "control: wrong mask": ("wrong", 6),
}


def build():
    """The model and the rows of text, with the vocabulary cut down to the words that occur, to save time."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(" ".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0, : TEXT_ROWS * LENGTH]
    words, ids = torch.cat([torch.tensor([tokenizer.mask_token_id]), ids]).unique(return_inverse=True)
    encoder = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False).train()
    table = encoder.get_input_embeddings().weight[words].detach()
    encoder.set_input_embeddings(torch.nn.Embedding.from_pretrained(table, freeze=False))

    class FillIn(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = encoder

        def forward(self, rows, masked):
            hidden = self.encoder(rows.scatter(1, masked, ids[0].item())).last_hidden_state
            logits = hidden.take_along_dim(masked[..., None], 1) @ self.encoder.get_input_embeddings().weight.T
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows.gather(1, masked).flatten())

    return FillIn(), ids[1:].view(-1, LENGTH)


def train(name, steps, report):
    import torch
    import torch.distributed as dist

    import truezero

    (kind, seed), (model, text) = RUNS[name], build()
    if kind != "eager":
        model.encoder.gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": kind != "wrong"})
    schedule = {"warmup_max_lr": LEARNING_RATE, "warmup_num_steps": 100, "total_num_steps": steps}
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE}},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        "zero_optimization": {"stage": 1},
    }
    engine = truezero.initialize(model=model, config=config)[0]
    if kind == "compiled":
        engine.compile()
    torch.manual_seed(1000 * seed + dist.get_rank())
    data, losses = torch.Generator().manual_seed(dist.get_rank()), torch.zeros(steps)
    for step in range(steps):
        rows = text[torch.randint(len(text), (ROWS,), generator=data)]
        masked = torch.rand(ROWS, LENGTH, generator=data).argsort(1)[:, :MASKED]
        loss = engine(rows, masked)
        engine.backward(loss)
        engine.step()
        losses[step] = loss.item() / dist.get_world_size()
    dist.all_reduce(losses)
    if dist.get_rank() == 0:
        Path(report).write_text(json.dumps(losses.tolist()))
    dist.destroy_process_group()


def losses_of(name, args):
    report = args.output / f"run{RUNS[name][1]}-{args.steps}.json"
    if not report.exists():
        args.output.mkdir(parents=True, exist_ok=True)
        launcher = [sys.executable, "-m", "truezero", "run", "--nproc-per-node=2", __file__]
        env = os.environ | {"DS_ACCELERATOR": "cpu"}
        subprocess.run([*launcher, f"--steps={args.steps}", "--as-rank", name, report], env=env, check=True)
    return json.loads(report.read_text())


def draw(curves, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, panel = plt.subplots(figsize=(7, 3.5), layout="tight")
    for name, losses in curves.items():
        ends = range(100, len(losses) + 1, 100)
        style = {"color": "lightgray", "linewidth": 3} if name in SEEDS else {}
        label = name if name not in SEEDS else "eager, 3 seeds" if name == next(iter(SEEDS)) else None
        panel.plot(ends, [statistics.fmean(losses[end - 100 : end]) for end in ends], label=label, **style)
    panel.set(xlabel="step", ylabel="loss, mean of 100 steps", yscale="log")
    panel.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", type=Path, default=Path("output/long_run"), help="finished runs here are reused")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        train(args.as_rank[0], args.steps, args.as_rank[1])
        return

    curves = {name: losses_of(name, args) for name in RUNS}
    finals = {name: statistics.fmean(losses[-len(losses) // 4 :]) for name, losses in curves.items()}
    seeds = [finals[name] for name in SEEDS]
    middle, spread = statistics.fmean(seeds), 3 * statistics.stdev(seeds)
    print(f"Mean loss of the last quarter. The seeds give {middle:.3f}, and three deviations are {spread:.3f}.")
    inside = {name: abs(final - middle) <= spread for name, final in finals.items()}
    for name, final in finals.items():
        print(f"{name:28} {final:.3f}  {'inside' if inside[name] else 'outside'}")
    if args.chart:
        draw(curves, args.chart)
    sys.exit(any(inside[name] == (kind == "wrong") for name, (kind, _) in RUNS.items()))


if __name__ == "__main__":
    main()
