"""Trains with trl's DPOTrainer and a DeepSpeed config. The script knows nothing of truezero. Compare:

truezero run --nproc-per-node 2 examples/dpo.py
truezero run --nproc-per-node 2 --fast examples/dpo.py
"""

import argparse
import math
import random
import time
from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers
import trl

# The mean and the standard deviation, in tokens, of the prompts and answers in LLaMA-Factory's sample of DPO data.
PROMPTS, ANSWERS, MAX_LENGTH = (427, 600), (330, 190), 1024


def preference_pairs(tokenizer, count, scale):
    """Stretches of Python's help texts, of log-normal lengths. The chosen answer continues the prompt."""
    ids = tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    chance = random.Random(0)

    def turn(role, start, mean, deviation):
        sigma = math.sqrt(math.log(1 + (deviation / mean) ** 2))
        length = math.ceil(scale * min(mean * chance.lognormvariate(-(sigma**2) / 2, sigma), MAX_LENGTH))
        return [{"role": role, "content": tokenizer.decode(ids[start : start + length]).strip()}], start + length

    for _ in range(count):
        here, elsewhere = (chance.randrange(len(ids) - 2 * MAX_LENGTH) for _ in range(2))
        prompt, end = turn("user", here, *PROMPTS)
        chosen, rejected = (turn("assistant", start, *ANSWERS)[0] for start in (end, elsewhere))
        yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}


class Stopwatch(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.start = time.perf_counter()

    def on_train_end(self, args, state, control, **kwargs):
        if state.is_world_process_zero:
            print(f"{state.global_step} steps took {time.perf_counter() - self.start:.1f} s")


def main(options):
    has_gpu = torch.cuda.is_available()
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    args = trl.DPOConfig(
        options.output,
        deepspeed=dict.fromkeys(auto, "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}},
        per_device_train_batch_size=options.pairs,
        num_train_epochs=1,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        bf16=has_gpu,
        use_cpu=not has_gpu,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    pairs = preference_pairs(tokenizer, options.steps * options.pairs * args.world_size, options.scale)
    trainer = trl.DPOTrainer(
        options.model,
        args=args,
        train_dataset=datasets.Dataset.from_list(list(pairs)),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]),
        callbacks=[Stopwatch()],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--output", default="output/dpo")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--pairs", type=int, default=4, help="pairs in a rank's batch")
    parser.add_argument("--scale", type=float, default=1 / 8, help="lengths as a share of real ones; 1 suits a GPU")
    main(parser.parse_args())
