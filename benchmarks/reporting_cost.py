"""What the reports add to a step, on a Llama of 30 blocks that is so narrow that the host does all the work.

    truezero run --num_gpus 2 benchmarks/reporting_cost.py 2> /dev/null

The cost depends on the number of blocks and not on their width, and the noise of a real step would hide it. The engines
take turns, and each figure is the mean of the middle half of the differences within a round.
"""

import random
import statistics
import tempfile
import time

import torch
import transformers

import truezero
from truezero.features.monitor.late_ranks import LateRanks

WARM_UP, ROUNDS = 5, 120


def engine_with(settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 30, "num_attention_heads": 2}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0},
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))
    return truezero.initialize(model=model, config=config | settings)[0]


def step_ms(engine):
    tokens = torch.randint(64, (1, 8), device=engine.device)
    start = time.perf_counter()
    engine.backward(engine(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss)
    engine.step()
    return 1e3 * (time.perf_counter() - start)


def main(folder):
    cases = {
        "No reports": {},
        "The defaults": {},
        "A step between reports": {"steps_per_print": 10**6},
        "A step that prints its line": {"steps_per_print": 1},
        "A step that csv_monitor records": {"csv_monitor": {"enabled": True, "output_path": folder}},
    }
    engines = {name: engine_with(settings) for name, settings in cases.items()}
    extensions = engines["No reports"]._sharded.extensions
    extensions[:] = [each for each in extensions if not isinstance(each, LateRanks)]
    order, rounds = random.Random(0), []
    for _ in range(WARM_UP + ROUNDS):
        rounds.append({name: step_ms(engines[name]) for name in order.sample(list(cases), len(cases))})
    if torch.distributed.get_rank() == 0:
        print(f"No reports: {statistics.median(each['No reports'] for each in rounds):.1f} ms a step")
        for name in list(cases)[1:]:
            added = sorted(each[name] - each["No reports"] for each in rounds[WARM_UP:])
            print(f"{name}: {statistics.fmean(added[ROUNDS // 4 : -ROUNDS // 4]):+.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
