"""Other tools' files, and earlier runs."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest

import rackbook
from serving.measuring import numbers, outcome, real_data
from serving.mock_server import Mock

THEIRS = {
    "concurrency": "concurrency",
    "output_tokens_per_s": "output_tokens_per_s",
    "mean_ttft_ms": "ttft_ms_mean",
    "mean_itl_ms": "itl_ms_mean",
    "failed": "errors",
}


def write(path, document):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(document if isinstance(document, str) else json.dumps(document))


def vllm(concurrency, throughput=100, **more):
    figures = {"output_throughput": throughput, "mean_tpot_ms": 10, "mean_itl_ms": 40}
    return {"max_concurrency": concurrency, "request_rate": "inf", "completed": 9} | figures | more


def curves(**parameters):
    summary = outcome(**parameters).summary
    return summary.groupby("deployment", sort=False)["load"].agg(list).to_dict()


@pytest.mark.slow
def test_every_real_file_agrees_with_what_it_reports():
    expected = json.loads((real_data() / "expected.json").read_text())
    results = {name: facts for name, facts in expected.items() if not name.startswith("sse/")}
    assert len(results) >= 20
    for name, facts in results.items():
        rows = outcome(results=real_data() / name).summary.to_dict("records")
        for row, point in zip(rows, facts if isinstance(facts, list) else [facts], strict=True):
            shared = {ours: point[theirs] for theirs, ours in THEIRS.items() if theirs in point}
            assert {ours: row[ours] for ours in shared} == pytest.approx(shared), name


def test_a_folder_of_real_files_becomes_one_curve_a_deployment():
    found = outcome(results=real_data())
    assert found.summary.groupby("deployment")["concurrency"].agg(list).to_dict() == {
        "aiperf": [2],
        "genai-perf/gpu-sweep": [1, 2, 5, 10, 50, 100, 250],
        "genai-perf/mock": [4],
        "guidellm": [1, 2],
        "vllm-bench": [2],
    }
    assert found.subjects["knee"][:2] == ["genai-perf/gpu-sweep", "100"]
    assert numbers(found.findings["long-outputs"]) == [58.5, 50]
    assert {"unlike-workloads", "gpus-unknown", "errors"} <= found.findings.keys()


@pytest.mark.parametrize(
    "pattern",
    [
        "{name}_c{c}.json",
        "{name}/{c}.json",
        "{name}/run-concurrency{c}/result.json",
        "c{c}-{name}.json",
        "{name}/openai-infqps-concurrency{c}-m-20260101-12000{c}.json",
    ],
)
def test_files_that_differ_only_in_their_load_are_one_deployment(pattern):
    for name in ("tp2", "tp4"):
        for concurrency in (2, 4, 8):
            write(
                "r/" + pattern.format(name=name, c=concurrency),
                vllm(concurrency, int(name[2]) * concurrency),
            )
    assert curves(results="r") == {"tp2": ["2", "4", "8"], "tp4": ["2", "4", "8"]}


@pytest.mark.parametrize(
    "pattern",
    [
        "{name}-max_concurrency={c}-num_prompts={c}0/run={run}.json",
        "{name}/profile_runs/trial_000{trial}/concurrency_{c}/profile_export_aiperf.json",
        "{name}/concurrency_{c}/profile_runs/run_000{trial}/profile_export_aiperf.json",
    ],
)
def test_a_tools_own_repeats_are_the_launches_of_one_deployment(pattern):
    for name, c, run in product(("tp2", "tp4"), (2, 4), range(3)):
        path = Path("r", pattern.format(name=name, c=c, run=run, trial=run + 1))
        write(path, result := vllm(c, int(name[2]) * c * 100 + run, completed=10 * c))
        if path.name == "run=2.json":
            write(path.with_name("summary.json"), json.dumps([result] * 3))
    found = outcome(results="r")
    assert found.launches.groupby("deployment")["launch"].agg(list).to_dict() == {
        name: [0, 1, 2, 0, 1, 2] for name in ("tp2", "tp4")
    }
    assert found.subjects["wins"] == ["tp4"]


def test_a_few_lost_requests_do_not_part_a_file_from_its_sweep():
    for concurrency, done in {1: 200, 8: 198}.items():
        write(f"r/m_c{concurrency}_n200.json", vllm(concurrency, completed=done))
    assert curves(results="r") == {"m": ["1", "8"]}


def test_a_number_of_nodes_is_not_taken_for_one_of_requests():
    for nodes in (16, 32):
        for users in (1, 2, 3):
            write(f"r/m_n{nodes}_c{users}.json", vllm(users, completed=10 * users))
    assert curves(results="r") == {"m_n16": ["1", "2", "3"], "m_n32": ["1", "2", "3"]}


def test_a_load_that_comes_again_is_not_blended_with_the_first():
    write("r/a.json", "\n".join(json.dumps(vllm(c, n)) for n, c in enumerate([1, 2, 1], 1)))
    assert list(curves(results="r").values()) == [["1", "2"], ["1"]]


def test_vllms_rates_failures_and_time_per_token_are_understood():
    write("r/2qps.json", vllm(None, request_rate=2.0, num_prompts=10))
    write("r/0.5qps.json", vllm(None, 30, request_rate="0.5", num_prompts=9))
    summary = outcome(results="r", gpus=2).summary
    columns = ["load", "errors", "tokens_per_s_per_user", "tokens_per_s_per_gpu"]
    assert summary[columns].to_numpy().tolist() == [["0.5/s", 0, 100, 15], ["2/s", 1, 100, 50]]


def test_an_older_guidellm_sweep_has_users_rates_and_a_point_with_neither():
    def benchmark(in_flight, **strategy):
        means = {"output_tokens_per_second": 10 * in_flight, "request_concurrency": in_flight}
        metrics = {name: {"successful": {"mean": mean}} for name, mean in means.items()}
        return {"args": {"strategy": strategy}, "metrics": metrics}

    points = [benchmark(1, type_="synchronous"), benchmark(90, type_="throughput")]
    write("g.json", {"benchmarks": [*points, benchmark(5, type_="constant", rate=2.5)]})
    assert curves(results="g.json") == {"g": ["1", "2.5/s", "≈90.0"]}


@pytest.mark.parametrize(
    ("unfinished", "codes"),
    [(0, {"meets-limits"}), (9, {"cut-off"}), (35, {"cut-off", "incomplete"})],
)
def test_the_requests_that_guidellm_saw_finish_do_not_speak_for_those_it_cut_off(unfinished, codes):
    metrics = {
        name: {"successful": {"mean": 50, "percentiles": {"p90": 50}}}
        for name in ("output_tokens_per_second", "time_to_first_token_ms", "inter_token_latency_ms")
    }
    totals = {"successful": 20, "errored": 0, "incomplete": unfinished}
    benchmark = {"args": {"strategy": {"rate": 4}}, "metrics": metrics, "request_totals": totals}
    write("g.json", {"benchmarks": [benchmark]})
    found = outcome(results="g.json").findings
    assert found.keys() & {"meets-limits", "cut-off", "incomplete"} == codes


@pytest.mark.parametrize(
    "rows",
    [
        'Metric,avg,p50\nTime To First Token (ns),"1,500,000",1\n\nMetric,Value\n{},"1,200.50"',
        "Metric;avg;p50\nTime To First Token (ms);1,50;1\n;;\nMetric;Value;\n{};1.200,50;",
    ],
)
def test_a_csv_file_is_read_in_its_own_units_and_marks(rows):
    write("m-concurrency12/x.csv", rows.format("Output Token Throughput (per sec)"))
    point = outcome(results="m-concurrency12").summary.iloc[0]
    assert point[["concurrency", "ttft_ms_mean", "output_tokens_per_s"]].tolist() == [
        12,
        1.5,
        1200.5,
    ]


def test_aiperfs_copies_for_each_phase_and_its_adjusted_rows_are_not_taken_for_the_result():
    def export(throughput):
        ttft = "Time to First Token (error-adjusted) (ms),inf\nTime to First Token (ms),7"
        return f"Metric,avg\n{ttft}\nOutput Token Throughput (tokens/sec),{throughput}"

    for folder, throughput in {".": 50, "phases/profiling": 50, "phases/warmup": 9}.items():
        write(f"r/{folder}/profile_export_aiperf.csv", export(throughput))
    summary = outcome(results="r").summary
    assert summary[["output_tokens_per_s", "ttft_ms_mean"]].to_numpy().tolist() == [[50, 7]]


def test_damaged_and_foreign_files_are_named_and_the_rest_is_read():
    write("r/good.json", vllm(1))
    write("r/cut.json", json.dumps(vllm(2))[:-9])
    write("r/notes/other.json", {"a": 1})
    found = outcome(results="r")
    assert len(found.summary) == 1
    assert "r/cut.json" in found.findings["damaged-result"]
    assert "other.json" in found.findings["not-a-result"]
    with pytest.raises(rackbook.Error, match=r"^results: .*r/notes/other\.json"):
        outcome(results="r/notes")
    with pytest.raises(rackbook.Error, match=r"'god'.*'good'"):
        outcome(results="r", gpus="god=8")


@pytest.mark.slow
def test_an_earlier_run_keeps_its_gpus_and_is_held_against_todays_limits():
    with Mock(itl_s=0.02) as mock:
        first = outcome(url=f"a={mock.url}", gpus=8, launches=2, max_ttft_ms=None, max_itl_ms=None)
        both = outcome(url=f"a={mock.url}", gpus=2, results="outputs", max_ttft_ms=1)
    assert first.launches["good_share"].tolist() == [1, 1]
    assert both.launches["good_share"].tolist() == [0, 0, 0]
    earlier = f"a ({first.folder.parent.name})"
    assert both.summary[["deployment", "gpus"]].to_numpy().tolist() == [["a", 2], [earlier, 8]]
    assert len(outcome(results="outputs").launches) == 3  # the second run's copies count once


@pytest.mark.slow
def test_a_run_folder_is_one_deployment_however_often_it_was_tried_or_took_turns():
    with Mock() as mock:
        measured = [outcome(url=f"a={mock.url}", gpus=gpus).folder for gpus in (1, 2, 2, 2)]
    names = ["serving.attempt-1", "serving", "serving/launch-0", "serving/launch-1"]
    for folder, name in zip(measured, names, strict=True):
        shutil.copytree(folder, Path("run", name))
    Path("run/run.json").write_text('{"format": 1}')
    read = outcome(results="run")
    assert read.launches[["deployment", "gpus", "launch"]].to_numpy().tolist() == [
        ["a", 2, 0],
        ["a", 2, 1],
    ]
    assert "not-a-result" not in read.findings
    assert outcome(results="run/serving.attempt-1").launches["gpus"].tolist() == [1]
    Path("run/serving/result.json").write_text("{")
    both = outcome(results=f"run,{measured[0]}")
    assert "damaged-result" in both.findings


def test_a_run_that_gets_no_further_can_be_read_as_far_as_it_came():
    def copy(request):
        if request.number == 1 + 2:
            shutil.copytree("outputs", "killed")

    with Mock(fault=copy) as mock:
        outcome(url=mock.url, concurrency="1,2", requests=2, gpus=4)
    assert outcome(results="killed").launches[["load", "gpus"]].to_numpy().tolist() == [["1", 4]]
