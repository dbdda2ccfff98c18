"""Padded batches of SFT, DPO and GRPO in trl's layout, and their losses.

Lengths are log-normal, and widths are rounded to 128 as trl does on an H100. `scale` shrinks both for a CPU.
"""

import math
import random
from typing import NamedTuple

import torch
from torch import nn

WIDTH_MULTIPLE, NO_LABEL = 128, -100


class Job(NamedTuple):
    # The mean and the standard deviation of the real lengths.
    prompt: tuple[int, int]
    answer: tuple[int, int]
    answers_to_a_prompt: int
    pads_prompts: bool = False


JOBS = {
    "sft": Job((173, 200), (350, 390), 1),  # Tulu 2, whose rows have a mean of 523.
    "dpo": Job((427, 600), (330, 190), 2),  # LLaMA-Factory's sample.
    "grpo": Job((500, 250), (400, 300), 4, pads_prompts=True),  # Assumed.
}


def make_batch(job, text, rows, longest, seed, scale=1 / 8):
    """Prompts and answers are stretches of `text`, a tensor of ids. Rows take the prompts in turn, as in DPO."""
    chance, multiple = random.Random(seed), int(scale * WIDTH_MULTIPLE)

    def stretch(mean, deviation, most):
        sigma = math.sqrt(math.log1p((deviation / mean) ** 2))
        length = min(math.ceil(scale * mean * chance.lognormvariate(-(sigma**2) / 2, sigma)), most)
        return text[chance.randrange(len(text) - length) :][:length]

    def padded(parts, side):
        width = math.ceil(max(map(len, parts)) / multiple) * multiple
        gaps = ((width - len(part), 0) if side == "left" else (0, width - len(part)) for part in parts)
        return torch.stack(
            [nn.functional.pad(part, gap, value=NO_LABEL) for part, gap in zip(parts, gaps, strict=True)]
        )

    prompts = [stretch(*job.prompt, longest - 8) for _ in range(rows // job.answers_to_a_prompt)]
    prompts *= job.answers_to_a_prompt
    answers = [stretch(*job.answer, longest - len(prompt)) for prompt in prompts]
    prompts = list(padded(prompts, "left")) if job.pads_prompts else prompts
    ids = padded([torch.cat(pair) for pair in zip(prompts, answers, strict=True)], "right")
    in_prompt = torch.arange(ids.shape[1]) < torch.tensor([[len(prompt)] for prompt in prompts])
    mask = (ids != NO_LABEL).long()
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(in_prompt, NO_LABEL)}


class JobLoss(nn.Module):
    """Calls the decoder and scores only the labels, as trl does on a GPU. `flat` lays the rows end to end first."""

    def __init__(self, model, name, flat):
        super().__init__()
        self.model, self.name, self.flat = model, name, flat

    def forward(self, input_ids, attention_mask, labels):
        decoder, targets = self.model.get_decoder(), labels.roll(-1, 1)
        is_scored = targets != NO_LABEL
        if self.flat:
            is_real, positions = attention_mask != 0, attention_mask.cumsum(1) - 1
            output = decoder(input_ids[is_real][None], position_ids=positions[is_real][None], use_cache=False)
            hidden = output.last_hidden_state[0, is_scored[is_real]]
        else:
            hidden = decoder(input_ids, attention_mask, use_cache=False).last_hidden_state[is_scored]
        logits = self.model.get_output_embeddings()(hidden).float()
        surprise = nn.functional.cross_entropy(logits, targets[is_scored], reduction="none")
        of_rows = surprise.new_zeros(len(labels)).index_add(0, is_scored.nonzero()[:, 0], surprise)
        if self.name == "dpo":  # With no reference model, whose pass would cost each engine alike.
            chosen, rejected = of_rows.chunk(2)
            return {"loss": nn.functional.softplus(0.01 * (chosen - rejected)).mean()}
        weights = torch.linspace(-1, 1, len(labels), device=labels.device) if self.name == "grpo" else 1
        return {"loss": (weights * of_rows).sum() / len(surprise)}
