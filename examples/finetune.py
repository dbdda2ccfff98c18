"""Fine-tunes a language model with LoRA, ZeRO-3, activation checkpointing and compilation, and merges the result.

truezero run --fast --nproc-per-node 2 examples/finetune.py [--model NAME] [--data FILE --prompt TEXT]
"""

import argparse
import json
import math
import random
import subprocess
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

QUESTION = "You explain Python in one sentence.\nQuestion: What does {} do?\nAnswer:"
HELD_OUT = "str.upper"


def questions():
    """A question about each of some built-in functions, answered by the first line of its docstring."""
    owners = (str, list, dict, set, math, random)
    docs = {f"{each.__name__}.{name}": getattr(each, name).__doc__ for each in owners for name in dir(each)}
    lines = {name: doc.splitlines()[0] for name, doc in docs.items() if doc and "._" not in name and name != HELD_OUT}
    return [f"{QUESTION.format(name)} {line}" for name, line in lines.items() if line.endswith(".")]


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
    """A row for each text, or for each `length` tokens of a long one: those to train on, and `held_out` others."""
    texts = ([*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id] for text in texts)
    rows = [torch.tensor(ids[at : at + length]) for ids in texts for at in range(0, len(ids) - 1, length)]
    if len(rows) < 2 * held_out:
        sys.exit(f"The data makes {len(rows)} rows. Give at least {2 * held_out}, or lower --tokens.")
    random.Random(0).shuffle(rows)
    return rows[held_out:], rows[:held_out]


def padded(rows):
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return transformers.BatchEncoding({"input_ids": labels.relu(), "attention_mask": labels >= 0, "labels": labels})


def checkpoint_activations(model):
    """Recent transformers has renamed this method, and warns of the old name."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


@torch.no_grad()
def held_out_loss(engine, rows):
    engine.eval()
    loss = engine(**padded(rows[dist.get_rank() :: dist.get_world_size()]).to(engine.device)).loss
    dist.all_reduce(loss)
    engine.train()
    return loss.item() / dist.get_world_size()


def answer(model, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=24, do_sample=False, use_cache=True, pad_token_id=0)
    return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def main(args):
    truezero.init_distributed()
    first = dist.get_rank() == 0
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    texts = read_texts(args.data) if args.data else questions()
    rows, held_out = make_rows(texts, tokenizer, args.tokens, 4 * dist.get_world_size())

    torch.manual_seed(dist.get_rank())
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
    old_answer = first and answer(model, tokenizer, args.prompt)
    checkpoint_activations(model)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, lora)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "bf16": {"enabled": torch.cuda.is_available() and torch.cuda.is_bf16_supported()},
        "optimizer": {"type": "AdamW", "params": {"lr": args.lr}},
        "zero_optimization": {"stage": 3},
    }
    engine, _, loader, _ = truezero.initialize(model=model, config=config, training_data=rows, collate_fn=padded)
    before = held_out_loss(engine, held_out)
    engine.compile()

    batches = truezero.utils.RepeatingLoader(loader)
    with Progress(disable=not first) as progress:
        for step in progress.track(range(1, args.steps + 1), description="Training (the first step compiles)"):
            start, batch = time.perf_counter(), next(batches).to(engine.device)
            loss = engine(**batch).loss
            engine.backward(loss)
            engine.step()
            if first:
                line = f"step {step:3}  loss {loss.item():.3f}"
                speed = batch.attention_mask.sum().item() * dist.get_world_size() / (time.perf_counter() - start)
                print(f"{line}  {speed:,.0f} tokens/s  {truezero.utils.memory_in_use() / 2**20:,.0f} MiB per rank")

    with torch.compiler.set_stance("force_eager"):
        after = held_out_loss(engine, held_out)
    engine.save_checkpoint(args.output / "run", "last", exclude_frozen_parameters=True)
    dist.destroy_process_group()
    if first:
        export = [sys.executable, "-m", "truezero", "export", "--merge", args.output / "run", args.output / "merged"]
        subprocess.run(export, check=True)
        merged = transformers.AutoModelForCausalLM.from_pretrained(args.output / "merged")
        print(f"Held-out loss: {before:.3f} before, {after:.3f} after.\nPrompt: {args.prompt!r}")
        print(f"Before: {old_answer!r}\nAfter:  {answer(merged, tokenizer, args.prompt)!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, help="a text or JSON Lines file")
    parser.add_argument("--prompt", default=QUESTION.format(HELD_OUT), help="what to ask before and after")
    parser.add_argument("--output", type=Path, default=Path("output"), help="gets the folders run and merged")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens in a row")
    parser.add_argument("--lr", type=float, default=5e-4)
    main(parser.parse_args())
