"""Other tools' results: what is recognised, their loads, their sanity checks and their sweeps."""

import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rackbook.serving import Sweep, explain
from rackbook.serving.analysis import points
from rackbook.serving.readers import formats, sweeps
from rackbook.serving.readers.results import import_results
from serving.test_results import write
from support import SHARED, need


def vllm(users=8, **more):
    """A steady closed loop of 101 tokens per response, which takes 1.05 s."""
    counts = {"num_prompts": 400, "completed": 400, "total_output_tokens": 400 * 101}
    rates = {"request_throughput": (users or 8) / 1.05, "output_throughput": 96 * (users or 8)}
    times = {"mean_ttft_ms": 50, "p99_ttft_ms": 80, "mean_tpot_ms": 10, "p99_tpot_ms": 12}
    load = {"model_id": "m", "max_concurrency": users, "request_rate": "inf"}
    return counts | rates | times | load | more


def sglang(**more):
    result = vllm(mean_e2e_latency_ms=1050, total_output_tokens_retokenized=400 * 99)
    del result["num_prompts"], result["model_id"]
    return result | {"dataset_name": "random", "random_output_len": 101} | more


def aiperf(url="a:8000", **phase):
    config = {"endpoint": {"urls": [url]}, "phases": [{"name": "profiling"} | phase]}
    means = {"output_token_throughput": {"avg": 9}, "request_count": {"avg": 9}}
    return {"aiperf_version": "0.13.0", "input_config": config} | means


def imported(results):
    table, findings = import_results(Sweep(results=results))
    table = points.derive(table, 2000, 200)
    return table, {finding.code: finding for finding in [*findings, *explain(table)]}


def point_of(document):
    write("x.json", document)
    (point,) = formats.read(Path("x.json"))
    return point


def misread(name):
    need((path := SHARED / "data" / "misread" / name).exists(), "the sample files are absent")
    return imported(path)


def test_a_result_that_was_not_streamed_has_no_speed_and_wins_nothing():
    table, found = misread("vllm_not_streamed")
    assert found["buffered-stream"].subjects == ["proxy"]
    assert table["tokens_per_s_per_user"].fillna(0).tolist() == [100, 0]
    assert not found.keys() & {"wins", "level"}


def test_a_ramp_is_neither_a_concurrency_nor_a_rate_that_the_server_sustains():
    table, found = misread("vllm_ramp_up.json")
    assert table[["load", "peak_rate"]].to_numpy().tolist() == [["2 to 50/s", 50]]
    assert table[["concurrency", "rate", "meets_limits"]].isna().all(axis=None)
    assert "varying-load" in found


def test_folders_named_after_their_rate_are_one_deployment():
    table, found = misread("aiperf_rate_folders")
    assert (table["deployment"].nunique(), table["rate"].tolist()) == (1, [0.8, 1, 1.2])
    assert {finding.level for finding in found.values()} == {"info"}


def test_sglangs_results_keep_their_latencies_and_their_workloads_apart():
    table, _ = misread("sglang_result.jsonl")
    columns = ["tool", "latency_ms_mean", "ttft_ms_p50", "itl_ms_p50"]
    assert table[columns].to_numpy().tolist() == [["sglang bench", 40_000, 900, 70]] * 2
    assert table["asked_input_tokens"].tolist() == [1024, 4096]
    assert table["deployment"].nunique() == 2
    assert table["concurrency"].isna().all()


@pytest.mark.parametrize(
    ("document", "tools"),
    [
        (vllm(), ["vllm bench"]),
        (vllm(user_throughput=90), ["trtllm bench"]),
        (sglang(backend="vllm"), ["sglang bench"]),
        (aiperf(), ["aiperf"]),
        ({"backend": "engine", "successful_requests": 9, "output_throughput": 9}, []),
        ({"batch_size": 8, "latency": 1, "last_ttft": 1, "output_throughput": 9}, []),
        ({"benchmarks": [{"name": "sort", "cpu_time": 9}]}, []),
        (vllm(run_number=-1), []),
    ],
)
def test_a_format_needs_the_fields_of_its_tool(document, tools):
    write("x.json", document)
    assert [point["tool"] for point in formats.read(Path("x.json"))] == tools


@pytest.mark.parametrize(
    ("document", "load"),
    [
        (vllm(None), "400"),
        (vllm(None, max_concurrent_requests=20), "≈8.00"),
        (vllm(ramp_up_strategy="linear", ramp_up_start_rps=1, ramp_up_end_rps=9), "1 to 9/s ≤8"),
        (sglang(max_concurrency=None, concurrency=37), "≈37.0"),
        (sglang(request_rate="trace", concurrency=5), "≈5.00"),
        (aiperf(type="fixed_schedule", concurrency=1), "?"),
        (aiperf(rate_series={"points": [{"qps": 4}, {"qps": 1}]}), "1 to 4/s"),
    ],
)
def test_no_load_is_invented(document, load):
    assert point_of(document)["load"] == load


BURSTS = {"median_itl_ms": 0.01, "mean_itl_ms": 10}
OPEN = {"users": None, "request_rate": 20}
ALL_FAILED = {"aiperf_version": "0.13.0", "error_request_count": {"avg": 9}}


