"""Fine-tunes a language model with LoRA, ZeRO-3, activation checkpointing and compilation.

truezero run --nproc-per-node 2 examples/finetune.py [--model NAME] [--data FILE]
"""

import argparse
import json
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
import transformers
from rich.progress import Progress

import truezero


def read_texts(path):
    """A text file is one text. A JSON Lines file has one in the "text" of each line. The default is Python's help."""
    if path is None:
        return list(topics.values())
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except (OSError, UnicodeError) as error:
        sys.exit(f"Cannot read {path}: {error}. Give a file in UTF-8 or UTF-16.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return [text]
    texts = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            texts += [json.loads(line)["text"] + ""] if line.strip() else []
        except (ValueError, KeyError, TypeError):
            sys.exit(f'Line {number} of {path} is not a JSON object with a string under "text".')
    return texts


def make_rows(texts, tokenizer, length, held_out):
    """Rows of `length` tokens: those to train on, and `held_out` others."""
    ids = [token for text in texts for token in [*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id]]
    if len(ids) < 2 * held_out * length:
        sys.exit(f"The data has {len(ids)} tokens. Give at least {2 * held_out * length}, or lower --tokens.")
    rows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[held_out:], rows[:held_out]


def checkpoint_activations(model):
    """Recent transformers has renamed this method, and warns of the old name."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


@torch.no_grad()
def held_out_loss(engine, rows):
    engine.eval()
    mine = rows[dist.get_rank() :: dist.get_world_size()].to(engine.device)
    total = sum(engine(input_ids=row, labels=row).loss for row in mine.split(1))
    dist.all_reduce(total)
    engine.train()
    return total.item() / len(rows)


def main(args):
    truezero.init_distributed()
    first = dist.get_rank() == 0
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows, held_out = make_rows(read_texts(args.data), tokenizer, args.tokens, 4 * dist.get_world_size())

    torch.manual_seed(dist.get_rank())
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
    checkpoint_activations(model)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    model = peft.get_peft_model(model, lora)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": torch.cuda.is_available() and torch.cuda.is_bf16_supported()},
        "optimizer": {"type": "AdamW", "params": {"lr": args.lr}},
        "zero_optimization": {"stage": 3},
    }
    engine, _, loader, _ = truezero.initialize(model=model, config=config, training_data=rows)
    before = held_out_loss(engine, held_out)
    engine.compile()

    batches = truezero.utils.RepeatingLoader(loader)
    with Progress(disable=not first) as progress:
        for step in progress.track(range(1, args.steps + 1), description="Training (the first step compiles)"):
            start, ids = time.perf_counter(), next(batches).to(engine.device)
            loss = engine(input_ids=ids, labels=ids).loss
            engine.backward(loss)
            engine.step()
            if first:
                line = f"step {step:3}  loss {loss.item():.3f}"
                speed = ids.numel() * dist.get_world_size() / (time.perf_counter() - start)
                print(f"{line}  {speed:,.0f} tokens/s  {truezero.utils.memory_in_use() / 2**20:,.0f} MiB per rank")

    with torch.compiler.set_stance("force_eager"):
        after = held_out_loss(engine, held_out)
    with truezero.zero.GatheredParameters(param for param in model.parameters() if param.requires_grad):
        if first:
            adapter = {name: param.detach().cpu() for name, param in model.named_parameters() if param.requires_grad}
            model.save_pretrained(args.output, state_dict=adapter)
            print(f"Held-out loss: {before:.3f} before, {after:.3f} after. The adapter is in {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, help="a text or JSON Lines file")
    parser.add_argument("--output", type=Path, default=Path("output/adapter"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="tokens in a row")
    parser.add_argument("--lr", type=float, default=5e-4)
    main(parser.parse_args())
