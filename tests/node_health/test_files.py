"""Saved nvidia-smi output, kernel logs and sysfs. Faults are made by editing real files."""

import gzip
import re
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.errors import UsageError
from rackbook.node_health import (
    answer,
    device_table,
    explain,
    metrics,
    nvidia_smi,
    plot_map,
    read_files,
    readers,
)
from rackbook.node_health.inspection import Snapshot, find_xids
from rackbook.node_health.observations import Observations
from rackbook.report.display import Note
from support import SHARED, need

DATA = SHARED / "data" / "node-health"
FIRST_GPU = "00000000:04:00.0"
SMALL = f'<nvidia_smi_log><gpu id="{FIRST_GPU}"><serial>X</serial></gpu></nvidia_smi_log>'
LOG = "[    1.000000] Linux version 6.8\n"


def real(name):
    need(DATA.is_dir(), "the real output of GPU nodes is not beside the checkout")
    return next(DATA.rglob(name))


def found_in(seen):
    findings = explain(seen)
    return [(it.level, it.code, it.subjects) for it in findings if it.level != "info"]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def with_elements(text, **values):
    for tag, value in values.items():
        text, changed = re.subn(f"<{tag}>[^<]*", f"<{tag}>{value}", text, count=1)
        assert changed, tag
    return text


@pytest.mark.parametrize(
    ("name", "gpus", "warnings", "unchecked"),
    [
        ("h100_8gpu_570.xml", 8, 0, "PCIe generation under load"),
        ("a100_mig_535.xml", 1, 0, "remapped rows"),
        ("a10g_515.xml", 1, 1, "pending reset"),
        ("rtx3080_schema13.xml", 1, 0, "ECC errors"),
    ],
)
def test_healthy_reports_have_no_problem_and_list_what_they_lack(name, gpus, warnings, unchecked):
    seen = read_files(real(name))
    assert list(device_table(seen)["verdict"]) == ["ok"] * gpus
    assert [level for level, *_ in found_in(seen)] == ["warning"] * warnings
    assert {unchecked, "Xid errors", "InfiniBand"} <= set(seen.not_checked["check"])


def test_the_power_brake_is_found_in_text_however_it_was_saved():
    original = real("h100_8gpu_power_brake.txt")
    saved = f"$ nvidia-smi -q\n{original.read_text()}".replace("\n", "\r\n").encode("utf-16")
    Path("node1.txt.gz").write_bytes(gzip.compress(saved))
    seen = read_files("node1.txt.gz")
    assert seen.gpus.drop(columns="host").equals(read_files(original).gpus.drop(columns="host"))
    ((level, code, subjects),) = found_in(seen)
    assert (level, code, len(subjects)) == ("problem", "gpu-fault", 9)
    assert subjects[:2] == ["node1", "00000000:19:00.0"]
    assert set(seen.evidence["check"]) == {"power brake"}


