import json
import re
from itertools import combinations

import pytest

import rackbook
from rackbook.collectives import read_runs
from rackbook.errors import UsageError
from rackbook.node_pairs import Survey, answer, explain, from_logs, link_table, metrics, pair_table
from support import nccl_log

HOSTS = ["gpu-1", "gpu-2", "gpu-3", "gpu-10", "gpu-11"]


def log(a, b, rate=20.0, collective="sendrecv", powers=(26, 27, 28)):
    text = nccl_log({1 << power: rate for power in powers}, collective, ranks=2, nodes=2)
    return text.replace("7host0", a).replace("7host1", b)


def judge(folder, text_of=log, name="{a}_{b}.log"):
    for number, (a, b) in enumerate(combinations(HOSTS, 2)):
        path = folder / "logs" / name.format(a=a, b=b, number=number)
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(text_of(a, b))
    verdicts = from_logs(read_runs(folder / "logs"), Survey())
    return verdicts, {found.code: found for found in explain(verdicts)}


def test_the_real_17_nodes(real_logs, tmp_path, cli):
    folder = real_logs / "pairwise_17nodes"
    expected = json.loads((folder / "expected.json").read_text())
    cli("run", "node_pairs", "-p", f"logs={folder}", "--out", "o").finish(3)
    result = rackbook.load(tmp_path / "o/node_pairs")
    pairs = result.tables["pairs"]
    pairs = pairs.set_index(pairs["node_a"] + "_" + pairs["node_b"])
    assert list(pairs.index[pairs["verdict"] == "slow"]) == expected["slow_pairs"]
    assert list(pairs.index[pairs["verdict"] == "failed"]) == expected["incomplete_pairs"]
    values = {name: pair["value"] for name, pair in expected["pairs"].items() if pair["value"]}
    assert pairs["busbw_gb_s"].dropna().to_dict() == values
    assert {f.code for f in result.findings if f.level == "problem"} == {"slow-pair", "failed-pair"}
    assert all(value in result.answer for value in ("13 of 136", "5.28 GB/s", "13.5 GB/s"))
    assert (tmp_path / "o/node_pairs/exclude.txt").read_text() == ""
    leads = {it.subjects[0]: it.text for it in result.findings if it.code == "lead"}
    assert leads.keys() == {"0000:9d:00", "node008"}
    assert re.findall(r"\b\d+ ", leads["0000:9d:00"]) == ["8 ", "23 ", "123 "]
    (errors,) = (it for it in result.findings if it.code == "failed-pair" and "node016" in it.text)
    assert sorted(errors.subjects) == ["node005", "node007", "node016"]
    assert "node016 reported" in errors.text
    assert pairs.query("verdict == 'slow'")["largest_gb_s"].between(0.75, 1).all()
    assert "16 GiB" in result.answer
    assert result.tables["sizes"]["bytes"].nunique() == 10


def collapsing(a, b, falls, collective="sendrecv"):
    rates = dict.fromkeys((1 << power for power in range(14, 35)), 20)
    text = nccl_log(rates | {1 << 34: 2 if falls else 20}, collective, ranks=2, nodes=2)
    return text.replace("7host0", a).replace("7host1", b)


def test_a_collapse_that_the_average_hides_is_a_fault(tmp_path):
    verdicts, found = judge(tmp_path, lambda a, b: collapsing(a, b, "gpu-3" in (a, b)))
    assert pair_table(verdicts)["share"].min() > verdicts.threshold
    assert verdicts.excluded == ["gpu-3"]
    for text in (found["slow-node"].text, answer(verdicts), answer(link_table(verdicts))):
        assert ("16 GiB" in text, "2.00 GB/s" in text) == (True, True)


def test_a_collapse_of_all_pairs_or_in_another_collective_is_reported(tmp_path):
    _, found = judge(tmp_path, lambda a, b: collapsing(a, b, True))
    assert found["all-collapse"].level == "problem"
    _, found = judge(tmp_path, lambda a, b: log(a, b) + collapsing(a, b, a == "gpu-10", "alltoall"))
    assert found["slow-elsewhere"].subjects == ["gpu-10", "gpu-11"]


def test_names_come_from_the_logs_and_not_from_the_files(tmp_path):
    verdicts, found = judge(
        tmp_path, lambda a, b: log(b, a, 9 if "gpu-3" in (a, b) else 20), "slurm-{number}.out"
    )
    assert (verdicts.excluded, found["slow-node"].level) == (["gpu-3"], "problem")


@pytest.mark.parametrize("name", ["{a}_{b}.log", "{b}-and-{a}/job{number}.txt"])
@pytest.mark.parametrize("left", ["", "# nThread 1 nGpus 1\n"])
def test_a_node_that_never_got_to_print_its_name_is_known_by_the_paths(tmp_path, name, left):
    verdicts, found = judge(tmp_path, lambda a, b: left if "gpu-10" in (a, b) else log(a, b), name)
    assert found["failed-node"].subjects == ["gpu-10"]
    assert list(pair_table(verdicts)["verdict"]).count("failed") == 4


