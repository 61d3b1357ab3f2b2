"""Real client processes against a server of known timing, and each way that such a client errs.

A busy machine only ever makes things later, so times are compared with their lower bounds.
"""

import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import rackbook
from rackbook.serving.analysis.points import request_table
from rackbook.serving.worker.load import arrivals
from serving.measuring import numbers, outcome
from serving.mock_server import DONE, Mock, chunk, event, reply, streamed
from support import running

pytestmark = pytest.mark.slow


def clients():
    return running("rackbook.serving.worker", psutil.Process().children())


@pytest.mark.parametrize(
    ("api", "field"), [("chat", "reasoning_content"), ("completions", "content")]
)
def test_each_point_measures_the_requests_asked_for_after_its_warm_up(api, field):
    with Mock(ttft_s=0.05, field_name=field) as mock:
        found = outcome(url=mock.url, api=api, concurrency="1,3", requests=6, warmup=2, gpus=4)
    summary, requests = found.summary, found.requests
    assert summary[["concurrency", "requests", "errors"]].to_numpy().tolist() == [
        [1, 6, 0],
        [3, 6, 0],
    ]
    assert len(mock.seen) == 1 + (2 + 6) + (6 + 6)
    assert max(request.in_flight for request in mock.seen) <= 3
    assert {request.target for request in mock.seen} == {
        "/v1/" + "chat/" * (api == "chat") + "completions"
    }
    assert requests["ttft_ms"].min() >= 49  # the role came at once
    assert np.allclose(requests["itl_ms"], (requests["latency_ms"] - requests["ttft_ms"]) / 7)
    seconds = requests.groupby("load")["end_s"].max().to_numpy()
    assert np.allclose(summary["output_tokens_per_s"], 6 * 8 / seconds)
    assert np.allclose(summary["tokens_per_s_per_gpu"], summary["output_tokens_per_s"] / 4)
    assert (summary[["input_tokens", "output_tokens"]] == [32, 8]).all(axis=None)
    assert not clients()


@pytest.mark.parametrize("keep_alive", [True, False])
def test_connections_are_reused_unless_the_server_closes_them_without_saying(keep_alive):
    with Mock(keep_alive=keep_alive) as mock:
        assert outcome(url=mock.url, requests=20).summary["errors"].item() == 0
    assert (mock.connections < 15) == keep_alive


def test_chunks_are_not_counted_as_tokens():
    with Mock(tokens_a_chunk=4) as mock:
        requests = outcome(url=mock.url, output_tokens=16).requests
    assert (set(requests["chunks"]), set(requests["output_tokens"])) == ({4}, {16})


def test_tokens_without_text_at_the_end_of_an_answer_still_take_their_time():
    with Mock(itl_s=0.05, textless_from=2) as mock:
        requests = outcome(url=mock.url).requests
    assert (set(requests["chunks"]), set(requests["output_tokens"])) == ({2}, {8})
    assert requests["latency_ms"].min() >= 7 * 50


def test_without_usage_a_count_is_known_only_where_the_answer_was_cut_at_its_length():
    with Mock(usage=False, tokens_a_chunk=2) as full, Mock(usage=False, most_tokens=5) as early:
        found = outcome(url=f"full={full.url},early={early.url}")
    assert found.summary["output_tokens"].tolist() == pytest.approx([8, np.nan], nan_ok=True)
    assert found.summary.iloc[1][["output_tokens_per_s", "itl_ms_p50", "good_share"]].isna().all()
    assert (found.subjects["tokens-unknown"], found.subjects["no-usage"]) == (["early"], ["full"])


def test_without_usage_an_answer_cut_at_the_servers_own_limit_is_not_taken_for_whole():
    with Mock(fault=lambda _: streamed(*[chunk(content=" a")] * 3, chunk("length"), DONE)) as mock:
        assert set(outcome(url=mock.url).requests["counted_by"]) == {"nothing"}


