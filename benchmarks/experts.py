"""Measure expert parallelism beside plain ZeRO-3 on two hosts: the bytes between them, the step's time, and memory.

    python benchmarks/experts.py
    python benchmarks/experts.py --ranks-per-host 2

The model is a Qwen3-MoE with the 128 experts of Qwen3-30B-A3B, 8 for each token, and an eighth of its widths. An eighth
of 4,096 tokens then keeps its proportion of tokens to expert weights. The hosts are network namespaces, which need
Linux, iproute2 and root. Run nothing else meanwhile.
"""

import argparse
import os
import resource
import statistics
import sys
import time

from namespaces import bytes_at_interface, launch

TOKENS, WARM_UP = 512, 2
SIZES = {"vocab_size": 1024, "hidden_size": 256, "moe_intermediate_size": 96, "num_hidden_layers": 4}
SIZES |= {"num_experts": 128, "num_experts_per_tok": 8, "num_attention_heads": 4, "num_key_value_heads": 1}


def measure(size, steps, checkpointing):
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    import truezero

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        # As for a model that does not fit: weights are let go after each use.
        "zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 0},
        "expert_parallel": {"enabled": size > 1, "autoep_size": size},
    }
    torch.manual_seed(0)
    with truezero.zero.Init(config_dict_or_path=config):
        model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**SIZES, head_dim=64, use_cache=False))
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    engine = truezero.initialize(model=model, config=config)[0]
    generator = torch.Generator().manual_seed(engine.global_rank)
    counts, seconds = [bytes_at_interface()], []
    for _ in range(WARM_UP + steps):
        tokens, begun = torch.randint(SIZES["vocab_size"], (1, TOKENS), generator=generator), time.perf_counter()
        engine.backward(loss := engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
        seconds.append(time.perf_counter() - begun)
        counts.append(bytes_at_interface())
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
    if engine.global_rank == 0:
        name, sent = f"Experts over {size}" if size > 1 else "ZeRO-3", (counts[-1] - counts[WARM_UP]) / steps
        figures = f"{sent / 1e6:.1f} MB", f"{statistics.median(seconds[WARM_UP:]):.2f} s", f"{peak:.0f} MiB"
        print(f"| {name} | {' | '.join(figures)} | {loss.item():.5f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks-per-host", type=int, choices=(1, 2), default=1)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--size", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "RANK" in os.environ:
        measure(options.size, options.steps, options.checkpointing)
        return
    print("| | Between the hosts | Step | Peak of a rank | Last loss |\n|---|---|---|---|---|", flush=True)
    for size in (1, 2, 4)[: options.ranks_per_host + 1]:
        launch([__file__, *sys.argv[1:], f"--size={size}"], options.ranks_per_host)


if __name__ == "__main__":
    main()
