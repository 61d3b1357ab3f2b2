"""The parts of the Kubernetes launcher that need no cluster."""

import random
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rackbook.errors import Error, UsageError
from rackbook.launch import site
from rackbook.launch.kubernetes import access, manifests
from rackbook.launch.rank.pod_log import Reader, Writer
from rackbook.record.exclusion import in_terms_of, write_exclude
from support import ROOT


def pod_of(table, template="", **arguments):
    Path("pod.yaml").write_text(template)
    Path("rackbook.toml").write_text(
        f'[kubernetes]\nimage = "a"\npod_template = "pod.yaml"\n{table}'
    )
    job = manifests.for_launch(site.read(), "run", 1, "python3", 2, **arguments)[-1]
    return job["spec"]["template"]


@given(st.lists(st.binary(max_size=30_000), min_size=1, max_size=4), st.data())
def test_a_log_that_is_read_again_from_any_earlier_line_gives_the_same_files(pieces, data):
    folder, log, shown = Path("run").resolve(), [], []
    folder.mkdir(exist_ok=True)
    writer, path = Writer([folder], log.append), folder / "samples.jsonl"
    path.write_bytes(b"x")
    for number, piece in enumerate(pieces):
        with path.open("ab") as file:
            file.write(piece)
        writer.send_files(only_growing=True)
        writer.send(line=str(number))
    writer.send(end=True)
    assert max(map(len, log)) < 16 << 10
    shutil.rmtree(folder)

    broken_at = data.draw(st.integers(0, len(log)))
    resumed_at = data.draw(st.integers(0, broken_at))
    reader = Reader("node1", [folder], shown.append)
    for line in [*log[:broken_at], "a warning of Python", *log[resumed_at:]]:
        reader.feed(line)
    assert path.read_bytes() == b"x" + b"".join(pieces)
    assert (shown, reader.has_ended) == ([str(it) for it in range(len(pieces))], True)


def test_lines_that_were_rotated_away_are_reported():
    log = []
    writer, reader = Writer([], log.append), Reader("node1", [], print)
    for _ in range(5):
        writer.send()
    reader.feed(log[0])
    with pytest.raises(Error, match=r"3 lines .* node1"):
        reader.feed(log[4])


def test_a_pod_can_write_only_into_the_runs_folders(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/file").write_text("x")
    log = []
    Writer([tmp_path / "other"], log.append).send_files(only_growing=False)
    with pytest.raises(Error, match="outside"):
        Reader("node1", [tmp_path / "run"], print).feed(log[0])


def test_the_code_fits_in_a_config_map_with_room_to_grow():
    config = manifests.for_launch(site.Site(), "run", 1, "python3", 2)[0]
    assert len(config["data"]["code"]) < 0.85 * (1 << 20)


def test_a_template_adds_to_the_pod_and_keeps_what_rackbook_needs():
    template = "spec: {containers: [{name: ranks, env: [{name: A, value: b}]}], priority: 3}"
    pod = pod_of('resources = { "rdma/ib" = 8 }', template)["spec"]
    (container,) = pod["containers"]
    assert [it["name"] for it in container["env"]] == ["RACKBOOK_NODE", "POD_IP", "A"]
    assert (container["image"], container["resources"]["limits"]) == ("a", {"rdma/ib": "8"})
    assert (pod["priority"], pod["restartPolicy"]) == (3, "Never")


@pytest.mark.parametrize(
    ("table", "template", "named"),
    [
        ("imagee = 1", "", "image"),
        ("tolerations = 3", "", "tolerations"),
        ("", "spec: [password", "pod.yaml"),
        ("", "containers: []", "pod template"),
    ],
)
def test_bad_settings_are_named(table, template, named):
    with pytest.raises(UsageError, match=named) as raised:
        pod_of(table, template)
    assert "password" not in str(raised.value)


def test_the_exclusion_is_a_pod_template_that_avoids_the_bad_nodes(tmp_path):
    write_exclude(tmp_path, ["node3", "node9"], "kubernetes")
    affinity = pod_of("", (tmp_path / "exclude.yaml").read_text())["spec"]["affinity"]
    (term,) = affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    assert [(it["operator"], *it["values"]) for it in term["matchFields"]] == [
        ("NotIn", "node3"),
        ("NotIn", "node9"),
    ]
    assert "--exclude" not in in_terms_of("kubernetes", "Run without it: `--exclude=node3`.")


def test_the_role_grants_exactly_the_rights_that_doctor_checks():
    role = list(yaml.safe_load_all((ROOT / "examples/kubernetes/role.yaml").read_text()))[1]
    granted = {
        f"{resource}.{rule['apiGroups'][0]}".rstrip("."): rule["verbs"]
        for rule in role["rules"]
        for resource in rule["resources"]
    }
    assert granted == access.RIGHTS


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("collectives --kubernetes", "--image"),
        ("collectives --kubernetes --image a -p engine=nccl-tests -p nccl_tests=.", "engine=torch"),
        ("collectives --kubernetes --image a --each-node", "--each-node"),
        ("collectives --kubernetes --image a --partition gpu", "Slurm"),
        ("collectives --kubernetes --image a --gpus-per-node h100:8", "node_selector"),
        ("collectives --image a", "--kubernetes"),
    ],
)
def test_what_cannot_work_there_is_refused_before_anything_runs(cli, arguments, named):
    assert named in cli("run", *arguments.split(), "--out", "o").finish(2).output
    assert not Path("o").exists()


def test_an_input_that_no_config_map_can_hold_is_refused():
    Path("ids.npz").write_bytes(random.Random(0).randbytes(800_000))
    with pytest.raises(Error, match="750 kB"):
        pod_of("", inputs=[Path("ids.npz")])
