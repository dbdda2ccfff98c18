"""The line that suggests `fast`, and the one that says what it has saved."""

from unittest import mock

import pytest
import torch

import truezero
from support.language import language_model, settings
from support.pool import pooled
from support.training import seeded, start, train

slow = pytest.mark.slow


def batch(kind, rank):
    ids = torch.randint(3, 61, (2, 20), generator=torch.Generator().manual_seed(rank))
    ids[:, 0], mask = torch.tensor([3, 4]), torch.ones_like(ids)
    if kind == "pairs":  # 8 tokens are a repeated prompt, and 8 are padding.
        ids[1, :8], ids[:, 8], mask[1, 12:] = ids[0, :8], torch.tensor([3, 4]), 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def lines_about_tokens(kind, **ours):
    engine = start(seeded(language_model(reentrant=False)), settings(**ours))
    with mock.patch.object(truezero.log, "inform") as inform:
        train(engine, range(5), lambda model, rank, step: model(**batch(kind, rank)).loss)
    engine.destroy()
    return [call.args[0] for call in inform.call_args_list if "okens" in call.args[0]]


@pooled
def test_a_wasteful_run_is_told_of_fast_once():
    (line,) = lines_about_tokens("pairs")
    assert line.startswith("40% of this run's tokens") and "--fast" in line


@slow
@pytest.mark.parametrize(("kind", "ours"), [("full", {}), ("pairs", {"fast": False})])
@pooled
def test_no_hint_for_full_rows_or_after_an_explicit_no(kind, ours):
    assert not lines_about_tokens(kind, **ours)


@pooled
def test_fast_says_once_what_it_has_saved():
    expected = "Tokens saved in the first 3 steps: 40% of the batches, and 40% on the busiest rank."
    assert lines_about_tokens("pairs", fast=True) == [expected]
