"""Fine-tunes SmolLM2-135M with LoRA on its full 8,192 tokens, in about 3 GB on CPU.

truezero run --nproc-per-node 1 examples/long_context.py [--data FILE]
truezero run --nproc-per-node 2 examples/long_context.py --sequence-parallel 2
"""

import argparse
import sys
import time
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from finetune import checkpoint_activations, read_texts

import truezero


def make_rows(texts, tokenizer, length, held_out):
    """Rows of `length` tokens: those to train on, and `held_out` others."""
    ids = [token for text in texts for token in [*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id]]
    if len(ids) < 2 * held_out * length:
        sys.exit(f"The data has {len(ids)} tokens. Give at least {2 * held_out * length}, or lower --tokens.")
    rows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[held_out:], rows[:held_out]


def main(args):
    truezero.init_distributed()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows, _ = make_rows(read_texts(args.data), tokenizer, args.tokens, held_out=1)

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
    checkpoint_activations(model)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": torch.cuda.is_available() and torch.cuda.is_bf16_supported()},
        "optimizer": {"type": "AdamW", "params": {"lr": 5e-4}},
        "zero_optimization": {"stage": 3},
        "truezero": {
            "chunked_loss": True,
            "tiled_mlp": True,
            "offload_activations": True,
            "sequence_parallel": args.sequence_parallel,
        },
    }
    # The loader gives the ranks that share a sequence the same rows.
    engine, _, loader, _ = truezero.initialize(model=model.train(), config=config, training_data=rows)

    batches = truezero.utils.RepeatingLoader(loader)
    for step in range(1, args.steps + 1):
        start, ids = time.perf_counter(), next(batches).to(engine.device)
        loss = engine(input_ids=ids, labels=ids).loss
        memory = truezero.utils.memory_in_use()
        engine.backward(loss)
        engine.step()
        if dist.get_rank() == 0:
            seconds = time.perf_counter() - start
            print(f"step {step}  loss {loss.item():.3f}  {seconds:.1f} s  {memory / 2**20:,.0f} MiB after forward")

    with truezero.zero.GatheredParameters(param for param in model.parameters() if param.requires_grad):
        if dist.get_rank() == 0:
            adapter = {name: param.detach().cpu() for name, param in model.named_parameters() if param.requires_grad}
            model.save_pretrained(args.output, state_dict=adapter)
            print(f"The adapter is in {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, help="a text or JSON Lines file")
    parser.add_argument("--output", type=Path, default=Path("output/long-adapter"))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=8192, help="tokens in a row")
    parser.add_argument("--sequence-parallel", type=int, default=1, help="how many ranks share each row")
    main(parser.parse_args())
