"""What RL adds to training, on CPU ranks: generating, and streaming the weights to an inference server.

    truezero run --num_gpus 2 benchmarks/rl.py

`smol` is SmolLM2-135M in bf16. `narrow` is as deep and a ninth as wide, so that the host sets its pace, as it does when
a GPU generates. Engines take turns, and each figure is the median of the rounds. Run nothing else meanwhile.
"""

import argparse
import statistics
import time

import contenders
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import truezero

ROWS, PROMPT = 4, 32
SIZES = {"smol": {}, "narrow": {"hidden_size": 64, "intermediate_size": 171, "head_dim": 8, "vocab_size": 1024}}


def build(size):
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(contenders.SMOL, **SIZES[size])
    if size == "narrow":
        config.num_attention_heads, config.num_key_value_heads = 8, 2
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def with_fsdp2(model):
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def with_truezero(model, **own):
    """The limits keep nothing gathered, as the default ones do for most of a large model."""
    zero = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 1000}
    config = {"train_micro_batch_size_per_gpu": ROWS, "bf16": {"enabled": True}, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    engine = truezero.initialize(model=model, optimizer=optimizer, config=config | {"truezero": own})[0]
    for _ in range(3):
        engine.backward(engine(prompts(), labels=prompts(), use_cache=False).loss)
        engine.step()
    return engine


def prompts():
    return torch.randint(3, 1024, (ROWS, PROMPT), generator=torch.Generator().manual_seed(dist.get_rank()))


def generating(model, tokens):
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    return lambda: model.eval().generate(prompts(), attention_mask=torch.ones(ROWS, PROMPT), **options)


def streaming(plain, fsdp2, engine):
    """Each way copies every weight into the server's, which are those of `plain`."""
    server = [param.detach() for param in plain.parameters()]

    def in_groups(size):
        pairs = list(zip(server, engine.module.parameters(), strict=True))
        for group in (pairs[at : at + size] for at in range(0, len(pairs), size)):
            with truezero.zero.GatheredParameters([param for _, param in group]):
                for target, param in group:
                    target.copy_(param.data)

    def from_fsdp2():
        for target, param in zip(server, fsdp2.parameters(), strict=True):
            target.copy_(param.detach().full_tensor())

    return {
        "truezero, all at once": lambda: in_groups(len(server)),
        "truezero, one by one": lambda: in_groups(1),
        "fsdp2, one by one": from_fsdp2,
    }


def race(title, ways, rounds):
    seconds = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, work in ways.items():
            dist.barrier()
            start = time.perf_counter()
            work()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, median in medians.items() if dist.get_rank() == 0 else ():
        print(f"| {title} | {name} | {median:.3f} s | {median / next(iter(medians.values())):.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", default=list(SIZES), help=", ".join(SIZES))
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--rounds", type=int, default=3)
    args, _ = parser.parse_known_args()
    truezero.init_distributed()
    for size in args.sizes:
        plain, fsdp2 = build(size), with_fsdp2(build(size))
        sharded, budgeted = with_truezero(build(size)), with_truezero(build(size), memory_budget="90%")
        models = {"unsharded": plain, "truezero+auto": budgeted.module, "truezero": sharded.module, "fsdp2": fsdp2}
        race(f"{size}, generate", {name: generating(each, args.tokens) for name, each in models.items()}, args.rounds)
        budgeted.destroy()
        fsdp2.reshard()
        race(f"{size}, stream", streaming(plain, fsdp2, sharded), 3 * args.rounds)
        sharded.destroy()


if __name__ == "__main__":
    main()