def test_a_tokenizer_counts_in_place_of_usage_and_never_in_a_client_process(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(3)
    tokenizer.save("tokenizer.json")
    loaded = set()

    def look(_):
        loaded.update(region.path for client in clients() for region in client.memory_maps())

    with Mock(usage=False, tokens_a_chunk=2, most_tokens=6, fault=look) as mock:
        point = outcome(url=mock.url, tokenizer=str(tmp_path)).summary.iloc[0]
    assert point[["input_tokens", "output_tokens", "counted_by"]].tolist() == [32, 6, "tokenizer"]
    assert any("uvloop" in path for path in loaded)
    assert not any("tokenizers" in path for path in loaded)


def test_a_client_process_imports_no_heavy_library():
    heavy = ["torch", "pandas", "numpy", "scipy", "matplotlib", "seaborn", "xopen", "chardet"]
    absent = f"import sys; sys.modules.update(dict.fromkeys({heavy}))"
    code = f"{absent}; import runpy; runpy.run_module('rackbook.serving.worker', None, '__main__')"
    with Mock() as mock:
        task = {"endpoint": {"name": "", "base": mock.url, "api": "chat"}, "timeout": 60}
        line = json.dumps(task).encode() + b"\n"
        done = subprocess.run([sys.executable, "-c", code], input=line, capture_output=True)
    assert json.loads(done.stdout) == {"done": {"models": ["mock"], "reused": False}}


def test_no_prompt_comes_twice_in_any_point_launch_or_run_of_one_seed():
    with Mock() as mock:
        for _ in range(2):
            outcome(url=mock.url, concurrency="1,2", launches=2, warmup=1, shared_prefix="75%")
    prompts = [tuple(request.words) for request in mock.seen]
    assert len({prompt[24:] for prompt in prompts}) == len(prompts) == 2 * (1 + 2 * 9)
    assert len({prompt[:24] for prompt in prompts}) == 2 * (1 + 2 * 2)  # one prefix a point


@pytest.mark.parametrize("processes", [1, 3])
def test_more_than_a_hundred_users_are_really_in_flight(processes):
    with Mock(gather=150) as mock:  # it would answer none of a hundred
        found = outcome(url=mock.url, concurrency=150, requests=160, clients=processes)
    assert max(request.in_flight for request in mock.seen) == 150
    assert found.requests["request"].tolist() == list(range(160))
    assert found.summary["errors"].item() == 0


def test_failed_requests_are_counted_by_kind_and_never_as_throughput():
    begun = chunk(content="a")
    faults = {
        1: streamed(begun, event({"error": {"message": "out of memory"}}), DONE),
        2: streamed(begun),
        3: streamed(begun, whole=False),
        4: reply(503, {"error": "busy"}),
        5: reply(429),
        6: b"this is no HTTP\r\n\r\n",
    }
    with Mock(fault=lambda request: faults.get(request.number)) as mock:
        found = outcome(url=mock.url, concurrency=1, requests=14)
    kinds = ["error-event", "truncated", "disconnected", "http-503", "http-429", "bad-stream"]
    assert found.requests["error"].dropna().tolist() == kinds
    point = found.summary.iloc[0]
    assert (point["requests"], point["errors"], point["meets_limits"]) == (14, 6, False)
    assert point["output_tokens_per_s"] == pytest.approx(8 * 8 / found.requests["end_s"].max())
    assert numbers(found.findings["errors"].removeprefix(point["deployment"]))[:3] == [6, 14, 1]
    assert all(f"1 {kind}" in found.findings["errors"] for kind in kinds)


def test_a_sweep_stops_at_a_point_where_most_fail_and_keeps_the_lighter_ones():
    def fault(request):
        return reply(500, b"no memory") if 5 <= request.number < 9 else None

    with Mock(fault=fault) as mock:
        found = outcome(url=mock.url, concurrency="1,2,4", requests=4, launches=2)
    assert found.launches[["concurrency", "launch"]].to_numpy().tolist() == [[1, 0], [2, 0], [1, 1]]
    assert found.summary.iloc[1][["errors", "output_tokens_per_s", "fault"]].tolist() == [
        4,
        0,
        "failed",
    ]
    assert "no memory" in found.findings["most-failed"]


def test_a_server_that_hangs_costs_one_timeout_and_not_one_a_request():
    with Mock(fault=lambda request: b"" if request.number else None) as mock:
        found = outcome(url=mock.url, requests=1000, timeout=5)
    assert found.requests["error"].tolist() == ["timeout"] * 2
    assert "most-failed" in found.findings


def test_a_server_that_fails_every_request_gets_a_point_that_says_so():
    with Mock(fault=lambda _: streamed(event({"error": "engine dead"}), DONE)) as mock:
        found = outcome(url=mock.url, concurrency="2,4")
    assert found.summary[["requests", "errors"]].to_numpy().tolist() == [[4, 4]]
    assert "engine dead" in found.findings["most-failed"]


def test_an_open_loop_keeps_sending_and_shows_the_queue():
    with Mock(ttft_s=0.05, slots=1) as mock:
        found = outcome(url=mock.url, rate=200, requests=24, clients=2)
    planned = arrivals(200, 24, "0 0 Load(concurrency=None, rate=200.0) range(0, 24)")
    assert np.allclose(found.requests["start_s"], planned)
    assert found.requests["ttft_ms"].max() >= 24 * 50 - 120
    assert found.summary[["load", "rate"]].to_numpy().tolist() == [["200/s", 200]]


def test_a_stalled_client_times_requests_from_when_they_were_due_and_is_found_out():
    def stall(request):
        if request.number == 1:
            (client,) = clients()
            client.suspend()
            threading.Timer(1, client.resume).start()

    with Mock(fault=stall) as mock:
        found = outcome(url=mock.url, rate=20, requests=24)
    assert found.requests["late_ms"].max() > 300
    assert (found.requests["ttft_ms"] > found.requests["late_ms"]).all()
    assert "client-saturated" in found.findings


def test_arrivals_are_poisson_at_the_rate_asked_for():
    gaps = np.diff(arrivals(50, 5000, "seed"))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.05)


