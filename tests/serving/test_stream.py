"""Reading server-sent events, as real servers write them and as networks cut them."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.serving.worker.stream import Stream, StreamError, error_message
from serving.measuring import real_data
from serving.mock_server import DONE, chunk, event


def read(*reads):
    """Each read comes a second after the last."""
    stream = Stream()
    for second, data in enumerate(reads, 1):
        stream.feed(data, second)
    stream.close(len(reads))
    return stream


@pytest.mark.parametrize("size", [1, 7, 1 << 20])
def test_recorded_streams_give_their_text_and_counts_however_they_are_cut(size):
    expected = json.loads((real_data() / "expected.json").read_text())
    recorded = {name: facts for name, facts in expected.items() if name.endswith(".sse")}
    assert recorded
    for name, facts in recorded.items():
        body = (real_data() / name).read_bytes()
        stream = read(*(body[start : start + size] for start in range(0, len(body), size)))
        assert "".join(stream.pieces) == facts["text"]
        assert len(stream.pieces) == facts["content_chunks"]
        assert (stream.finish_reason, stream.done) == (
            facts["finish_reason"],
            facts["ends_with_done"],
        )
        for count in ("prompt_tokens", "completion_tokens"):
            assert stream.usage.get(count) == facts[count]


def test_recorded_errors_give_their_message():
    said = [error_message(path.read_bytes()) for path in sorted(real_data().glob("sse/*.json"))]
    assert [text[:20] for text in said] == ["request (1531 tokens", "Unexpected fields in"]


@given(
    st.lists(st.text(min_size=1), min_size=1, max_size=5),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sets(st.integers(1, 1500), max_size=200),
)
def test_an_event_split_across_reads_is_not_lost(texts, ending, cuts):
    spread = b'data:{"choices":\ndata: [{"delta": {"content": "two lines"}}]}\n\n'
    body = b": ping\n\nid: 1\n" + b"".join(chunk(content=text) for text in texts) + spread + DONE
    body = body.replace(b"\n", ending)
    edges = sorted({0, len(body), *(cut for cut in cuts if cut < len(body))})
    assert read(*(body[a:b] for a, b in pairwise(edges))).pieces == [*texts, "two lines"]


@pytest.mark.parametrize(
    "delta",
    [
        {"content": "a"},
        {"reasoning_content": "a"},
        {"reasoning": "a"},
        {"tool_calls": [{"function": {"arguments": "{"}}]},
    ],
)
def test_the_first_token_is_any_generated_text_and_never_the_role(delta):
    opening = chunk(role="assistant", content="")
    stream = read(opening, chunk(**delta), chunk(content="b"), chunk("stop"), DONE)
    assert (stream.first, stream.last) == (2, 3)


@pytest.mark.parametrize(
    ("rest", "kind"),
    [
        (event({"error": {"message": "out of memory"}}) + DONE, "error-event"),
        (event({"object": "error", "message": "out of memory"}) + DONE, "error-event"),
        (b"event: error\ndata: out of memory\n\n" + DONE, "error-event"),
        (b'error: {"message": "out of memory"}\n\n', "error-event"),
        (chunk("abort") + DONE, "error-event"),
        (chunk("timeout") + DONE, "error-event"),
        (chunk("cancelled") + DONE, "error-event"),
        (b"event: error\n\n" + DONE, "error-event"),
        (b"", "truncated"),
        (chunk(content="b")[:40], "truncated"),
        (b"data: {oops\n\n" + DONE, "bad-stream"),
        (b"data: {oops\ndata: [DONE]\n", "truncated"),
        (event({"choices": [7]}) + DONE, "bad-stream"),
    ],
)
def test_a_stream_that_began_well_can_still_fail(rest, kind):
    with pytest.raises(StreamError) as caught:
        read(chunk(content="a") + rest)
    assert caught.value.kind == kind


@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.parametrize(
    "rest",
    [
        b"event: error\n: worker lost\n\n" + DONE,
        b": worker lost\r\nevent: error\r\n\r\n" + DONE,
        b"event: error\n: worker\n: lost\n" + DONE,
        b"event: error\n: worker lost",
        b'event: error\ndata: "worker lost"\n\n',
        chunk({"error": "worker lost"}) + DONE,
    ],
)
def test_dynamos_errors_keep_their_message(rest, size):
    body = chunk(content="a") + b": keep-alive\n\nevent: metrics\n: {}\n\n" + rest
    with pytest.raises(StreamError, match=r"^worker lost$") as caught:
        read(*(body[start : start + size] for start in range(0, len(body), size)))
    assert caught.value.kind == "error-event"


@pytest.mark.parametrize(
    ("code", "message", "is_refusal"),
    [(503, "The request queue is full.", True), (503, "engine dead", False), (500, "busy", False)],
)
def test_an_error_event_can_be_a_refusal(code, message, is_refusal):
    with pytest.raises(StreamError) as caught:
        read(event({"error": {"message": message, "code": code}}))
    assert caught.value.is_refusal == is_refusal


def test_an_answer_with_no_text_is_a_failure():
    with pytest.raises(StreamError, match="no text"):
        read(chunk(role="assistant"), chunk("stop"), DONE)
