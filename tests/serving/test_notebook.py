"""notebooks/serving.ipynb, in each of the ways that it is run."""

import json
import signal
import sys

import rackbook
from rackbook.suite import catalog
from serving.measuring import NOTEBOOK, need_small_model
from serving.mock_server import Mock, reply
from support import everything_in, options, shown, wait_until


def test_with_no_url_a_real_model_is_started_measured_and_stopped(tmp_path, spawn):
    need_small_model()
    values = options(concurrency="1,2", requests=2, warmup=0, launches=1, device="cpu")
    command = spawn(*shown("serving.md", "run serving"), *values, "--out", "o")
    command.finish(0, timeout=600).assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/serving")
    summary = result.tables["summary"]
    assert summary[["concurrency", "requests", "errors"]].to_numpy().tolist() == [
        [1, 2, 0],
        [2, 2, 0],
    ]
    assert (summary[["ttft_ms_p50", "output_tokens_per_s"]] > 0).all(axis=None)
    assert set(summary["deployment"]) == {"SmolLM2-135M-Instruct on CPU"}
    assert set(summary["counted_by"]) == {"usage"}
    assert {"cpu", "fields-refused"} <= {finding.code for finding in result.findings}
    assert '<pre class="said">' not in result.folder.report.read_text()


def test_deployments_are_measured_and_held_against_earlier_ones(tmp_path, spawn):
    def run(command, out, **values):
        spawn(*command, *options(launches=1, warmup=0, **values), "--out", out).finish(0)
        return rackbook.load(tmp_path / out / "serving")

    small = {"concurrency": "1,4", "rounds": 1, "output_tokens": 20}
    # With first tokens this slow, a busy machine's delays do not put the client in doubt.
    with Mock(ttft_s=1.5, itl_s=0.02) as mock:
        here = {"http://node1:8000": mock.url}
        run(shown("serving.md", "-p gpus=8", here), "outputs/job-41", **small)
        assert len(mock.seen[-1].words) == 3000
        mock.ttft_s, mock.itl_s = 0.6, 0.004
        both = run(shown("serving.md", "disaggregated", here), "both", **small)
        assert mock.seen[-1].body["nvext"] == {"ignore_eos": True}
        (tmp_path / "chats.jsonl").write_text('{"prompt": "Hello"}')
        chats = run(shown("serving.md", "rate=", here), "chats", requests=2)
        assert mock.seen[-1].words[-1] == "Hello"
    assert list(both.tables["summary"]["gpus"]) == [16, 16, 8, 8]
    assert ["disaggregated"] in [found.subjects for found in both.findings if found.code == "wins"]
    assert list(chats.tables["summary"]["rate"]) == [2, 4, 8]

    (tmp_path / "artifacts").mkdir()
    theirs = {"output_throughput": 800, "max_concurrency": 8, "mean_tpot_ms": 10, "completed": 9}
    (tmp_path / "artifacts/$x^$.json").write_text(json.dumps(theirs))
    read = run(shown("serving.md", "artifacts"), "read").tables["summary"].set_index("deployment")
    assert (len(read), read.loc["$x^$", "tokens_per_s_per_gpu"]) == (3, 50)


def test_an_interrupted_sweep_is_drawn_and_leaves_no_secret(tmp_path, cli):
    def fault(request):
        if request.number == 2:
            return reply(500, f"<script>{request.target} {request.headers}".encode())
        return b"" if request.number > 8 else None

    with Mock(fault=fault) as mock:
        url = mock.url.replace("//", "//me:hush1@") + "/v1?key=hush2"
        values = options(url=url, headers="X-Own: hush3-and-more", requests=4, warmup=0)
        command = cli("run", "serving", *values, "--out", "o")
        wait_until(lambda: len(mock.seen) > 9)
        command.process.send_signal(signal.SIGTERM)
        command.finish().assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/serving")
    assert result.status == "interrupted"
    assert result.tables["summary"]["errors"].tolist() == [1, 0]
    report = result.folder.report.read_text()
    assert "data:image/png" in report
    assert "&lt;script&gt;/v1/chat/completions?key=[hidden]" in report
    login = mock.seen[0].headers["authorization"].removeprefix("Basic ")
    for secret in ("hush", login):
        assert secret not in command.output + everything_in(tmp_path / "o")


def test_plain_papermill_takes_the_same_text(tmp_path, spawn):
    with Mock() as mock:
        values = {"url": mock.url, "concurrency": "2", "requests": "4", "ignore_eos": "false"}
        values |= {"headers": "X-Own: hush-hush", "body": '{"top_k": 1}', "max_itl_ms": "None"}
        arguments = [word for name, value in values.items() for word in ("-p", name, value)]
        spawn(sys.executable, "-m", "papermill", NOTEBOOK, "out.ipynb", *arguments).finish(0)
    result = rackbook.load(next(tmp_path.glob("outputs/*/serving")))
    assert (result.status, result.tables["summary"]["requests"].item()) == ("passed", 4)
    assert set(result.tables["metrics"]["launch"]) == {0, 1, 2}
    assert mock.seen[-1].body.keys() & {"top_k", "ignore_eos"} == {"top_k"}
    assert "hush" not in everything_in(tmp_path / "outputs")
    cells = json.loads((tmp_path / "out.ipynb").read_text())["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert not any("hush-hush" in json.dumps(output) for output in outputs)
    assert result.answer


def test_the_full_preset_is_the_dynamo_guides_workload():
    sweep = rackbook.serving.Sweep(
        **{k: v for k, v in catalog.read(NOTEBOOK).presets["full"].items() if k != "timeout"}
    )
    assert (sweep.input_tokens, sweep.output_tokens, sweep.ignore_eos) == (3000, 150, True)
    counts = [(load.requests_in(sweep.warmup), sweep.measured(load)) for load in sweep.loads()]
    assert counts == [(2 << n, 10 << n) for n in range(9)]