def test_a_buffering_proxy_a_prefix_cache_and_short_answers_are_each_named(monkeypatch):
    monkeypatch.setattr("rackbook.serving.analysis.points._LAG_MS", np.inf)  # ignore stalls
    with (
        Mock(ttft_s=0.5, buffered=True) as a,
        Mock(cached_share=0.8) as b,
        Mock(most_tokens=3) as c,
    ):
        found = outcome(url=f"proxy={a.url},cache={b.url},short={c.url}", input_tokens=100)
    assert found.launches["buffered_share"][0] == 1
    assert found.summary.iloc[0][["tokens_per_s_per_user", "goodput_tokens_per_s"]].isna().all()
    assert "proxy" in found.subjects["buffered-stream"]
    assert (found.subjects["prefix-cache"], found.subjects["short-outputs"]) == (
        ["cache"],
        ["short"],
    )
    assert numbers(found.findings["prefix-cache"]) == [80, 2]
    assert numbers(found.findings["short-outputs"]) == [2, 3, 8]


def test_the_users_prompts_are_sent_with_their_own_lengths(tmp_path):
    lines = [{"prompt": "one", "max_tokens": 3}, {"messages": [{"role": "user", "content": "two"}]}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with Mock() as mock:
        outcome(url=mock.url, prompts="p.jsonl", requests=6)
    sent = {(request.words[-1], request.body["max_tokens"]) for request in mock.seen}
    assert sent == {("one", 3), ("two", 8)}
    assert len({tuple(request.words) for request in mock.seen}) == len(mock.seen)


def test_what_was_measured_before_a_client_is_killed_is_kept():
    def kill(request):
        if request.number == 4 + 20:
            os.kill(clients()[0].pid, signal.SIGKILL)

    with Mock(ttft_s=0.05, fault=kill) as mock:
        found = outcome(url=mock.url, concurrency="1,2", requests=20)
    result = rackbook.load(found.folder)
    assert (result.status, numbers(result.error)) == ("failed", [signal.SIGKILL])
    assert found.launches["complete"][0]
    assert not found.launches["complete"][1:].any()
    assert len(result.tables["requests"]) >= 20


@pytest.mark.parametrize(
    ("thoughts", "gaps"), [({}, 2), ({"reasoning": "hm"}, 7), ({"content": "hm"}, 7)]
)
def test_reasoning_that_is_not_streamed_does_not_shorten_the_time_between_tokens(thoughts, gaps):
    usage = {"completion_tokens": 8, "completion_tokens_details": {"reasoning_tokens": 5}}
    answer = [*[chunk(**thoughts)] * 5, *[chunk(content="a")] * 3, event({"usage": usage}), DONE]
    with Mock(fault=lambda _: streamed(*answer)) as mock:
        requests = outcome(url=mock.url, requests=2).requests
    rows = requests.drop(columns="itl_ms").assign(ttft_ms=10, latency_ms=24).to_dict("records")
    assert set(request_table(rows)["itl_ms"]) == {14 / gaps}
