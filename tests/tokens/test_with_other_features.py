"""Compact tokens and balance_tokens, together with split sequences, experts, compilation, 16 bits and the audit."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from support.auditing import audited, findings
from support.balance import BALANCED, HOME_TOKENS, balance_parity, lopsided, tokens_computed, usual_loss
from support.experts import mixture, spread, tokens_travelling
from support.language import language_model, lengths_seen, settings
from support.padded import COMPACT, distinct_tokens, last_mlp, padded
from support.pool import pooled
from support.training import close, forget_earlier_graphs, masters, parity, seeded, start, train

slow = pytest.mark.slow
LLAMA = language_model(reentrant=False, tie_word_embeddings=True)
MIXTURE = mixture(output_router_logits=True, router_aux_loss_coef=1.0, reentrant=False)


def with_batch(rows):
    return lambda model, rank, step: model(**padded(rows, step)).loss


@pooled(ranks=2)
@pytest.mark.parametrize("rows", ["pairs", pytest.param("groups", marks=slow), pytest.param("gaps", marks=slow)])
def test_a_sequence_group_splits_the_distinct_tokens(rows):
    seen = []
    parity(
        LLAMA,
        settings(sequence_parallel=2, **COMPACT),
        with_batch(rows),
        steps=1,
        prepare=lambda engine: seen.append(lengths_seen(last_mlp(engine.module))),
    )
    assert set(seen[0]) == {(distinct_tokens(rows) + 1 - dist.get_rank()) // 2}


@slow
@pooled(ranks=2)
def test_the_auxiliary_loss_of_split_and_compact_tokens():
    with tokens_travelling():
        parity(MIXTURE, spread(2, ours=COMPACT | {"sequence_parallel": 2}), with_batch("pairs"), steps=2)


@slow
@pooled(ranks=2)
@pytest.mark.parametrize("stage", [1, 3])
def test_rows_and_their_tokens_travel(stage):
    with tokens_travelling():
        assert balance_parity(MIXTURE, config=spread(2, stage, ours=BALANCED)) == ([True, True], "")


@slow
@pooled(ranks=2)
def test_a_rank_with_experts_repeats_its_batch_alone():
    def loss_of(model, rank, step):
        loss = usual_loss(model, rank, step)
        return loss.detach().requires_grad_() if rank else loss

    assert balance_parity(MIXTURE, loss_of, config=spread(2, ours=BALANCED), steps=1)[0] == [True, False]


@slow
@pooled(ranks=2)
def test_moved_rows_compile_no_new_graphs():
    def loss_of(model, rank, step):
        graphs.append(counters["stats"]["unique_graphs"])
        return usual_loss(model, (rank + step) % 3, step)

    graphs = []
    forget_earlier_graphs()
    moves, _ = balance_parity(LLAMA, loss_of, prepare=lambda engine: engine.compile("aot_eager"), steps=4)
    assert moves[0] and graphs[2] == graphs[-1] > 0


@slow
@pooled(ranks=2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_update_in_16_bits_is_that_without_the_key(precision):
    def update(keys):
        engine = start(model := seeded(LLAMA), settings(precision=precision, **keys))
        before, counts = masters(model), tokens_computed(engine)
        train(engine, range(1), usual_loss)
        return torch.cat([(value - before[name]).flatten() for name, value in masters(model).items()]), counts

    (got, counts), (want, _) = update(BALANCED), update(COMPACT)
    assert counts != [HOME_TOKENS[dist.get_rank()]] and (got - want).norm() < 0.02 * want.norm()


@slow
@pooled(ranks=2)
def test_the_audit_finds_nothing(tmp_path):
    assert balance_parity(LLAMA, config=audited(settings(**BALANCED), tmp_path))[0] == [True, True]
    assert not findings(tmp_path)


@slow
@pooled(ranks=2)
def test_the_budget_chunks_and_tiles():
    keys = BALANCED | {"memory_budget": "4GB", "chunked_loss": 7, "tiled_mlp": 9}
    assert balance_parity(LLAMA, config=settings(3, 2, **keys), steps=3) == ([True] * 6, "")


@slow
@pooled(ranks=2)
def test_a_reference_engine_gives_the_policy_s_bits():
    policy = start(seeded(LLAMA), settings(**BALANCED))
    reference = start(seeded(LLAMA).eval(), settings(0, **BALANCED), optimizer=None)
    counts = tokens_computed(policy), tokens_computed(reference)
    inputs = lopsided(policy, dist.get_rank(), 0)
    with torch.no_grad():
        want = reference(**inputs).loss
    close(policy(**inputs).loss.detach(), want, 0)
    assert counts[0] == counts[1] != [HOME_TOKENS[dist.get_rank()]]


@slow
@pooled(ranks=2)
def test_a_pass_that_moves_rows_after_one_that_did_not_wastes_no_all_gather():
    def sent(steps):
        engine = start(seeded(language_model(num_hidden_layers=4)), settings(**BALANCED))
        for is_even in steps:
            before = engine._sharded.world.watchdog.sent_bytes
            train(engine, range(1), with_batch("full") if is_even else usual_loss)
        return engine._sharded.world.watchdog.sent_bytes - before

    assert sent([True] * 4 + [False]) < 1.05 * sent([False] * 3)


@slow
@pooled(ranks=4)
def test_rows_move_between_sequence_groups():
    def loss_of(model, rank, step):
        return usual_loss(model, rank // 2, step)

    assert balance_parity(LLAMA, loss_of, config=settings(sequence_parallel=2, **BALANCED)) == ([True, True], "")
