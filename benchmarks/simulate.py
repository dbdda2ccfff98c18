"""SIMULATED: one rank of a large job, on torch's fake process group, which moves no data. No GPU is involved.

Memory at full size is `truezero plan`'s, from meta and fake tensors. The real engine then runs on a model of the same
depth and a fraction of the width, along the path that NCCL takes. That gives its start-up time and its Python cost per
step, which do not depend on the width, and a check of the plan at that number of ranks.
"""

import argparse
import functools
import itertools
import os
import statistics
import time
import warnings

import torch
import torch.distributed as dist
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

import truezero
from truezero.config import load_settings
from truezero.features.memory.estimate import estimate
from truezero.features.memory.tracing import language_loss, trace_activations

SHAPES = {
    "7B": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "heads": (32, 32)},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "heads": (64, 8)},
}
JOBS = ("7B:8", "70B:1024")
TOKENS = 4096
# DeepSpeed's defaults, in elements.
LIMITS = {
    "stage3_max_live_parameters": 10**9,
    "stage3_max_reuse_distance": 10**9,
    "stage3_prefetch_bucket_size": 5 * 10**7,
    "stage3_param_persistence_threshold": 10**5,
    "reduce_bucket_size": 1 << 21,
}


def llama(size, narrower=1):
    shape = SHAPES[size]
    heads, key_heads = shape["heads"]
    config = transformers.LlamaConfig(
        hidden_size=shape["hidden_size"] // narrower,
        intermediate_size=shape["intermediate_size"] // narrower,
        vocab_size=32000 // narrower,
        num_hidden_layers=shape["num_hidden_layers"],
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        max_position_embeddings=TOKENS,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def stage_3(narrower=1):
    """The limits shrink with the matrices, so that the same weights are prefetched and kept."""
    limits = {key: max(limit // narrower**2, 1) for key, limit in LIMITS.items()}
    limits["stage3_param_persistence_threshold"] = LIMITS["stage3_param_persistence_threshold"] // narrower // 10
    return {
        "bf16": {"enabled": narrower == 1},  # Most CPUs are slow in bf16.
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": {"stage": 3, **(limits if narrower > 1 else {})},
    }


def pretend_to_be_one_of(ranks):
    if dist.is_initialized():
        dist.destroy_process_group()
    os.environ.update(DS_ACCELERATOR="cpu")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    dist.all_to_all, dist.all_reduce = _all_to_all, _all_reduce


def _all_reduce(tensor, plain=dist.all_reduce, **options):
    """Bytes are a parameter that is being put together. Stand in for the other ranks' pieces: 0x3C3C is about 0.01."""
    if tensor.dtype == torch.uint8:
        tensor.fill_(0x3C)
    return plain(tensor, **options)


def _all_to_all(incoming, outgoing, group, async_op):
    """The fake group's own takes only parts of equal size."""
    for part in incoming:
        if part.numel():
            part.fill_(0.01)
    return dist.all_reduce(incoming[0], group=group, async_op=async_op)


def planned(build, config, loss_of):
    """A function from the number of ranks to the estimate."""
    settings = load_settings(config)
    with torch.device("meta"):
        model = build()
    return functools.partial(estimate, model, settings, trace=trace_activations(model, settings, loss_of))


@functools.cache
def planner(size, narrower, tokens):
    return planned(lambda: llama(size, narrower), stage_3(narrower), lambda model: language_loss(model, tokens))


def _quiet_moment():
    """With no allocation so near that the profiler's clock could put it on the wrong side."""
    time.sleep(0.01)
    moment = time.time_ns()
    time.sleep(0.01)
    return moment


def measured(build, config, loss_of):
    """The allocator's bytes just before the second update and at their peak, and the bytes sent in that step."""
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd._enable_record_function(False)  # Only allocations, not the millions of operators.
        with truezero.zero.Init(config=config, enabled=config["zero_optimization"]["stage"] == 3):
            model = build()
        engine = truezero.initialize(model=model, config=config)[0]
        watch, first = engine._sharded.world.watchdog, _quiet_moment()
        for _ in range(2):
            sent = watch.sent_bytes
            for _ in range(engine.gradient_accumulation_steps()):
                engine.backward(loss_of(engine))
                update = _quiet_moment()
                engine.step()
        torch.autograd._enable_record_function(True)
    if engine.skipped_steps:
        raise RuntimeError("The fake process group left values that are not finite, so updates were skipped.")
    events = profile.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    levels = zip(changes, itertools.accumulate(nbytes for _, nbytes in changes), strict=True)
    peak = max(level for (moment, _), level in levels if moment >= first)
    state = sum(nbytes for moment, nbytes in changes if moment < update)
    return state, peak, watch.sent_bytes - sent


def step_seconds(step, waited=lambda: 0.0):
    seconds = []
    for _ in range(6):
        start = time.perf_counter() - waited()
        step()
        seconds.append(time.perf_counter() - waited() - start)
    return statistics.median(seconds[2:])


def timed(build, config, loss_of):
    """Start-up seconds, the engine's seconds per step beyond forward and backward alone, and its rounds per step.

    Time inside the fake group's calls is left out: it is spent on copies that stand in for other ranks' data.
    """
    plain = build()

    def plain_step():
        loss_of(plain).backward()
        plain.zero_grad()

    alone = step_seconds(plain_step)
    start = time.perf_counter()
    with truezero.zero.Init(config=config):
        model = build()
    engine = truezero.initialize(model=model, config=config)[0]
    world = engine._sharded.world
    start_up = time.perf_counter() - start - world.watchdog.waited_seconds
    rounds, post = [], world.coordinator._post

    def counted_post(*args):
        rounds[-1] += 1
        post(*args)

    world.coordinator._post = counted_post

    def step():
        rounds.append(0)
        engine.backward(loss_of(engine))
        engine.step()

    return start_up, step_seconds(step, lambda: world.watchdog.waited_seconds) - alone, rounds[-1]


def simulate(size, ranks):
    full = planner(size, 1, TOKENS)(ranks)
    narrower = SHAPES[size]["hidden_size"] // 128
    narrow = (lambda: llama(size, narrower)), stage_3(narrower)

    def loss_of(model):
        return language_loss(model, 8)

    pretend_to_be_one_of(ranks)
    start_up, cost, rounds = timed(*narrow, loss_of)
    _, peak, _ = measured(*narrow, loss_of)
    return {
        "Model": f"Llama 2 {size}",
        "Ranks": f"{ranks:,}",
        "Model state, GB": f"{(full.weights + full.gradients + full.optimizer) / 1e9:.1f}",
        "Peak, GB": f"{full.peak / 1e9:.1f}",
        "Narrow peak, plan / engine": f"{planner(size, narrower, 8)(ranks).peak / peak:.2f}",
        "Start-up, s": f"{start_up:.1f}",
        "Python per step, ms": f"{1000 * cost:.0f}",
        "Rounds per step": str(rounds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="SIZE:RANKS", help=f"default: {' '.join(JOBS)}")
    jobs = [job.partition(":")[::2] for job in parser.parse_args().jobs]
    if any(size not in SHAPES or not ranks.isdecimal() or not int(ranks) for size, ranks in jobs):
        parser.error(f"a job is a size ({' or '.join(SHAPES)}) and a number of ranks, as in 7B:8")
    torch.set_num_threads(1)
    time.perf_counter = time.thread_time  # CPU time, also in the engine's own count of time inside collectives.
    warnings.simplefilter("ignore", FutureWarning)
    os.environ["TRUEZERO_LOG_LEVEL"] = "error"
    print(f"SIMULATED. Stage 3, bf16, AdamW, gradient checkpointing, {TOKENS:,} tokens per rank.\n")
    for position, (size, ranks) in enumerate(jobs):
        row = simulate(size, int(ranks))
        for cells in [row, ["---"] * len(row)] * (not position) + [row.values()]:
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
