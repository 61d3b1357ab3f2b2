"""What is settled before a sweep: the address, the model, the key and the fields."""

import json
import re
import shutil
import socket
import ssl
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest

import rackbook
from rackbook.serving import Sweep
from rackbook.serving.measuring import small_model
from rackbook.serving.worker.endpoint import locate, parse_urls
from rackbook.suite import settings
from serving.measuring import outcome
from serving.mock_server import Mock, reply
from support import everything_in, need


def named_fields(found):
    return set(re.findall(r"\w+_\w+", found.findings["fields-refused"]))


@pytest.fixture
def closed_url():
    """A port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_an_unreachable_url_is_explained(closed_url):
    with pytest.raises(rackbook.Error, match="Connection refused"):
        outcome(url=closed_url)


@pytest.mark.parametrize(
    ("answer", "parameters", "words"),
    [
        (
            reply(404, {"error": "unknown"}),
            {"model": "mok"},
            "'mok' .*'mock'",
        ),
        (reply(401, {"error": "who?"}), {}, "HTTP 401.*OPENAI_API_KEY"),
        (reply(400, {"detail": "too long"}), {}, "HTTP 400: too long"),
        (reply(200, {"choices": []}), {}, "does not stream"),
    ],
    ids=["model", "key", "length", "stream"],
)
def test_a_refusal_is_explained_before_the_sweep(answer, parameters, words, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with Mock(fault=lambda _: answer) as mock, pytest.raises(rackbook.Error, match=words):
        outcome(url=mock.url, requests=100, **parameters)
    assert len(mock.seen) <= 8


def test_of_several_models_one_must_be_named_and_an_unlisted_one_is_doubted():
    with Mock(models=("a", "b")) as mock:
        with pytest.raises(rackbook.Error, match=r"a and b.*-p model="):
            outcome(url=mock.url)
        assert "a and b" in outcome(url=mock.url, model="c").findings["model-not-listed"]


@pytest.mark.parametrize("refused", [["min_tokens", "ignore_eos"], ["stream_options"]])
def test_only_the_fields_that_a_server_refuses_are_left_out(refused):
    def fault(request):  # it echoes every field, as FastAPI does
        return reply(422, {"detail": [request.body]}) if request.body.keys() & refused else None

    with Mock(fault=fault) as mock:
        found = outcome(url=mock.url, body='{"temperature": 0, "reasoning_effort": "none"}')
    sent = mock.seen[-1].body
    assert sent.keys() & {"min_tokens", "ignore_eos", "stream_options"} == {
        "min_tokens",
        "ignore_eos",
        "stream_options",
    } - set(refused)
    assert (sent["temperature"], sent["reasoning_effort"]) == (0, "none")
    assert named_fields(found) == set(refused)
    assert found.summary["errors"].item() == 0


@pytest.mark.parametrize("status", [401, 500])
def test_secrets_reach_the_server_and_nothing_else_even_when_it_echoes_them(status, monkeypatch):
    monkeypatch.setenv("PLAIN_NAME", "hush/1")
    monkeypatch.setenv("OTHER_NAME", "hush2")
    monkeypatch.setenv("THIRD_NAME", "hush5")

    def echo(request):
        words = [request.target, *request.headers.values(), quote(request.headers["authorization"])]
        return reply(status, {"error": " ".join(word for word in words if "hush" in word)})

    with Mock(fault=echo) as mock:
        url = mock.url + "/sk-hush-hush-6/${THIRD_NAME}?token=hush4"
        headers = "X-Pass-Word: ${OTHER_NAME}, X-Plain: hush3-and-more"
        try:
            found = outcome(url=url, api_key_env="PLAIN_NAME", headers=headers)
            said = found.findings["most-failed"] + found.launches.to_csv() + found.requests.to_csv()
        except rackbook.Error as error:
            said = str(error)
    sent = mock.seen[-1]
    assert sent.target == "/sk-hush-hush-6/hush5/v1/chat/completions?token=hush4"
    assert [sent.headers[name] for name in ("authorization", "x-pass-word", "x-plain")] == [
        "Bearer hush/1",
        "hush2",
        "hush3-and-more",
    ]
    assert "token=[hidden]" in said
    assert ("PLAIN_NAME" in said) == (status == 401)
    assert "hush" not in said + everything_in(Path("outputs"))


def test_https_needs_a_trusted_certificate_and_reuses_its_connections(monkeypatch):
    need(shutil.which("openssl"), "openssl is not installed")
    making = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=mock"
    subprocess.run([*making.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    with Mock(tls=tls, keep_alive=True) as mock:
        with pytest.raises(rackbook.Error, match=r"TLS failed: .*certificate"):
            outcome(url=mock.url)
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        assert outcome(url=mock.url, requests=12).summary["errors"].item() == 0
    assert mock.connections < 12


def test_a_key_does_not_follow_a_redirect(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush-hush")
    with Mock() as other:
        moved = reply(307, b"", f"Location: {other.url}/v1/chat/completions")
        with Mock(fault=lambda _: moved) as mock, pytest.raises(rackbook.Error, match="redirects"):
            outcome(url=mock.url)
    assert not other.seen


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("a.test:8000", "http://a.test:8000/v1/chat/completions"),
        ("https://a.test/v1/", "https://a.test/v1/chat/completions"),
        ("n=http://me:pw@a.test/llama", "http://a.test/llama/v1/chat/completions"),
        ("http://a.test/v1beta/openai", "http://a.test/v1beta/openai/chat/completions"),
        ("http://a.test/v1/completions", "http://a.test/v1/completions"),
        ("http://[::1]/x/chat/completions?v=1", "http://[::1]/x/chat/completions?v=1"),
    ],
)
def test_a_url_may_be_the_root_the_api_or_the_route(typed, url):
    (item,) = parse_urls(parse_urls(typed))
    assert locate(item, "chat", {}, {}, "").url() == url


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("url", "ftp://a.test?token=hush", "http://HOST:8000"),
        ("url", "http://a.test:hush", "http://HOST:8000"),
        ("url", "a.test,a.test", "given twice"),
        ("headers", "Bearer hush", "X-Team: search"),
        ("headers", {"X-A": "hush\r\nX-B: 1"}, "X-Team: search"),
        ("api_key_env", "sk-hush", "no such variable"),
        ("concurrency", "0", "65,536"),
        ("concurrency", "", "1 to 100 values"),
        ("rate", "1e9", "1,000,000"),
        ("shared_prefix", "50", "50"),
        ("gpus", "8,16", "one=8,other=16"),
        ("body", "stream=false", "'stream'"),
        ("prompts", "absent.jsonl", "absent.jsonl"),
    ],
)
def test_a_bad_parameter_is_refused_without_repeating_a_secret(field, value, words):
    with pytest.raises(rackbook.Error, match=f"^{field}: .*{words}") as caught:
        Sweep(**{field: value})
    assert "hush" not in str(caught.value)


def test_a_displayed_sweep_shows_no_secret():
    sweep = Sweep(
        url="me:hush@a.test/v1?key=hush", headers="X-A: hush", body="api_key=hush", gpus=8
    )
    assert "hush" not in f"{sweep} {sweep!r}"
    assert "gpus=8" in repr(sweep)


def test_typed_values_mean_the_same_when_they_are_converted_again():
    sweep = Sweep(
        max_ttft_ms="1.5s",
        max_itl_ms="none",
        gpus="a/b=8,host:80=16",
        body='nvext={"ignore_eos": true},max_tokens=null',
        headers="X-A=1,2, X-B: b",
    )
    assert Sweep(**vars(sweep)) == sweep
    assert (sweep.max_ttft_ms, sweep.max_itl_ms) == (1500, None)
    assert sweep.gpus == {"a/b": 8, "host:80": 16}
    assert sweep.body == {"nvext": {"ignore_eos": True}, "max_tokens": None}
    assert sweep.headers == {"X-A": "1,2", "X-B": "b"}


def test_what_stands_in_quotes_in_a_body_stays_text(tmp_path):
    body = {"user": "123", "stop": ["1", "null"], "nvext": {"ignore_eos": True}, "top_k": 1}
    file = tmp_path / "p.yaml"
    file.write_text(
        "body:\n  user: '123'\n  stop: ['1', 'null']\n  nvext: {ignore_eos: true}\n  top_k: 1"
    )
    (from_file,) = settings.from_file(file)
    for form in (body, repr(body), json.dumps(body), from_file.value):
        assert Sweep(body=form).body == body


@pytest.mark.parametrize(
    ("parameters", "words"),
    [({"requests": 1_000_000}, "40,000,000 tokens"), ({"model": "a/b"}, "`url`")],
)
def test_without_a_url_nothing_large_is_begun(parameters, words):
    with pytest.raises(rackbook.Error, match=f"skipped: .*{words}"):
        outcome(**parameters)


def test_a_model_server_that_dies_is_quoted(tmp_path):
    server = small_model.serving(["sh", "-c", "echo no memory; exit 3"], tmp_path / "log", list)
    with pytest.raises(rackbook.Error, match="exited with status 3: no memory"), server:
        pass


def test_a_server_that_asks_for_the_new_name_of_max_tokens_gets_it():
    def fault(request):
        if "min_tokens" in request.body:
            return reply(400, {"error": {"message": "Unknown parameter: 'min_tokens'."}})
        said = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        return reply(400, {"error": {"message": said}}) if "max_tokens" in request.body else None

    with Mock(fault=fault) as mock:
        found = outcome(url=mock.url, output_tokens=5)
    assert found.summary[["errors", "output_tokens"]].to_numpy().tolist() == [[0, 5]]
    assert named_fields(found) == {"min_tokens"}
