"""What bad pairs share is reported as a lead, unless chance explains it."""

import random
from itertools import combinations

import pandas as pd
import pytest

from fabric import names, simulate, slow_nodes
from rackbook.node_pairs import answer, explain, link_table
from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.findings.leads import find_leads


def leads(verdicts):
    return [found.subjects for found in explain(verdicts) if found.code == "lead"]


def with_slots(count, is_slow, seed=0):
    """Logs of all pairs, where each end ran on a random one of 8 GPUs."""
    draw, rows = random.Random(seed), []
    for a, b in combinations(names(count), 2):
        slots = [f"0000:{draw.randrange(8)}0:00" for _ in "ab"]
        rate = 20 if is_slow(draw, {(a, slots[0]), (b, slots[1])}) else 50
        rows.append((a, b, *slots, rate))
    columns = ["node_a", "node_b", "bus_ids_a", "bus_ids_b", "busbw_gb_s"]
    return Verdicts(pd.DataFrame(rows, columns=columns))


def test_a_slot_that_is_sometimes_slow_on_any_node_is_a_lead_also_in_the_saved_table():
    def is_slow(draw, ends):
        return "0000:30:00" in dict(ends).values() and draw.random() < 0.3

    verdicts = with_slots(16, is_slow)
    assert leads(verdicts) == leads(link_table(verdicts)) == [["0000:30:00"]]
    assert ("0000:30:00" in answer(verdicts), verdicts.excluded) == (True, [])


def test_one_gpu_of_one_node_is_a_lead():
    verdicts = with_slots(40, lambda _, ends: ("node5", "0000:30:00") in ends)
    assert len(verdicts.suspects) >= 3
    assert leads(verdicts) == [["node5", "0000:30:00"]]


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_node_that_is_bad_with_a_few_partners_is_a_lead_and_is_not_excluded(share):
    def bad_with_four(a, b, *_):
        return share if b == "node9" and a in names(4) else 1

    verdicts = simulate(12, bad_with_four, rails=2)
    assert (leads(verdicts), verdicts.excluded) == ([["node9"]], [])


def test_a_node_that_passes_its_retests_is_still_a_lead():
    verdicts = simulate(12, lambda *at: 0 if "node3" in at and not at[3] and at[1] < "node7" else 1)
    assert leads(verdicts) == [["node3"]]


def test_slow_pairs_on_one_rail_are_a_lead_but_pairs_that_fail_on_all_rails_are_not():
    bad = list(zip(names(10)[::2], names(10)[1::2], strict=True))
    on_one = simulate(10, lambda a, b, rail, _: 0.5 if (a, b) in bad and rail == 2 else 1, rails=4)
    assert leads(on_one) == [["rail 2"]]
    assert leads(simulate(10, lambda a, b, *_: 0 if (a, b) in bad else 1, rails=4)) == []


def test_the_pairs_of_a_faulty_node_give_no_lead():
    assert leads(simulate(8, slow_nodes({"node3"}))) == []


@pytest.mark.slow
def test_slow_pairs_at_random_places_seldom_give_a_lead():
    surveys = (with_slots(12, lambda draw, _: draw.random() < 0.1, seed) for seed in range(40))
    assert sum(bool(find_leads(verdicts)) for verdicts in surveys) <= 3
