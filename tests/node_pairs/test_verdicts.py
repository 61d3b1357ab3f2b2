"""Each kind of fault on a simulated network is reported as that kind, with no other fault."""

import io
import random
from itertools import combinations

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabric import boundary, names, simulate, slow_nodes
from rackbook.node_pairs import answer, explain, link_table, metrics, pair_table, plot_map
from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.schedule import round_robin

both_modes = pytest.mark.parametrize(
    ("count", "mode"), [(8, "all"), (9, "screen"), (200, "screen")]
)


def png(figure):
    figure.savefig(image := io.BytesIO(), format="png", dpi=180)
    return image.getvalue()


def faults(verdicts):
    return [(found.code, found.subjects) for found in explain(verdicts) if found.level == "problem"]


@given(st.integers(2, 40))
def test_rounds_of_disjoint_pairs_cover_every_pair_once(count):
    rounds = list(round_robin(names(count)))
    assert len(rounds) == count - 1 + count % 2
    assert sorted(pair for pairs in rounds for pair in pairs) == sorted(
        combinations(names(count), 2)
    )
    assert all(len({n for pair in pairs for n in pair}) == 2 * len(pairs) for pairs in rounds)


@pytest.mark.slow
@given(st.integers(4, 40), st.sampled_from(["all", "screen"]), st.data())
def test_up_to_two_slow_nodes_are_named_and_no_other(count, mode, data):
    slow = data.draw(st.sets(st.sampled_from(names(count)), max_size=2))
    verdicts = simulate(count, slow_nodes(slow), mode=mode, seed=data.draw(st.integers(0, 99)))
    assert set(verdicts.excluded) == slow
    assert sorted(faults(verdicts)) == [("slow-node", [node]) for node in sorted(slow)]


def test_a_screen_of_1024_nodes_takes_three_rounds_and_one_retest_per_suspect():
    slow = set(random.Random(0).sample(names(1024), 10))
    verdicts = simulate(1024, slow_nodes(slow, 0.8), mode="auto", noise=0.03)
    rounds = verdicts.samples.groupby("alone")["round"].nunique()
    assert set(verdicts.excluded) == slow
    assert rounds[False] == 3
    assert 10 <= rounds[True] <= 14
    assert len(png(plot_map(verdicts))) < 1e6


@both_modes
def test_a_slow_pair_blames_neither_end(count, mode):
    verdicts = simulate(count, lambda *at: 0.5 if at[:2] == ("node3", "node4") else 1, mode=mode)
    assert faults(verdicts) == [("slow-pair", ["node3", "node4"])]
    assert list(pair_table(verdicts)["verdict"]).count("slow") == 1


@both_modes
def test_one_bad_nic_is_a_slow_rail(count, mode):
    verdicts = simulate(
        count,
        lambda a, b, rail, _: 0.5 if rail == 2 and "node5" in (a, b) else 1,
        mode=mode,
        rails=4,
    )
    assert faults(verdicts) == [("slow-rail", ["node5"])]
    assert "rail 2" in explain(verdicts)[0].text
    assert set(pair_table(verdicts).query("verdict == 'slow'")["rail"]) == {2}


@pytest.mark.parametrize("count", [2, 6])
def test_a_rail_that_is_slow_everywhere_blames_no_node(count):
    verdicts = simulate(count, lambda a, b, rail, _: 0.5 if rail == 1 else 1, rails=4)
    assert (faults(verdicts), verdicts.excluded) == ([("slow-rail", [])], [])


@pytest.mark.parametrize(
    ("count", "mode", "behind"),
    [(4, "all", 2), (8, "all", 2), (8, "all", 4), (256, "screen", 16), (256, "screen", 128)],
)
def test_a_slow_switch_is_a_boundary_and_blames_no_node(count, mode, behind):
    group = set(names(count)[-behind:])
    verdicts = simulate(count, boundary(group), mode=mode)
    found = dict(faults(verdicts))
    assert not verdicts.excluded
    named = set(found["slow-boundary"])
    assert named <= group or (2 * behind == count and not named & group)
    assert len(named) >= 0.6 * behind


@pytest.mark.parametrize("seed", range(3))
def test_a_screen_blames_nobody_where_switches_do_not_follow_the_names(seed):
    group = set(random.Random(seed).sample(names(256), 100))
    assert not simulate(256, boundary(group), mode="screen", seed=seed).excluded


