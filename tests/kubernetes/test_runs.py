"""Notebooks on Kubernetes, as a user with the minimal Role runs them."""

import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata

import pytest
import yaml
from packaging.requirements import Requirement

import rackbook
from nsight import documented
from rackbook import nsight
from support import ON_PATH, ROOT, everything_in, need, options, shown, wait_until, write_notebook

pytestmark = pytest.mark.kubernetes

WHERE_AM_I = """
def worker(rank):
    import importlib.util, os
    sees = [name for name in ("pandas", "psutil") if importlib.util.find_spec(name)]
    sees += os.listdir(CHECKOUT) + [name for name in os.listdir(RUN) if name.endswith(".json")]
    rank.record(sees=",".join(sees))
"""


def python_with_only_torch(folder):
    """An environment like that of a stock image: torch, numpy and what those depend on."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = sysconfig.get_path("purelib", vars={"base": folder})
    wanted, tops = ["torch", "numpy"], {}
    for name in wanted:
        found = metadata.distribution(name)
        tops |= {file.parts[0]: found.locate_file(file.parts[0]) for file in found.files}
        needs = map(Requirement, found.requires or ())
        wanted += [it.name for it in needs if not it.marker or it.marker.evaluate({"extra": ""})]
    for top in tops.keys() - {"..", "__pycache__"}:
        (folder / packages / top).symlink_to(tops[top])
    return folder / "bin" / "python"


def test_pods_need_only_torch_and_none_of_this_machines_files(tmp_path, namespace):
    hidden = {"name": "ranks", "volumeMounts": [{"name": "hide", "mountPath": str(ROOT / "lib")}]}
    template = {"spec": {"containers": [hidden], "volumes": [{"name": "hide", "emptyDir": {}}]}}
    (tmp_path / "pod.yaml").write_text(yaml.safe_dump(template))
    namespace.settings('pod_template = "pod.yaml"', python_with_only_torch(tmp_path / "image"))
    worker = WHERE_AM_I.replace("CHECKOUT", repr(str(ROOT / "lib")))
    write_notebook(
        tmp_path / "own.ipynb",
        worker.replace("RUN", repr(str(tmp_path / "o/own"))),
        "import rackbook\nrun = rackbook.start('own')\nrun.launch(worker)\nrun.finish()",
        parameters='launches = 1\nlauncher = "auto"\nnodes = None\ndevice = "cpu"',
    )
    for node in ("node1", "node2", "node3", "node4"):
        namespace.admin("limit", node, "200mbit")
    try:
        command = shown("kubernetes.md", "run collectives", {"IMAGE": "torch", "4": 2, "8": 4})
        command.insert(command.index("collectives") + 1, "own.ipynb")
        values = options(collectives="all_reduce", sizes="4M", launches=2, device="cpu")
        namespace.assert_nothing_is_left(namespace.start(*command, *values, "--out", "o").finish(0))
    finally:
        for node in ("node1", "node2", "node3", "node4"):
            namespace.admin("limit", node, "off")

    result, own = (rackbook.load(tmp_path / "o" / name) for name in ("collectives", "own"))
    assert set(own.tables["samples"]["sees"]) == {""}
    assert (result.tables["summary"]["busbw_gb_s"] / 0.025 > 0.5).all()
    assert (result.tables["summary"]["busbw_gb_s"] / 0.025 < 1.05).all()
    # Each rank stays on its node, in every launch of both notebooks.
    places = [it.tables["samples"][["rank", "host"]].drop_duplicates() for it in (result, own)]
    assert places[0].to_numpy().tolist() == places[1].to_numpy().tolist()
    assert len(places[0]) == places[0]["host"].str.fullmatch("node[1-4]").sum() == 2
    assert namespace.token[-30:] not in everything_in(tmp_path / "o")


@pytest.mark.parametrize("cloud", ["gke", "eks", "aks"])
def test_the_api_server_accepts_the_manifests_of_each_example(tmp_path, namespace, cloud):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    text = (ROOT / f"examples/kubernetes/{cloud}.toml").read_text()
    extra = '[kubernetes]\nhost_network = true\nqueue = "team"\nshared_memory = "1G"'
    (tmp_path / "rackbook.toml").write_text(text.replace("[kubernetes]", extra))
    printed = namespace.start(*shown("kubernetes.md", "--dry-run")).finish(0).output
    accepted = namespace.kubectl("create", "--dry-run=server", "-oyaml", "-f-", stdin=printed)
    job = next(it for it in yaml.safe_load_all(accepted) if it["kind"] == "Job")
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "8"
    assert pod["hostNetwork"] and pod["nodeSelector"] and pod["tolerations"]
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert not namespace.objects()


def test_doctor_reports_access_rights_and_gpus(namespace, spawn):
    def states(command):
        lines = (line.split(maxsplit=1) for line in command.output.splitlines())
        return {rest[:14].strip(): (state, rest[14:]) for state, rest in lines}

    as_admin = spawn(*shown("kubernetes.md", "doctor"), env=namespace.admin_env)
    namespace.kubectl(
        "patch", "role", "rackbook", "--type=json", '-p=[{"op":"remove","path":"/rules/3"}]'
    )
    as_user = states(namespace.cli("doctor").finish(1))
    assert [as_user[name][0] for name in ("Kubernetes", "pod rights", "pod GPUs")] == [
        "ok",
        "broken",
        "absent",
    ]
    assert "get pods/log" in as_user["pod rights"][1] and "jobs" not in as_user["pod rights"][1]
    as_admin = states(as_admin.finish(0))
    assert as_admin["pod rights"][0] == "ok"
    assert "16 of nvidia.com/gpu" in as_admin["pod GPUs"][1]


def test_the_example_job_leaves_its_captures_on_a_volume(tmp_path, namespace):
    need(shutil.which("nsys"), "nsys is not on PATH")
    documented.write_training(tmp_path)
    (tmp_path / "volume").mkdir()
    space = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = space | {
        "capacity": {"storage": "1Gi"},
        "hostPath": {"path": str(tmp_path / "volume")},
    }
    claim = space | {"volumeName": namespace.name, "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": namespace.name},
            "spec": volume,
        },
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "captures"},
            "spec": claim,
        },
    )
    text = (ROOT / "examples/kubernetes/profile.yaml").read_text()
    service, job = yaml.safe_load_all(text.replace("node=8", "node=1").replace("gpu: 8", "gpu: 4"))
    (container,) = job["spec"]["template"]["spec"]["containers"]
    container["workingDir"] = str(tmp_path)
    container["env"].append({"name": "PATH", "value": ON_PATH["PATH"]})
    namespace.create(service, job)
    wait_until(lambda: namespace.find("jobs")[0]["status"].get("conditions"))
    assert namespace.find("jobs")[0]["status"].get("succeeded") == 2, namespace.kubectl(
        "logs", "job/train"
    )

    nodes = {pod["spec"]["nodeName"] for pod in namespace.find("pods")}
    profile = nsight.read(tmp_path / "volume")
    assert (profile.ranks["rank"].tolist(), set(profile.ranks["host"])) == ([0, 1], nodes)
    assert profile.summary("ranges", by_rank=True).query("name == 'step'")["count"].tolist() == [
        20,
        20,
    ]


def test_from_a_cell_the_ranks_get_the_input_that_a_topic_saved_in_every_launch(
    tmp_path, namespace
):
    worker = """
def worker(rank, path):
    import numpy
    rank.record(total=int(numpy.load(path)["values"].sum()))
"""
    launch = """
import numpy, rackbook
run = rackbook.start("own", launcher="kubernetes", nodes=2, launches=2, device="cpu")
numpy.savez(run.folder / "input.npz", values=numpy.arange(10_000))
run.launch(worker, {"path": str(run.folder / "input.npz")})
run.finish()
"""
    write_notebook(tmp_path / "own.ipynb", worker, launch)
    papermill = namespace.start(sys.executable, "-m", "papermill", "own.ipynb", "out.ipynb")
    namespace.assert_nothing_is_left(papermill.finish(0))
    (folder,) = tmp_path.glob("outputs/*/own")
    assert rackbook.load(folder).tables["samples"]["total"].tolist() == [49_995_000] * 4
