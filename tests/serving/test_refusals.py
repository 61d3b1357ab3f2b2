"""Servers that turn requests away: back-off, Retry-After and the admission limit."""

from time import monotonic

import pytest

import rackbook
from rackbook.serving import answer
from rackbook.serving.analysis.points import admission
from rackbook.serving.worker.client import retry_after
from serving.measuring import numbers, outcome
from serving.mock_server import DONE, Mock, chunk, event, reply, streamed

FULL = streamed(event({"error": {"message": "The request queue is full.", "code": 503}}), DONE)


@pytest.mark.parametrize(
    ("refusal", "users", "processes"), [(reply(429), 4, 1), (FULL, 12, 2)], ids=["429", "SGLang"]
)
@pytest.mark.slow
def test_refused_users_use_up_no_requests_and_the_limit_is_reported(
    refusal, users, processes, monkeypatch
):
    monkeypatch.setattr("rackbook.serving.analysis.points._LAG_MS", float("inf"))  # ignore stalls
    with Mock(ttft_s=0.2, fault=lambda it: refusal if it.in_flight > 3 else None) as mock:
        found = outcome(url=f"a={mock.url}", concurrency=users, requests=24, clients=processes)
    point = found.summary.iloc[0]
    assert found.requests["request"].tolist() == list(range(24))
    assert point[["errors", "admission_limit", "meets_limits"]].tolist() == [0, 3, False]
    assert 0 < point["refusals"] == len(mock.seen) - 25
    assert numbers(found.findings["admission-limit"]) == [3, point["refusals"], users]
    assert not found.findings.keys() & {"errors", "most-failed", "concurrency-not-reached"}
    assert numbers(answer(found.launches))[-1] == 3


@pytest.mark.slow
def test_retry_after_is_honoured_in_the_first_check_and_within_and_between_phases():
    times = []

    def fault(request):
        times.append(monotonic())
        return reply(429, b"", "Retry-After: 0.7") if request.number in (0, 2, 4) else None

    with Mock(fault=fault) as mock:
        found = outcome(url=mock.url, concurrency=1, warmup=1, requests=4)
    assert min(times[number + 1] - times[number] for number in (0, 2, 4)) >= 0.7
    assert found.requests["error"].dropna().tolist() == ["http-429"]
    assert found.findings.keys() & {"refused", "admission-limit"} == {"refused"}


@pytest.mark.parametrize("headers", [[], ["Retry-After: 3600"]])
@pytest.mark.slow
def test_a_server_that_refuses_everything_is_soon_left_alone(headers):
    with Mock(fault=lambda it: reply(429, b"quota", *headers) if it.number else None) as mock:
        found = outcome(url=mock.url, concurrency="4,8", requests=1000)
    assert len(mock.seen) < 50
    assert found.summary["load"].tolist() == ["4"]
    assert "quota" in found.findings["most-failed"]


def test_a_wait_longer_than_the_timeout_stops_the_run_before_the_sweep():
    with (
        Mock(fault=lambda _: reply(429, b"", "Retry-After: 3600")) as mock,
        pytest.raises(rackbook.Error, match="3,600 s"),
    ):
        outcome(url=mock.url)
    assert len(mock.seen) == 1


def test_failures_that_end_in_done_are_counted():
    begun = chunk(content="a")
    faults = {
        2: streamed(begun, b"event: error\n: worker lost\n\n", DONE),
        4: streamed(begun, DONE),
    }
    with Mock(fault=lambda request: faults.get(request.number)) as mock:
        found = outcome(url=mock.url, concurrency=1, requests=6)
    assert found.requests["error"].dropna().tolist() == ["error-event", "truncated"]
    assert "worker lost" in found.findings["errors"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2", 2),
        ("Mon, 02 Mar 2026 10:00:30 GMT", 30),
        ("Mon, 02 Mar 2026 09:00:00 GMT", 0),
        *((text, None) for text in ("", "soon", "-1", "nan", "Mon, 02 Mar 99999 10:00:30 GMT")),
    ],
)
def test_retry_after_is_seconds_or_a_date(text, seconds):
    assert retry_after({"Retry-After": text, "Date": "Mon, 02 Mar 2026 10:00:00 GMT"}) == seconds


@pytest.mark.parametrize(("refused_at", "limit"), [([0.5, 1.5], 3), ([2.5, 2.6, 2.7], None)])
def test_a_rate_limit_is_not_reported_as_an_admission_limit(refused_at, limit):
    rows = [{"start_s": start, "end_s": start + 1, "ttft_ms": 100} for start in (0, 1, 3)] * 3
    assert admission(rows, refused_at).get("admission_limit") == limit