def test_logs_in_which_every_run_died_are_a_problem(tmp_path):
    verdicts, found = judge(tmp_path, lambda a, b: log(a, b).partition("# Out of")[0])
    assert (found.keys(), len(verdicts.sizes)) == ({"failed-pair"}, 0)
    assert "10 of 10" in answer(verdicts)


def test_a_dead_run_of_unknown_nodes_is_still_a_problem(tmp_path):
    _, found = judge(
        tmp_path, lambda a, b: "# nThread 1\n" if a == "gpu-10" else log(a, b), "{number}.out"
    )
    assert found["failed-pair"].level == "problem"
    assert "no-slow-node" not in found


def test_a_log_of_other_sizes_is_not_taken_for_a_slow_pair(tmp_path):
    verdicts, found = judge(
        tmp_path, lambda a, b: log(a, b, 2, powers=(10, 11)) if a == "gpu-10" else log(a, b)
    )
    assert set(pair_table(verdicts)["verdict"]) == {"ok"}
    assert found["pair-left-out"].subjects == [str(tmp_path / "logs/gpu-10_gpu-11.log")]


def test_neither_one_size_per_run_nor_one_short_log_hides_a_loss_at_large_sizes(tmp_path):
    def text(a, b):
        top = [] if a == "gpu-10" else [log(a, b, 20 if "gpu-3" in (a, b) else 48, powers=[30])]
        return "".join([*(log(a, b, 1, powers=[power]) for power in (10, 12, 14)), *top])

    verdicts, found = judge(tmp_path, text)
    assert (verdicts.excluded, "pair-left-out" in found) == (["gpu-3"], True)
    assert "1 KiB to 1 GiB" in verdicts.source


def test_a_pair_that_is_slow_in_another_collective_is_mentioned(tmp_path):
    _, found = judge(
        tmp_path, lambda a, b: log(a, b) + log(a, b, 5 if a == "gpu-10" else 20, "all_gather")
    )
    assert found["slow-elsewhere"].subjects == ["gpu-10", "gpu-11"]


def test_a_node_that_is_slow_only_with_other_ranks_is_not_cleared(tmp_path):
    def text(a, b):
        rates = {1 << power: 5 if a == "gpu-10" else 20 for power in (26, 27)}
        fewer = nccl_log(rates, "sendrecv", ranks=2, nodes=2)
        more = nccl_log(dict.fromkeys(rates, 40), "sendrecv", ranks=4, nodes=2)
        return (fewer + more).replace("7host0", a).replace("7host1", b)

    _, found = judge(tmp_path, text)
    assert found["slow-elsewhere"].subjects == ["gpu-10", "gpu-11"]
    assert "2 ranks" in found["slow-elsewhere"].text
    assert re.findall(r"\d+", found["pair-left-out"].text) == ["4", "2"]  # used, and not used
    assert "no-slow-node" not in found


@pytest.mark.parametrize("folder", ["a", "z"])
@pytest.mark.parametrize("powers", [(26, 27), (26, 27, 28)])
def test_a_good_second_run_hides_a_slow_one_from_neither_verdicts_nor_rules(
    tmp_path, folder, powers
):
    judge(tmp_path, lambda a, b: log(a, b, powers=powers), folder + "/{a}_{b}.log")
    verdicts, _ = judge(tmp_path, lambda a, b: log(a, b, 9 if "gpu-3" in (a, b) else 20))
    assert verdicts.excluded == ["gpu-3"]
    assert metrics(verdicts).query("case == 'slowest pair'")["value"].item() == 9


def test_another_file_named_after_a_pair_is_no_failed_run(tmp_path):
    judge(tmp_path)
    _, found = judge(tmp_path, lambda a, b: "", "err/{a}_{b}.log")
    assert found.keys() == {"not-a-pair", "no-slow-node"}


def test_a_crash_of_unknown_nodes_is_a_problem(tmp_path):
    crash = "srun: error: Segmentation fault"
    verdicts, found = judge(
        tmp_path, lambda a, b: crash if a == "gpu-10" else log(a, b), "{number}.out"
    )
    assert (found["failed-pair"].level, "no-slow-node" in found) == ("problem", False)
    assert "failed" in answer(verdicts)


@pytest.mark.parametrize(("rate", "level"), [(17.5, "warning"), (12, "problem")])
def test_one_healthy_pair_is_not_enough_to_prove_a_small_loss(tmp_path, rate, level):
    def of_four_nodes(a, b):
        return "" if b == "gpu-11" else log(a, b, 20 if b == "gpu-2" else rate)

    verdicts, found = judge(tmp_path, of_four_nodes, "{number}.out")
    assert (found["slow-node"].level, bool(verdicts.excluded)) == (level, level == "problem")


def test_a_name_that_no_node_could_have_stays_out_of_the_exclude_list(tmp_path):
    verdicts, found = judge(
        tmp_path,
        lambda a, b: log(a, b, 9 if "gpu-3" in (a, b) else 20).replace("gpu-3", "$(reboot)"),
    )
    assert (found["slow-node"].subjects, verdicts.excluded) == (["$(reboot)"], [])
    assert "--exclude" not in found["slow-node"].text


def test_logs_of_anything_but_pairs_are_refused(tmp_path):
    with pytest.raises(UsageError, match="two nodes"):
        judge(tmp_path, lambda *_: nccl_log({1024: 1}, nodes=4))
