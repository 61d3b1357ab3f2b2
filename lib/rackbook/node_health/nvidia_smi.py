"""Parsing `nvidia-smi -q`, as XML or text. This also runs on the nodes."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from xml.etree import ElementTree

from rackbook.errors import UsageError

Gpu = dict[str, Any]
Entries = Iterator[tuple[str, str]]

BUS_ID = r"[\da-fA-F]{1,8}:[\da-fA-F]{2}:[\da-fA-F]{2}"

# Both forms are flattened into paths such as `ecc_errors/volatile/dram_uncorrectable`.
# A field's pattern covers the XML and the text names of all driver versions.
_REASON = r"clocks_\w+_reasons/(.*/|.*_reason_)?"
_COUNTER = r"clocks_event_reasons_counters/(.*counters_)?"
_TEXTS = {
    "model": r"product_name",
    "uuid": r"(gpu_)?uuid",
    "serial": r"serial(_number)?",
    "vbios": r"vbios_version",
    "gsp_firmware": r"gsp_firmware_version",
    "inforom": r"inforom_version/(img|image)_version",
    "recovery_action": r"gpu_recovery_action",
    "fabric_status": r"fabric/status",
}
_NUMBERS = {  # the values of several matching paths are added; Yes, Active and Enabled are 1
    "utilization": r"utilization/gpu(_util)?",
    "ecc_enabled": r"ecc_mode/current(_ecc)?",
    "ecc_corrected": r"ecc_errors/volatile/([sd]ram_correctable|single_bit/total)",
    "ecc_uncorrected": r"ecc_errors/volatile/([sd]ram_uncorrectable\w*|double_bit/total)",
    "lifetime_uncorrected": r"ecc_errors/aggregate/([sd]ram_uncorrectable\w*|double_bit/total)",
    "sram_exceeded": r"ecc_errors/aggregate/sram_threshold_exceeded",
    "remapped_rows": r"remapped_rows/(remapped_row_unc|uncorrectable_error)",
    "retired_pages": r"retired_pages/(\w+/retired_count|\w+_bit_ecc)",
    "repair_pending": r"remapped_rows/\w*pending|retired_pages/pending\w*|.*_repair_pending",
    "repair_failed": r"remapped_rows/\w*failure\w*|ecc_errors/unrepairable_memory",
    "reset_required": r"gpu_reset_status/\w+",
    "pcie_gen": r"pci/\w+/pcie_gen\w*/current(_link_gen)?",
    "max_pcie_gen": r"pci/\w+/pcie_gen\w*/max(_link_gen)?",
    "pcie_width": r"pci/\w+/link_widths?/current\w*",
    "max_pcie_width": r"pci/\w+/link_widths?/max\w*",
    "pcie_replays": r"pci/(replay_counter|replays_since_reset)",
    "hw_slowdown": _REASON + "hw_slowdown",
    "hw_thermal": _REASON + "hw_thermal_slowdown",
    "power_brake": _REASON + "hw_power_brake_slowdown",
    "sw_thermal": _REASON + "sw_thermal_slowdown",
    "hw_thermal_us": _COUNTER + r"hw_therm\w+",
    "power_brake_us": _COUNTER + r"hw_power_brak\w+",
    "sw_thermal_us": _COUNTER + r"sw_therm\w+",
    "temperature_c": r"temperature/gpu(_current)?_temp",
    "slowdown_c": r"temperature/gpu_(temp_slow_threshold|slowdown_temp)",
    "margin_c": r"temperature/gpu_(temp_tlimit|t_limit_temp)",
    "memory_c": r"temperature/memory(_current)?_temp",
    "max_memory_c": r"temperature/(gpu_temp_max_mem_threshold|memory_max_operating_temp)",
    "power_limit_w": r"(gpu_)?power_readings/(current|enforced)_power_limit",
    "default_power_limit_w": r"(gpu_)?power_readings/default_power_limit",
    "clock_mhz": r"clocks/sm(_clock)?",
}
TEXT_FIELDS, NUMBER_FIELDS = ["bus_id", *_TEXTS], ["device", "lost", *_NUMBERS]
_FLAGS = {"Yes": 1, "Active": 1, "Enabled": 1, "No": 0, "Not Active": 0, "Disabled": 0}
_ABSENT = re.compile(r"\[?(N/A|Not Supported|Requested functionality.*|Insufficient Perm.*|)\]?")
_LOST = re.compile(r"Unknown Error|GPU is lost|GPU requires reset")
_NO_HANDLE = re.compile(
    rf"Unable to determine the device handle for GPU(?:\d+: | ?)({BUS_ID})", re.I
)
_HEADING = re.compile(rf"^ *GPU ({BUS_ID})\.\d *$", re.M)


def bus_id(text: str) -> str:
    """Spell a PCI address as nvidia-smi does. The kernel's `0000:9b:00` is `00000000:9B:00.0`."""
    domain, bus, device = text.partition(".")[0].upper().split(":")
    return f"{domain:0>8}:{bus}:{device}.0"