@pytest.mark.parametrize(
    ("elements", "level", "check"),
    [
        ({"dram_uncorrectable": 2}, "problem", "ECC"),
        ({"sram_uncorrectable_secded": 1}, "problem", "ECC"),
        ({"dram_correctable": 50_000}, "warning", "ECC"),
        ({"current_ecc": "Disabled"}, "warning", "ECC mode"),
        ({"sram_threshold_exceeded": "Yes"}, "problem", "worn memory"),
        ({"remapped_row_failure": "Yes"}, "problem", "worn memory"),
        ({"remapped_row_unc": 512}, "problem", "worn memory"),
        ({"remapped_row_pending": "Yes"}, "problem", "reset"),
        ({"reset_required": "Yes"}, "problem", "reset"),
        ({"gpu_recovery_action": "Reboot"}, "problem", "reset"),
        ({"clocks_event_reason_hw_thermal_slowdown": "Active"}, "problem", "heat"),
        ({"clocks_event_reason_sw_thermal_slowdown": "Active"}, "warning", "heat"),
        ({"clocks_event_reason_hw_slowdown": "Active"}, "problem", "slowdown"),
        ({"current_power_limit": "500.00 W"}, "problem", "power limit"),
        ({"current_link_width": "8x"}, "problem", "PCIe width"),
        ({"current_link_gen": 1, "gpu_util": "100 %"}, "warning", "PCIe generation"),
        ({"vbios_version": "96.00.30.00.01"}, "warning", "firmware"),
        ({"status": "Insufficient Resources"}, "problem", "fabric"),
        ({"gpu_temp": "Unknown Error"}, "problem", "response"),
        ({"current_link_gen": 1}, None, None),
        ({"clocks_event_reason_sw_power_cap": "Active", "remapped_row_corr": 3}, None, None),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else "",
)
def test_one_changed_element_is_reported_for_that_gpu_only(elements, level, check):
    text = with_elements(real("h100_8gpu_570.xml").read_text(), **elements)
    evidence = read_files(write("node1.xml", text)).evidence
    expected = [[FIRST_GPU, level, check]] if level else []
    assert evidence[["bus_id", "level", "check"]].to_numpy().tolist() == expected


def test_the_text_form_has_the_same_fields_as_the_xml():
    text = real("h100_8gpu_power_brake.txt").read_text()
    for name, value in {"DRAM Uncorrectable": 3, "Remapping Failure Occurred": "Yes"}.items():
        text = re.sub(rf"({name} +: ).*", rf"\g<1>{value}", text, count=1)
    from_text, from_xml = (nvidia_smi.parse(it)[0] for it in (text, real("h100*.xml").read_text()))
    assert from_text.keys() ^ from_xml.keys() == {"reset_required", "recovery_action"}
    assert (from_text["ecc_uncorrected"], from_text["repair_failed"]) == (3, 1)


def test_counters_that_rise_during_the_load_are_faults_and_their_old_values_are_not():
    text = real("rtx3080_schema13.xml").read_text()
    snapshots = []
    for stage, brake, downed in [("before", 5, 2), ("load", 5, 2), ("after", 900, 3)]:
        port = {"name": "mlx5_0:1", "kind": "infiniband", "up": True, "link_downed": downed}
        snapshots.append(snapshot := Snapshot("n", stage, ports=[port]))
        snapshot.add_report(with_elements(text, clocks_event_reasons_counters_hw_power_brake=brake))
    assert found_in(Observations(snapshots[:2])) == []
    assert found_in(Observations(snapshots)) == [
        ("problem", "gpu-fault", ["n", "00000000:0C:00.0"]),
        ("problem", "port-fault", ["n", "mlx5_0:1"]),
    ]


def test_a_kernel_log_joins_the_report_in_the_folder_of_its_node():
    report = real("h100_8gpu_570.xml").read_text()
    for node in ("node1", "node2"):
        write(f"saved/{node}/report.xml", report.replace(":04:00.0", ":9B:00.0"))
    write("saved/node1/dmesg.txt", LOG)
    write("saved/node2/kernel.log", real("dmesg_xid119.log").read_text())
    seen = read_files("saved")
    assert found_in(seen) == [("problem", "gpu-fault", ["node2", "00000000:9B:00.0"])]
    assert list(device_table(seen)["verdict"]) == ["ok"] * 8 + ["faulty"] + ["ok"] * 7
    assert "Xid errors" not in set(seen.not_checked["check"])


@pytest.mark.parametrize(
    ("line", "level"),
    [
        ("[ 90000.5] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.", "problem"),
        ("May  1 10:00:00 n kernel: NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus", "problem"),
        ("[ 90000.5] nvidia-nvswitch3: SXid (PCI:0000:3b:00.0): 20034, Fatal, Link 30", "problem"),
        ("[ 90000.5] NVRM: Xid (PCI:0000:3b:00): 13, pid=1, Graphics Exception", "warning"),
        ("[    10.5] NVRM: Xid (PCI:0000:3b:00): 48, pid=1", "warning"),
    ],
)
def test_only_recent_hardware_errors_in_the_kernel_log_are_problems(line, level):
    seen = Observations([Snapshot("n", "after", xids=find_xids([line], uptime_s=90_100))])
    assert [(it[0], it[2]) for it in found_in(seen)] == [(level, ["n", "00000000:3B:00.0"])]


def test_a_gpu_that_nvidia_smi_cannot_reach_is_faulty():
    write("n.txt", "Unable to determine the device handle for GPU0000:07:00.0: Unknown Error\n")
    assert found_in(read_files("n.txt")) == [("problem", "gpu-fault", ["n", "00000000:07:00.0"])]


def test_ports_are_judged_by_their_counters_and_by_the_rule_of_the_probe():
    archive = real("*.tar.gz")
    assert found_in(read_files(archive)) == [("warning", "port-warning", ["h100", "mlx5_1:1"])]
    with tarfile.open(archive) as tar:
        for member in (it for it in tar if re.search(r"/(state|rate|link_layer)$", it.name)):
            text = tar.extractfile(member).read().decode()
            for node in "abc":
                write(member.name.replace("sysfs_h100", f"saved/{node}/infiniband"), text)
    write("saved/b/infiniband/mlx5_4/ports/1/state", "1: DOWN")
    assert found_in(read_files("saved/b")) == [("warning", "port-warning", ["b", "mlx5_4:1"])]
    assert found_in(read_files("saved")) == [("problem", "node-differs", ["b"])]


def test_an_inactive_nvlink_is_found_by_the_rule_of_the_probe():
    text = real("a100_nvlink_status.txt").read_text()
    assert found_in(read_files(write("n.txt", text))) == []
    write("n.txt", text.replace("25 GB/s", "<inactive>", 1))
    assert found_in(read_files("n.txt")) == [("problem", "nvlink-down", ["n"])]


@pytest.mark.parametrize(
    ("names", "given_path", "hosts"),
    [
        (["a.xml", "b.xml", "a.dmesg.log"], "saved", ["a", "b"]),
        (["nvidia-smi-q-x_b.xml", "dmesg_b.log.1", "gpu-x.xml"], "saved/*", ["b", "gpu-x"]),
        (["smi/a.xml", "smi/b.xml", "dmesg/b.log"], "saved", ["a", "b"]),
        (["a/one.xml", "a/var/log/kern.log", "b/two.xml"], "saved", ["a", "b"]),
        (["a/gpus.xml", "b/gpus.xml"], "saved/*/gpus.xml", ["a", "b"]),
        (["a/nvidia-smi.xml", "a/dmesg.log"], "saved/a", ["a"]),
        (["rack1/a.xml", "rack1/b.xml", "rack2/c.xml", "rack2/d.xml"], "saved", list("abcd")),
    ],
)
def test_a_node_is_named_after_its_file_or_its_folder(names, given_path, hosts):
    for name in names:
        write(f"saved/{name}", SMALL if name.endswith("xml") else LOG)
    assert read_files(given_path).hosts == hosts


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("n.xml", SMALL[:60], "cut off"),
        ("n.xml", "<nvidia_smi_log></nvidia_smi_log>", "no GPU"),
        ("n.xml", f'<!DOCTYPE a [<!ENTITY e "X">]>{SMALL.replace(">X<", ">&e;<")}', "damaged"),
        ("n.xml", SMALL + " " * 2000, "limit"),
        ("n.txt", "", "neither"),
        ("n.txt", "bash: nvidia-smi: command not found", "neither"),
        ("n.tar.gz", "text", "damaged"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_by_name(name, text, words, monkeypatch):
    monkeypatch.setattr(readers, "MAX_REPORT_BYTES", 1000)
    with pytest.raises(UsageError, match=rf"{name}.*{words}"):
        read_files(write(name, text))


def test_a_stray_file_in_a_folder_is_reported_and_its_node_is_not_taken_as_healthy():
    write("saved/a.xml", SMALL)
    write("saved/b.xml", "ssh: connect to host b port 22: No route to host")
    seen = read_files("saved")
    assert found_in(seen) == [("warning", "file-ignored", ["saved/b.xml"])]
    assert seen.hosts == ["a"]


PIECES = ["<nvidia_smi_log>", "</nvidia_smi_log>", '<gpu id="0:04:00.0">', "<gpu>", "</gpu>", "\n"]
PIECES += ["GPU 0000:04:00.0\n", "    Temperature\n", "        GPU Current Temp : ", "9", "N/A"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=12))
def test_any_text_gives_gpus_or_a_usage_error(pieces):
    try:
        gpus = nvidia_smi.parse("".join(pieces))
    except UsageError:
        return
    assert {gpu["bus_id"] for gpu in gpus} == {FIRST_GPU}


def test_what_the_reader_returns_can_be_passed_to_every_function():
    seen = read_files(write("node1.log", "[ 1.000000] NVRM: Xid (PCI:0000:04:00): 79, lost\n"))
    assert "node1" in answer(seen)
    assert metrics(seen).query("metric == 'faulty'")["value"].item() == 1
    assert isinstance(plot_map(seen), Note)
    with pytest.raises(UsageError, match="read_files"):
        explain(seen.evidence)
