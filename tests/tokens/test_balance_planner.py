"""The planner of balance_tokens, on made-up rows."""

import numpy as np
import pytest

from truezero.transforms.balance.planner import Costs, Row, plan_rows

# Attention is free, so a load is a count of tokens times this.
UNIT = 10**9
LINEAR = Costs(UNIT, shares_prefixes=True)


def batches(*ranks):
    """A letter stands for ten tokens, and a digit for as many tens that no other row has."""
    fresh = iter(range(1000, 10**6))

    def row(text):
        parts = ([next(fresh) for _ in range(int(each))] if each.isdigit() else [ord(each)] for each in text)
        return Row(0, np.repeat(np.concatenate(list(parts)), 10))

    return [[row(text) for text in rank.split()] for rank in ranks]


def distinct(rows):
    return len({(row.start, *row.keys[: at + 1]) for row in rows for at in range(len(row.keys))})


def tokens(given, plan):
    hosted = [
        (row, host)
        for rows, hosts in zip(given, plan.hosts, strict=True)
        for row, host in zip(rows, hosts, strict=True)
    ]
    return [distinct([row for row, host in hosted if host == rank]) for rank in range(len(given))]


def planned(*ranks, costs=LINEAR, nodes=None):
    plan = plan_rows(given := batches(*ranks), costs, nodes or [0] * len(ranks))
    return plan, tokens(given, plan)


def test_rows_go_to_the_less_busy_rank():
    assert planned("5 5 5", "1 2 2")[1] == [100, 100]


def test_rows_are_swapped_where_no_single_move_helps():
    assert planned("7 5", "3 5")[1] == [100, 100]


@pytest.mark.parametrize("ranks", [("5 5", "4 6"), ("9", "1"), ("99 99 99 1", "99 99 99")])
def test_nothing_moves_that_does_not_pay(ranks):
    assert not planned(*ranks)[0].moves


def test_rows_with_one_prompt_stay_together():
    plan, counts = planned("aaaaaa1 aaaaaa1 bbbbbb1 bbbbbb1", "1")
    assert plan.hosts[0][0] == plan.hosts[0][1] != plan.hosts[0][2] == plan.hosts[0][3]
    assert sorted(counts) == [80, 90]


def test_rows_with_one_prompt_come_together():
    assert planned("aaaaaa1 bbbbbb1", "aaaaaa1 bbbbbb1")[1] == [80, 80]


def test_a_system_prompt_that_all_rows_have_binds_none():
    assert planned("s5 s5 s5", "s1 s2 s2")[1] == [110, 110]


def test_prompts_count_in_each_row_without_sharing():
    assert not planned("aaaaaa1 bbbbbb1", "aaaaaa1 bbbbbb1", costs=Costs(UNIT, shares_prefixes=False))[0].moves


def test_a_long_row_counts_for_more_than_its_tokens():
    assert planned("9 1 1 1", "2 2 2 2 2 2", costs=Costs(100, shares_prefixes=False))[1] == [90, 150]


@pytest.mark.parametrize("nodes", [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 0]])
def test_a_rank_of_the_same_node_is_preferred(nodes):
    assert sorted(planned("5 5", "1", "1", "1", nodes=nodes)[0].hosts[0]) == [0, nodes.index(0, 1)]


@pytest.mark.parametrize("seed", range(10))
def test_loads_are_those_of_the_distinct_tokens_and_never_rise(seed):
    chance = np.random.default_rng(seed)
    given = [
        [
            Row(int(chance.integers(2)), chance.integers(2, size=chance.integers(12)))
            for _ in range(chance.integers(1, 9))
        ]
        for _ in range(5)
    ]
    plan = plan_rows(given, LINEAR, [0, 0, 0, 1, 1])
    assert [round(load / UNIT) for load in plan.loads] == tokens(given, plan)
    assert max(plan.loads) <= max(plan.home_loads)
    assert {host for hosts in plan.hosts for host in hosts} == set(range(5))
