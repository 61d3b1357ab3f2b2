import os

from rackbook.suite import doctor, workspace


def test_the_doctor_names_what_is_absent_or_broken_with_its_remedy(tmp_path, cli):
    (tmp_path / "fake").mkdir()
    (tmp_path / "fake/torchrec.py").write_text("raise OSError('libcuda.so is missing')")
    path = f"{tmp_path / 'fake'}:{os.environ.get('PYTHONPATH', '')}"
    output = cli("doctor", env={"PATH": "", "PYTHONPATH": path, "CXX": "no++"}).finish(1).output
    lines = {line[8:22].strip(): line for line in output.splitlines()}
    assert lines.keys() >= {"torch", "GPUs", "NCCL", "Slurm", "nsys", "shared folder"}
    assert lines["torch"].startswith("ok")
    assert lines["compiler"].startswith("absent")
    assert "Install g++" in lines["compiler"]
    assert lines["TorchRec"].startswith("broken")
    assert "libcuda.so is missing), so qebc is skipped. Run: rackbook install" in lines["TorchRec"]


def test_a_cuda_build_on_a_node_without_a_driver_is_not_broken(tmp_path, monkeypatch):
    cause = "libnvidia-ml.so.1: cannot open shared object file"
    (tmp_path / "for_gpus.py").write_text(f"raise OSError('no library') from OSError({cause!r})")
    monkeypatch.syspath_prepend(tmp_path)
    assert doctor._module("TorchRec", "for_gpus", "").state == "absent"


def test_a_folder_that_cannot_be_written_is_broken(tmp_path):
    assert doctor._folder(tmp_path / "absent/outputs").state == "broken"


def test_init_never_overwrites_an_edited_notebook(tmp_path, cli):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/collectives.ipynb").write_text("edited")
    assert "collectives.ipynb already exists" in cli("init", "mine").finish(0).output
    assert (tmp_path / "mine/collectives.ipynb").read_text() == "edited"
    assert "Did it change?" in cli("list", "mine/compare.ipynb").finish(0).output


def test_the_tunnel_to_a_compute_node_jumps_over_the_login_node(monkeypatch):
    for name, value in {
        "SLURM_JOB_ID": "1",
        "SLURM_SUBMIT_HOST": "login.lab",
        "SLURMD_NODENAME": "gpu7",
        "LOGNAME": "me",
    }.items():
        monkeypatch.setenv(name, value)
    assert workspace.tunnel(8890) == "ssh -N -L 8890:127.0.0.1:8890 -J me@login.lab me@gpu7"
