"""The whole suite as a stranger has it: from a wheel, outside the checkout, with no network."""

import subprocess
import sys
import zipfile
from importlib.util import find_spec

import pytest

import rackbook
from support import ON_PATH, RACKBOOK, ROOT, everything_in, need, options, shown

# A network namespace of its own, which has nothing but loopback.
OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
SMALL = options(launches=1, device="cpu", collectives="all_reduce", sizes="4K,8K", steps=3)
SMALL += options(timing="never", batches=2, max_rows=100, dtypes="int8", variants="accelerated")
SMALL += options(batch_sizes="1,2", threads=1, replicas=1, burn_in=1, parallelism="ddp")


@pytest.fixture
def installed(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    return ON_PATH | {"PYTHONPATH": str(tmp_path / "site")}


def test_the_wheel_has_every_notebook_and_the_template(tmp_path, spawn, installed):
    spawn(*RACKBOOK, "init", "mine", env=installed).finish(0)
    ours = {p.name for p in (ROOT / "notebooks").rglob("*.ipynb") if "checkpoint" not in p.name}
    assert {path.name for path in (tmp_path / "mine").iterdir()} == ours


def test_with_no_network_each_notebook_gives_a_clean_report_or_says_why_not(
    tmp_path, spawn, installed, page
):
    need(not subprocess.run([*OFFLINE, "true"]).returncode, "no network namespace can be made")
    need(find_spec("torchrec") and find_spec("transformers"), "the extras are not installed")
    env = installed | {"HF_HUB_CACHE": str(tmp_path / "no models"), "HF_TOKEN": "hf_hush_hush"}
    spawn(*OFFLINE, *shown("README.md", "./run_all.sh"), *SMALL, "--out", "o", env=env).finish(0)

    assert f"{tmp_path}/site/rackbook/notebooks/" in (tmp_path / "o/run.json").read_text()
    assert "hush" not in everything_in(tmp_path / "o")
    results = {p.parent.name: rackbook.load(p.parent) for p in tmp_path.glob("o/*/result.json")}
    skipped = results.pop("serving")
    assert (skipped.status, "cannot be downloaded" in skipped.error) == ("skipped", True)
    assert [result.status for result in results.values()] == ["passed"] * 7
    page.context.set_offline(True)
    for name, result in results.items():
        page.goto(result.folder.report.as_uri())
        figures = page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth && i.alt)")
        assert figures and all(alt and not alt.startswith("<") for alt in figures), name
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
        assert not page.locator("pre.said, pre.error").count(), name