@pytest.mark.parametrize("count", [16, 32])
def test_several_switches_blame_no_node(count):
    def share(a, b, *_):
        return 1 if len({(int(node[4:]) - 1) * 4 // count for node in (a, b)}) == 1 else 0.8

    verdicts = simulate(count, share)
    assert [code for code, _ in faults(verdicts)] == ["slow-boundary"]
    assert "3 groups" in explain(verdicts)[0].text


def test_a_few_fast_pairs_among_slow_ones_are_inconclusive():
    for verdicts in (
        simulate(8, slow_nodes(names(5))),
        simulate(4, lambda a, b, rail, _: 0.5 if rail else 1, rails=8),
    ):
        assert [found.code for found in explain(verdicts)] == ["inconclusive"]


def test_one_good_measurement_hides_neither_a_slow_node_nor_corrupt_data():
    slow, fine = simulate(5, slow_nodes({"node3"})).samples, simulate(5).samples
    launches = [rows.assign(launch=at, trial=at) for at, rows in enumerate([slow, fine, slow])]
    assert Verdicts(pd.concat(launches, ignore_index=True), 0.1, "").excluded == ["node3"]
    damaged = fine.head(1).assign(busbw_gb_s=float("nan"), error="damaged", corrupt=True)
    verdicts = Verdicts(pd.concat([damaged, fine], ignore_index=True), 0.1, "")
    assert [code for code, _ in faults(verdicts)] == ["failed-pair"]


def test_a_slow_node_is_still_named_beside_a_boundary():
    across, slow = boundary(names(4)), slow_nodes({"node8"}, 0.3)
    verdicts = simulate(8, lambda *at: min(across(*at), slow(*at)))
    assert sorted(code for code, _ in faults(verdicts)) == ["slow-boundary", "slow-node"]
    assert verdicts.excluded == ["node8"]


@both_modes
def test_a_node_that_passes_its_retest_is_not_blamed(count, mode):
    verdicts = simulate(count, lambda *at: 0.5 if "node3" in at and not at[3] else 1, mode=mode)
    assert faults(verdicts) == []
    assert "pair-recovered" in [found.code for found in explain(verdicts)]


def test_congestion_from_the_test_itself_is_a_warning_and_needs_few_retests():
    across = boundary(names(8))
    verdicts = simulate(16, lambda *at: 1 if at[3] else across(*at))
    assert faults(verdicts) == []
    assert ("warning", "pair-recovered") in [(it.level, it.code) for it in explain(verdicts)]
    assert verdicts.samples["alone"].sum() < 25


@both_modes
def test_a_node_that_always_hangs_is_named(count, mode):
    verdicts = simulate(count, slow_nodes({"node2"}, 0), mode=mode)
    assert (faults(verdicts), verdicts.excluded) == ([("failed-node", ["node2"])], ["node2"])


@pytest.mark.parametrize("count", [2, 5])
def test_a_fabric_where_everything_hangs_blames_nobody_and_never_passes(count):
    verdicts = simulate(count, lambda *_: 0)
    assert [code for code, _ in faults(verdicts)] == ["failed-pair"]
    assert (sorted(explain(verdicts)[0].subjects), verdicts.excluded) == (names(count), [])
    assert "nan" not in answer(verdicts)
    assert png(plot_map(verdicts))
    assert metrics(verdicts).query("metric == 'failed'")["value"].item() == count * (count - 1) / 2


def test_all_are_slow_only_against_a_link_rate():
    verdicts = simulate(4)
    verdicts.link_gbit_s = 400
    assert faults(verdicts) == []
    verdicts.link_gbit_s = 800
    assert faults(verdicts) == [("all-slow", [])]


@pytest.mark.parametrize("count", [4, 8, 16])
def test_a_noisy_fabric_blames_nobody(count):
    assert sum(bool(simulate(count, noise=0.1, seed=seed).excluded) for seed in range(30)) <= 1


def test_strong_noise_is_inconclusive():
    assert "inconclusive" in [found.code for found in explain(simulate(16, noise=0.2))]


def test_a_fault_in_one_direction_says_which():
    samples = simulate(5, slow_nodes({"node3"})).samples
    samples.loc[samples["node_a"] == "node3", "b_to_a_gb_s"] = 50
    samples.loc[samples["node_b"] == "node3", "a_to_b_gb_s"] = 50
    reverse = samples.rename(columns={"a_to_b_gb_s": "b_to_a_gb_s", "b_to_a_gb_s": "a_to_b_gb_s"})
    for rows, slower, faster in [(samples, "sends", "receives"), (reverse, "receives", "sends")]:
        text = explain(rows)[0].text
        assert text.index(slower) < text.index(faster)


def test_a_survey_that_ended_early_is_inconclusive():
    samples = simulate(6, slow_nodes({"node3"})).samples.assign(complete=False)
    verdicts = Verdicts(pd.DataFrame(samples[~samples["alone"]]), 0.1, "")
    assert (faults(verdicts), verdicts.excluded) == ([], [])
    assert {"slow-node", "inconclusive"} == {found.code for found in explain(verdicts)}


def test_the_finding_the_answer_and_the_table_agree_on_a_slow_node():
    verdicts = simulate(8, slow_nodes({"node3"}, 0.4), noise=0)
    for text in (explain(verdicts)[0].text, answer(verdicts)):
        assert text.index("node3") < text.index("20.0 GB/s") < text.index("50.0 GB/s")
    links = link_table(verdicts)
    shares = links.groupby(links["suspect"].fillna("none"))["share"].agg(set)
    assert shares.to_dict() == {"node3": {0.4}, "none": {1}}


@pytest.mark.parametrize(
    ("share", "rails", "link_gbit_s", "value"),
    [
        (boundary(names(4)), 1, None, "25.0 GB/s"),
        (lambda a, b, rail, _: 0.5 if rail == 1 else 1, 4, None, "rail 1"),
        (lambda *at: 0 if at[:2] == ("node3", "node4") else 1, 1, None, "node3–node4"),
        (lambda *_: 1, 1, 800, "50%"),
        (slow_nodes(names(5)), 1, None, "inconclusive"),
    ],
)
def test_the_answer_states_each_kind_of_fault(share, rails, link_gbit_s, value):
    verdicts = simulate(8, share, rails=rails, noise=0)
    verdicts.link_gbit_s = link_gbit_s
    assert value in answer(verdicts)
    assert value not in answer(simulate(8, rails=rails, noise=0))
