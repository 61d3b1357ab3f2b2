"""The tables of a survey can be passed to its plots and to `explain`, also after saving them."""

from itertools import combinations

import pandas as pd
import pytest
from matplotlib.figure import Figure

import rackbook
from fabric import names, simulate, slow_nodes
from rackbook.collectives import read_runs
from rackbook.errors import UsageError
from rackbook.node_pairs import (
    Survey,
    answer,
    explain,
    from_logs,
    link_table,
    metrics,
    pair_table,
    plot_distribution,
    plot_map,
    suspect_table,
)
from rackbook.node_pairs.analysis import Verdicts
from support import nccl_log


def saved(**tables):
    run = rackbook.start("node_pairs")
    for name, table in tables.items():
        run.save(name, table)
    run.finish()
    return rackbook.load(run.folder).tables


def cells(figure):
    return [text.get_text() for text in figure.axes[0].texts]


@pytest.fixture
def runs(tmp_path):
    for a, b in combinations(names(5), 2):
        rate = 10 if "node3" in (a, b) else 40
        text = nccl_log({1 << 20: rate / 4, 1 << 30: rate}, "sendrecv", ranks=2, nodes=2)
        (tmp_path / f"{a}_{b}.log").write_text(text.replace("7host0", a).replace("7host1", b))
    return read_runs(tmp_path / "*.log")


def test_saved_links_give_the_same_findings_with_the_settings_of_their_run(runs):
    samples = simulate(6, slow_nodes({"node3"}, 0.8), rails=2).samples
    for verdicts, codes in [
        (Verdicts(samples, 0.1, "GPUs"), {"slow-node", "pairs"}),
        (Verdicts(samples, 0.25, "GPUs", link_gbit_s=800), {"all-slow", "no-slow-node"}),
        (from_logs(runs, Survey(link_gbit_s=400)), {"slow-node", "link-rate", "pairs"}),
    ]:
        links = saved(links=link_table(verdicts))["links"]
        assert {found.code for found in explain(verdicts)} == codes
        assert explain(links) == explain(verdicts.samples) == explain(verdicts)
        assert answer(links) == answer(verdicts)
        pd.testing.assert_frame_equal(metrics(links), metrics(verdicts))


@pytest.mark.slow
def test_every_table_gives_the_same_plots(runs):
    verdicts = from_logs(runs)
    tables = saved(pairs=pair_table(verdicts), links=link_table(verdicts))
    expected = cells(plot_map(verdicts))
    assert sorted(expected) == ["25.0"] * 12 + ["6.25"] * 8
    for table in (runs, tables["pairs"], tables["links"]):
        figure = plot_map(table)
        assert (cells(figure), verdicts.source in figure.get_suptitle()) == (expected, True)
        assert isinstance(plot_distribution(table), Figure)
    assert explain(runs) == explain(verdicts)
    assert list(suspect_table(runs).frame["share"]) == [0.25] * 4


def test_the_map_has_senders_as_rows_and_draws_on_given_axes():
    pairs = pair_table(simulate(2)).assign(a_to_b_gb_s=10, b_to_a_gb_s=40)
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert plot_map(pairs, ax=right) is figure
    cells = {text.get_position(): text.get_text() for text in right.texts}
    assert cells == {(1.5, 0.5): "10.0", (0.5, 1.5): "40.0"}
    assert (left.has_data(), figure.get_suptitle()) == (False, "")


def test_a_slow_cpu_process_is_only_a_warning_in_the_raw_samples_too():
    samples = simulate(4, slow_nodes({"node3"})).samples.loc[:, "round":"b_to_a_gb_s"]
    ranks = samples.drop(columns="busbw_gb_s").replace("node", "rank ", regex=True)
    found = explain(ranks)[0]
    assert (found.level, found.code, found.subjects) == ("warning", "slow-node", ["rank 3"])
    assert Verdicts(ranks).excluded == []


def test_a_table_without_the_measurements_is_refused():
    verdicts = simulate(4)
    for table in (pair_table(verdicts), metrics(verdicts), verdicts.samples.head(0), "a/path"):
        with pytest.raises(UsageError, match="`links`"):
            explain(table)
    with pytest.raises(UsageError, match="`links`"):
        plot_map(metrics(verdicts))
