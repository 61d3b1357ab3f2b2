"""notebooks/nsight.ipynb, and its built-in job on real ranks."""

import ast
import json
import sys
from importlib.util import find_spec

import matplotlib.pyplot as plt
import nbformat
import pytest

import rackbook
from nsight.simulated import MS, SECRET, Export, Job
from rackbook import nsight
from support import ROOT, nccl_log, need, saturating, shown

# What boot.py does, but without pandas, as in a training job's container.
RANK = "import sys; sys.modules['pandas'] = None; "
RANK += "from rackbook.launch.rank.runtime import main; main(sys.argv[1])"
JOB = {"parallelism": "ddp", "width": 32, "steps": 4, "late_rank": None}


def test_the_built_in_job_names_a_rank_that_is_delayed_on_purpose(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("RACKBOOK_NODE", "node7")  # as in a pod
    values = ["-p", "late_rank=1", "-p", "width=64", "-p", "device=cpu"]
    cli("run", "nsight", *values, "--out", "o").finish(0).assert_nothing_is_left()
    result = rackbook.load(tmp_path / "o/nsight")
    found = {finding.code: finding for finding in result.findings}
    assert found["late-rank"].subjects == [1, "node7"]
    assert "data loader" in found["late-rank"].text
    assert "cpu-stand-in" in found
    assert result.answer.startswith("Rank 1 ")
    assert "-p device=cpu -p ranks_per_node=2" in found["baseline-missing"].text
    assert set(result.tables["metrics"]["case"]) == {"step on CPU"}
    assert result.tables["steps"].groupby("rank").size().min() >= 19
    assert len(list(tmp_path.glob("o.captures/*/launch-0/rank000[01]-*.json"))) == 2
    assert not list(tmp_path.glob("o/**/rank0*"))


@pytest.mark.slow
def test_a_real_fsdp_job_with_no_late_rank_accuses_none():
    for _ in range(2):  # other work on the machine can truly delay a rank, though seldom twice
        run = rackbook.start("even", device="cpu", launches=1)
        (profile,) = nsight.capture(nsight.Study(parallelism="fsdp", width=32), run)
        run.finish()
        codes = [f.code for f in nsight.Analysis(profile).findings()]
        if "late-rank" not in codes:
            break
    assert "nobody-late" in codes
    assert "all_gather" in set(profile.matched.launches.query("complete")["operation"])


def test_the_worker_runs_under_the_real_nsys_and_needs_no_pandas(nsys, tmp_path, spawn):
    need(find_spec("nvtx"), "the nvtx package is not installed")
    task = {"worker": "rackbook.nsight.worker:main", "folder": str(tmp_path)}
    task["arguments"] = JOB | {"folder": str(tmp_path / "c"), "nsys": True}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    pod = {"RACKBOOK_NODE": "node7"}
    spawn(sys.executable, "-c", RANK, json.dumps(task), env=meeting | pod).finish(0)
    (sample,) = map(json.loads, next(tmp_path.rglob("*.jsonl")).read_text().splitlines())
    profile = nsight.read(sample["capture"])
    assert profile.ranks["host"].tolist() == ["node7"]
    ranges = profile.summary("ranges")
    assert ranges[["name", "count"]].to_numpy().tolist() == [["step", 4]]


def test_captures_make_a_report_with_users_text_as_text_and_no_secret(tmp_path, spawn):
    Job(ranks=4, late={2: 3 * MS}).write(tmp_path / "captures")
    Job(ranks=4).write(tmp_path / "last-week")
    (tmp_path / "captures/cut.sqlite").write_bytes(b"SQLite format 3\0")
    odd = Export(host="$<b>n</b>$", variables={"RANK": 9})
    odd.kernel("<script>alert(1)</script>", MS, 999 * MS)
    odd.write(tmp_path / "captures/odd.sqlite")
    (tmp_path / "a.log").write_text(nccl_log(saturating(200), ranks=4, nodes=2))
    spawn(*shown("nsight.md", "run nsight", {"outputs/fabric": "a.log"}), "--out", "o").finish(0)
    result = rackbook.load(tmp_path / "o/nsight")
    codes = {finding.code for finding in result.findings}
    assert {"late-rank", "slow-collective", "change", "unreadable-capture"} <= codes
    assert result.tables["kernels"]["name"][0] == "<script>alert(1)</script>"
    assert not result.tables["metrics"]["complete"].any()
    page = result.folder.report.read_text()
    assert "rackbook run collectives -p collectives=all_reduce,all_gather" in page
    assert not any(text in page for text in ("<script>alert", "<b>n</b>"))
    saved = [path.read_bytes() for path in (tmp_path / "o").rglob("*.*")]
    assert not any(SECRET.encode() in content for content in saved)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("cuda_graph", "cuda"),
        ("gpu_metrics", "hardware-metrics"),
        ("kineto_ddp_sizes", "cost"),
        ("nccl_payload_2.21.5", "nccl"),
    ],
)
def test_every_cell_shows_something_for_every_kind_of_real_capture(real, tmp_path, name, cell):
    (tmp_path / "a.log").write_text(nccl_log(saturating(200), ranks=2))
    values = {"captures": real / name, "before": real / name, "baseline": tmp_path / "a.log"}
    outputs, job = run_cells(values)
    assert [id for id, output in outputs.items() if not output] == SETUP_CELLS
    assert outputs[cell][0] == "plot" or len(outputs[cell][0].frame)
    assert (job.change["change_ns"] == 0).all()


SETUP_CELLS = ["imports", "parameters", "start", "measure", "stacked-bars", "choose-ranks"]
SETUP_CELLS += ["choose-columns"]


def run_cells(parameters):
    """Run the notebook without a kernel, and return what each cell shows."""
    outputs, scope = {}, {}
    for cell in nbformat.read(ROOT / "notebooks/nsight.ipynb", 4).cells:
        if cell.cell_type != "code":
            continue
        *body, last = ast.parse(cell.source).body
        items = outputs[cell.id] = []
        scope |= {"display": items.append, "print": items.append}
        scope["has_rows"] = lambda table, note, items=items: len(table) or items.append(note)
        is_value = isinstance(last, ast.Expr)
        exec(compile(ast.Module(body + [last] * (not is_value), []), cell.id, "exec"), scope)
        if is_value and (value := eval(ast.unparse(last), scope)) is not None:
            items.append(value)
        if plt.get_fignums():
            items.insert(0, "plot")
        plt.close("all")
        scope |= parameters if cell.id == "parameters" else {}
    return outputs, scope["job"]