def is_report(text: str) -> bool:
    marks = ("<nvidia_smi_log", "NVSMI LOG")
    return any(mark in text for mark in marks) or any(
        p.search(text) for p in (_HEADING, _NO_HANDLE)
    )


def parse(text: str) -> list[Gpu]:
    """Return one row per GPU. A field that the GPU does not report is left out."""
    sections = _xml_sections(text) if "<nvidia_smi_log" in text else _text_sections(text)
    gpus = [
        {"device": index, "bus_id": bus_id(address), **_fields(entries)}
        for index, (address, entries) in enumerate(sections)
    ]
    gpus += [{"bus_id": bus_id(address), "lost": 1} for address in _NO_HANDLE.findall(text)]
    if not gpus:
        raise UsageError("it lists no GPU. Save the whole output of `nvidia-smi -q -x`.")
    return gpus


def attached_gpus(text: str) -> int:
    """The number of GPUs that the header of a report announces."""
    match = re.search(r"(?:<attached_gpus>|Attached GPUs\s*: )(\d{1,4})", text)
    return int(match[1]) if match else 0


def _xml_sections(text: str) -> Iterator[tuple[str, Entries]]:
    # Cutting out each report drops a shell prompt around it, and any declaration of entities.
    for part in text.split("<nvidia_smi_log")[1:]:
        report = "<nvidia_smi_log" + "".join(part.partition("</nvidia_smi_log>")[:2])
        try:
            root = ElementTree.fromstring(report)
        except ElementTree.ParseError as error:
            raise UsageError(
                f"the XML is damaged or cut off ({error}). Save `nvidia-smi -q -x` again."
            ) from None
        for gpu in root.findall("gpu"):
            if not (address := re.match(BUS_ID, gpu.get("id", ""))):
                raise UsageError("a GPU has no PCI bus id. Save `nvidia-smi -q -x` again.")
            yield address[0], _xml_entries(gpu, "")


def _xml_entries(element: ElementTree.Element, path: str) -> Entries:
    for child in element:
        yield path + child.tag, (child.text or "").strip()
        if len(child) and child.tag != "supported_clocks" and path.count("/") < 4:
            yield from _xml_entries(child, f"{path}{child.tag}/")


def _text_sections(text: str) -> Iterator[tuple[str, Entries]]:
    _, *parts = _HEADING.split(text)
    return zip(parts[::2], map(_text_entries, parts[1::2]), strict=True)


def _text_entries(section: str) -> Entries:
    """The indentation of a line gives its place in the tree."""
    parents: dict[int, str] = {}
    for line in filter(str.strip, section.expandtabs(4).splitlines()):
        depth = len(line) - len(line.lstrip())
        name, _, value = line.partition(":")
        parents = {indent: parent for indent, parent in parents.items() if indent < min(depth, 80)}
        parents[depth] = re.sub(r"\W+", "_", name.strip().lower())
        yield "/".join(parents.values()), value.strip()


@lru_cache(maxsize=4096)
def _field_of(path: str) -> str | None:
    patterns = (_TEXTS | _NUMBERS).items()
    return next((name for name, pattern in patterns if re.fullmatch(pattern, path[:200])), None)


def _fields(entries: Entries) -> Gpu:
    gpu: Gpu = {}
    for path, value in dict(entries).items():
        if not (name := _field_of(path)) or _ABSENT.fullmatch(value):
            continue
        if _LOST.search(value):
            gpu["lost"] = 1
        elif name in _TEXTS:
            gpu[name] = value[:100]
        elif value in _FLAGS:
            gpu[name] = gpu.get(name, 0) + _FLAGS[value]
        elif number := re.match(r"-?\d{1,20}(\.\d+)?", value):
            gpu[name] = gpu.get(name, 0) + float(number[0])
    return gpu
