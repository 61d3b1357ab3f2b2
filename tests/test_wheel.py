import subprocess
import sys
import zipfile

import rackbook
from support import RACKBOOK, ROOT, nccl_log, saturating


def test_the_wheel_runs_outside_the_checkout_with_every_notebook_and_template(tmp_path, spawn):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    installed = {"PYTHONPATH": str(tmp_path / "site")}

    planned = spawn(*RACKBOOK, "run", "all", "--dry-run", env=installed).finish(0).output
    assert f"collectives: {tmp_path}/site/rackbook/notebooks/collectives.ipynb" in planned
    spawn(*RACKBOOK, "init", "mine", env=installed).finish(0)
    ours = {
        path.name for path in (ROOT / "notebooks").rglob("*.ipynb") if "checkpoint" not in path.name
    }
    assert {path.name for path in (tmp_path / "mine").iterdir()} == ours
    (tmp_path / "a.log").write_text(nccl_log(saturating(400)))
    spawn(*RACKBOOK, "run", "collectives", "-plogs=a.log", "--out", "o", env=installed).finish(0)
    assert "<img" in rackbook.load(tmp_path / "o/collectives").folder.report.read_text()