@pytest.mark.parametrize(
    ("document", "codes", "fault"),
    [
        (vllm(), set(), None),
        (sglang(), set(), None),
        (vllm(mean_tpot_ms=0, mean_ttft_ms=1050, p99_tpot_ms=0), {"buffered-stream"}, "buffered"),
        (vllm(mean_tpot_ms=0.4, mean_ttft_ms=1010), {"buffered-stream"}, "buffered"),
        (vllm(mean_tpot_ms=0.6, request_throughput=72), set(), None),  # a very fast server
        (vllm(**BURSTS, std_itl_ms=44), {"buffered-stream"}, "buffered"),  # 20 tokens per burst
        (vllm(**BURSTS, std_itl_ms=15), {"buffered-stream"}, None),  # 3 tokens per burst
        (vllm(request_throughput=3), {"concurrency-not-reached"}, None),
        (vllm(**OPEN, request_throughput=18), set(), None),
        (vllm(**OPEN, request_throughput=8, mean_ttft_ms=14_000), {"overloaded"}, None),
        (vllm(request_rate=20), {"overloaded"}, None),  # its cap holds the queue in the client
        (vllm(**OPEN, request_throughput=10, mean_tpot_ms=200), {"short-point"}, None),
        (sglang(random_output_len=200), {"short-outputs"}, None),
        (sglang(random_output_len=200, random_range_ratio=0), set(), None),
        (sglang(total_output_tokens_retokenized=4000), {"short-outputs"}, None),
        (sglang(output_lens=[101] * 400 + [0] * 9), {"errors"}, None),
        (aiperf() | {"is_complete": False}, {"incomplete"}, "incomplete"),
        (ALL_FAILED, {"most-failed"}, "failed"),
    ],
)
def test_imported_results_pass_the_sanity_checks(document, codes, fault):
    write("x.json", document)
    table, found = imported("x.json")
    assert {code for code, finding in found.items() if finding.level != "info"} == codes
    assert table["fault"].fillna("").item() == (fault or "")


def curves(documents):
    read = {Path("/r", name): [point_of(document)] for name, document in documents.items()}
    table = pd.concat(sweeps.deployments(read))
    return table.groupby(["deployment", "place"], sort=False)["load"].agg(" ".join).tolist()


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        ({"run_1": 1, "run_2": 2, "run_3": 4, "run_4": 8}, ["1 2 4 8"]),
        ({"low": 1, "mid": 8, "high": 64}, ["1 8 64"]),
        ({"a_u1_j7": 1, "a_u8_j9": 8, "b_u1_j5": 1, "b_u8_j6": 8}, ["1 8", "1 8"]),
        ({"u1/job5": 1, "u1/job6": 1, "u8/job5": 8, "u8/job6": 8}, ["1 8", "1 8"]),
        ({"a_1": 1, "a_8": 8, "b_16": 16}, ["1 8", "16"]),
        ({"before": 8, "after": 16}, ["8", "16"]),
        ({"tp2": 2, "tp4": 4, "tp8": 8}, ["2", "4", "8"]),
        ({"a100": 1, "h100": 8, "h200": 64}, ["1", "8", "64"]),
        ({"a-c1": 1, "b-c8": 8, "d-c64": 64}, ["1", "8", "64"]),
        ({"run1": 8, "run2": 8, "run3": 16}, ["8", "8", "16"]),
    ],
)
def test_files_that_agree_are_one_sweep_unless_their_paths_name_deployments(users, expected):
    assert curves({f"{name}/result.json": vllm(it) for name, it in users.items()}) == expected


def test_what_the_files_say_separates_the_results_in_one_folder():
    def stamped(*documents):
        return curves({f"m-20260101-12000{n}.json": it for n, it in enumerate(documents)})

    long = {"total_output_tokens": 400 * 1000}
    assert stamped(vllm(1), vllm(2, **long), vllm(4), vllm(8, **long)) == ["1 4", "2 8"]
    tp = [sglang(max_concurrency=n, server_info={"tp_size": n}) for n in (4, 8)]
    assert len(sweeps.deployments({Path("x.jsonl"): [point_of(it) for it in tp]})) == 2
    by_host = [aiperf(host, concurrency=n) for host, n in zip("abab", (1, 2, 4, 8), strict=True)]
    tables = sweeps.deployments({Path("x.json"): [point_of(it) for it in by_host]})
    assert [table["concurrency"].tolist() for table in tables] == [[1, 4], [2, 8]]
    assert stamped(aiperf("job1", concurrency=1), aiperf("job2", concurrency=2)) == ["1 2"]


ODD = st.sampled_from([None, 0, -1, 0.5, 1, 1e-300, 1e300, float("nan"), "x", [], {"a": 1}])
FIELDS = [*sglang(**BURSTS), "std_itl_ms", "num_prompts", "failed", "duration", "run_number"]


@settings(max_examples=40)
@given(
    st.sampled_from([vllm(**OPEN), sglang(**BURSTS)]),
    st.dictionaries(st.sampled_from(FIELDS), ODD, max_size=4),
)
def test_odd_values_are_read_or_refused_but_never_crash(tmp_path_factory, document, changes):
    path = tmp_path_factory.getbasetemp() / "odd.json"
    path.write_text(json.dumps(document | changes))
    try:
        found = formats.read(path)
    except ValueError:
        return
    assert len(sweeps.deployments({path: found})) == len(found)
