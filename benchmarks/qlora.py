"""SIMULATED: QLoRA of Llama 2 70B at stage 3 on two 40 GB cards. No GPU is involved. Exits with 1 if it does not fit.

The engine, peft, and bitsandbytes' layers and autograd functions are the real ones. Four of bitsandbytes' kernels are
stood in for: each allocates the real kernel's results, and takes the time of reading its input and writing those.
The card refuses what does not fit, from the first weight that is loaded. Its speeds are an H100's.
"""

import argparse
import functools
import os
import sys

import cost_model
import timeline
import torch
from shapes import sizes_of
from torch.utils._pytree import tree_map_only

import truezero
from truezero.errors import RankError

# bitsandbytes' own `gemm_4bit` calls the last two and then `linear`, as on CUDA for more than 1,536 tokens.
KERNELS = ("quantize_4bit", "quantize_blockwise", "dequantize_4bit", "dequantize_blockwise")


def cost_only(operator, source, *args):
    shapes = operator(*tree_map_only(torch.Tensor, lambda each: torch.empty_like(each, device="meta"), (source, *args)))
    source.amax()  # One kernel reads the input, and one writes each result.
    return tree_map_only(torch.Tensor, lambda like: -source.new_empty((), dtype=like.dtype).expand(like.shape), shapes)


def play(options):
    """The figures of one rank. It makes this process that rank for good."""
    if reason := cost_model.start_simulator(None, options.ranks, options.link * 1e9):
        sys.exit(reason)
    import qlora_model

    import simulator

    for name in KERNELS:
        operator = getattr(torch.ops.bitsandbytes, name).default
        torch.library.register_kernel(operator, "sim", functools.partial(cost_only, operator))
    simulator.use_card(options.memory * 1e9)
    peaks = timeline.follow_peaks()
    config = {
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": options.stage},
        "truezero": {"memory_budget": options.budget} if options.budget else {},
    }
    # truezero has `from_pretrained` load a quantised model inside this context.
    loading = truezero.zero.Init(config=config).of_quantized_weights() if options.stage == 3 else None
    model = qlora_model.build(sizes_of("Llama 2 70B"), torch.device("sim"), loading)
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], fused=True)
    engine = truezero.initialize(model=model, optimizer=optimizer, config=config)[0]
    figures = {"start-up peak GB": peaks()["peak GB"]}
    ids = torch.empty(options.rows, options.tokens, dtype=torch.int64, device="sim")

    def step():
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()

    seconds = cost_model.simulated_seconds(step)
    retries = torch.accelerator.memory_stats()["num_alloc_retries"]
    return figures | peaks() | {"step ms": 1e3 * seconds, "retries": retries, "races": len(simulator.faults())}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--memory", type=float, default=40, help="of a card, in GB (default: 40)")
    parser.add_argument("--link", type=float, default=350, help="GB that a rank sends in a second (default: 350)")
    parser.add_argument("--rows", type=int, default=1, help="in a rank's batch (default: 1)")
    parser.add_argument("--tokens", type=int, default=2048, help="in a row (default: 2048)")
    parser.add_argument("--stage", type=int, default=3, choices=range(4))
    parser.add_argument("--budget", help="a memory budget, such as 90%%")
    options = parser.parse_args()
    if min(options.ranks, options.memory, options.link, options.rows, options.tokens) <= 0:
        parser.error("sizes and counts must be above 0")
    os.environ.update(TRUEZERO_LOG_LEVEL="warning", HF_HUB_OFFLINE="1")  # bitsandbytes would look for CPU kernels.
    print(f"SIMULATED. QLoRA of Llama 2 70B at stage {options.stage}, on {options.ranks} x {options.memory:g} GB.")
    try:
        figures = play(options)
    except (torch.OutOfMemoryError, RankError) as error:
        if isinstance(error, RankError) and "out of memory" not in str(error):  # NCCL's buffers must fit too.
            raise
        sys.exit(f"It does not fit: {error}")
    for name, value in figures.items():
        print(f"{name:17}{value:9,.{int('GB' in name)}f}")
    if figures["races"]:
        sys.exit("The simulator found races between streams.")
    print("It fits.")


if __name__ == "__main__":
    main()
