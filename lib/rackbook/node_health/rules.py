"""The rules that turn the state of GPUs and ports into evidence of a fault."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from rackbook.node_health.inspection import PORT_COUNTERS
from rackbook.record.findings import Level


class Rule(NamedTuple):
    """`condition` is a pandas query, and `text` is formatted with the row that matches it."""

    check: str
    level: Level
    condition: str
    text: str


REMEDIES = {
    "response": "Reboot the node. If the GPU is lost again, have it reseated or replaced.",
    "ECC": "Reset the GPU. If errors return, have it replaced.",
    "ECC mode": "Enable it with `nvidia-smi -e 1`, and reboot.",
    "worn memory": "Have the GPU replaced.",
    "reset": "Drain the node, and reset the GPU or reboot.",
    "power brake": "Check the node's power supplies and power cables.",
    "heat": "Check the fans, the airflow or coolant, and the heat sink.",
    "slowdown": "Check the node's cooling and power supplies.",
    "power limit": "Unless this is intended, restore the limit with `nvidia-smi -pl`.",
    "PCIe width": "Have the GPU and its riser reseated, unless the platform is built this way.",
    "PCIe generation": "Check the PCIe settings of the BIOS, and have the GPU reseated.",
    "PCIe replays": "If the count keeps rising, have the GPU reseated.",
    "clock": "Check for locked clocks with `nvidia-smi -q -d CLOCK`.",
    "fabric": "Restart the fabric manager, and read its log.",
    "firmware": "Install the same firmware on all GPUs.",
    "Xid": "Reset the GPU or reboot. If the error returns, report it to the vendor.",
    "application Xid": "A program usually causes this. Suspect the GPU if several programs do.",
    "computation": "Do not train on this device. Reboot the node, and test it again.",
    "port errors": "Clean or replace the cable and its transceivers.",
    "port state": "Check its cable and switch port, unless it is unused by design.",
}

# Evidence from these checks can explain why a GPU is slow.
CAUSES_OF_SLOWNESS = {"power brake", "heat", "slowdown", "power limit", "clock"}
CAUSES_OF_SLOW_COPIES = {"PCIe width", "PCIe generation", "PCIe replays"}

_FIRMWARE = {"vbios": "VBIOS", "gsp_firmware": "GSP firmware", "inforom": "InfoROM image"}

# Per GPU and check, the first rule that matches counts. The limits on rows, pages and corrected
# errors are those of Azure/azurehpc-health-checks and NVIDIA/DCGM.
# fmt: off
_GPU_RULES = [
    Rule("response", "problem", "lost > 0", "it does not respond to nvidia-smi"),
    Rule("worn memory", "problem", "repair_failed > 0", "a repair of its memory failed"),
    Rule("worn memory", "problem", "sram_exceeded > 0", "its SRAM errors exceed NVIDIA's limit"),
    Rule("worn memory", "problem", "remapped_rows >= 512",
         "{remapped_rows:.0f} memory rows were remapped after uncorrectable errors"),
    Rule("worn memory", "problem", "retired_pages >= 63",
         "{retired_pages:.0f} memory pages were retired"),
    Rule("ECC", "problem", "ecc_uncorrected > 0",
         "its count of uncorrectable ECC errors is {ecc_uncorrected:.0f} since the driver loaded"),
    Rule("ECC", "warning", "ecc_corrected >= 10000",
         "it corrected {ecc_corrected:,.0f} ECC errors since the driver loaded"),
    Rule("ECC", "warning", "lifetime_uncorrected > 0",
         "its lifetime count of uncorrectable ECC errors is {lifetime_uncorrected:.0f}"),
    Rule("ECC mode", "warning", "ecc_enabled == 0", "ECC is disabled"),
    Rule("reset", "problem", "repair_pending > 0", "a row remapping or other repair is pending"),
    Rule("reset", "problem", "reset_required > 0", "the driver requires a reset"),
    Rule("reset", "problem", "recovery_action.notna() and recovery_action != 'None'",
         "the driver requests the recovery action '{recovery_action}'"),
    Rule("power brake", "problem", "power_brake > 0 or added_power_brake_us > 0",
         "the hardware power brake throttles it"),
    Rule("heat", "problem", "hw_thermal > 0 or added_hw_thermal_us > 0",
         "the hardware throttles it because of heat"),
    Rule("heat", "problem", "temperature_c >= slowdown_c",
         "it is at {temperature_c:.0f} °C, and slows down from {slowdown_c:.0f} °C"),
    Rule("heat", "warning", "sw_thermal > 0 or added_sw_thermal_us > 0 or margin_c <= 0",
         "the driver lowers its clock because of heat"),
    Rule("heat", "warning", "memory_c >= max_memory_c",
         "its memory is at {memory_c:.0f} °C, and the limit is {max_memory_c:.0f} °C"),
    Rule("heat", "info", "busy and temperature_c >= peers_temperature_c + 15",
         "it is at {temperature_c:.0f} °C and its peers are at {peers_temperature_c:.0f} °C"),
    Rule("slowdown", "problem", "hw_slowdown > 0 and not (power_brake > 0 or hw_thermal > 0)",
         "a hardware slowdown is active"),
    Rule("power limit", "problem", "power_limit_w < 0.95 * peers_power_limit_w",
         "its power limit is {power_limit_w:.0f} W and its peers' is {peers_power_limit_w:.0f} W"),
    Rule("power limit", "warning", "power_limit_w < default_power_limit_w",
         "its power limit is {power_limit_w:.0f} W instead of {default_power_limit_w:.0f} W"),
    Rule("clock", "info", "busy and clock_mhz < 0.93 * peers_clock_mhz",
         "its clock is {clock_mhz:.0f} MHz and its peers' is {peers_clock_mhz:.0f} MHz"),
    # An idle GPU saves power with a slower link, and some platforms have x8 links by design.
    Rule("PCIe width", "problem",
         "pcie_width < peers_pcie_width and (busy or pcie_gen == max_pcie_gen)",
         "its PCIe link is x{pcie_width:.0f} and its peers' is x{peers_pcie_width:.0f}"),
    Rule("PCIe width", "warning", "pcie_width < max_pcie_width and (busy or stage == 'file')",
         "its PCIe link is x{pcie_width:.0f} of x{max_pcie_width:.0f}"),
    Rule("PCIe generation", "problem",
         "busy and pcie_gen < max_pcie_gen and pcie_gen < peers_pcie_gen",
         "under load its link is PCIe {pcie_gen:.0f} and its peers' is PCIe {peers_pcie_gen:.0f}"),
    Rule("PCIe generation", "warning", "busy and pcie_gen < max_pcie_gen",
         "under load its link is PCIe {pcie_gen:.0f} instead of {max_pcie_gen:.0f}"),
    Rule("PCIe replays", "warning", "added_pcie_replays >= 8",
         "its PCIe link replayed {added_pcie_replays:.0f} packets during the test"),
    Rule("fabric", "problem", "fabric_status.notna() and fabric_status != 'Success'",
         "its NVLink fabric status is '{fabric_status}'"),
    *(
        Rule("firmware", "warning", f"{field}.notna() and {field} != peers_{field}",
             f"its {name} is {{{field}}} and its peers' is {{peers_{field}}}")
        for field, name in _FIRMWARE.items()
    ),
]
_XID_RULES = [
    Rule("Xid", "problem", "is_hardware and not age_s > 86400",
         "the kernel log has {xid}{meaning}"),
    Rule("Xid", "warning", "is_hardware", "the kernel log has {xid}{meaning}, over a day old"),
    Rule("application Xid", "warning", "not is_hardware", "the kernel log has {xid}"),
]
_PORT_RULES = [
    Rule("port errors", "problem", "added_link_downed > 0 or added_link_error_recovery > 0",
         "its link went down or was retrained during the test"),
    *(
        Rule("port errors", "warning", f"added_{counter} > 0",
             f"`{counter}` rose by {{added_{counter}:.0f}} during the test")
        for counter in PORT_COUNTERS
    ),
    *(
        Rule("port errors", "warning", f"{counter} >= 10 * (peers_{counter} + 1)",
             f"`{counter}` is {{{counter}:.0f}} and its peers' is {{peers_{counter}:.0f}}")
        for counter in PORT_COUNTERS
    ),
    Rule("port state", "problem", "added_up < 0", "it went down during the test"),
    # With several nodes, the probe compares their ports, and can tell design from fault.
    Rule("port state", "warning", "alone and kind == 'infiniband' and up == 0", "it is down"),
    Rule("port state", "warning", "alone and kind == 'infiniband' and gbit_s < peers_gbit_s",
         "its rate is {gbit_s:g} Gbit/s and its peers' is {peers_gbit_s:g} Gbit/s"),
]
# fmt: on

# Those on which Azure/azurehpc-health-checks fails a node, and the ECC errors 94, 95 and 140.
_HARDWARE_XIDS = {48, 56, 57, 58, 62, 63, 64, 65, 68, 69, 73, 74, 79, 80, 81, 92, 119, 120}
_HARDWARE_XIDS |= {94, 95, 140}
_XID_MEANINGS = {
    "ECC error": (48, 92, 94, 95, 140),
    "row remapping": (63, 64),
    "NVLink error": (74,),
    "the GPU fell off the bus": (79,),
    "the GSP firmware failed or did not answer": (119, 120),
}

# A check is impossible if a GPU reports none of its fields.
_NEEDED_FIELDS = {
    "ECC errors": ["ecc_uncorrected"],
    "remapped rows": ["remapped_rows", "retired_pages"],
    "pending reset": ["reset_required", "recovery_action"],
    "PCIe link": ["pcie_width"],
    "throttling": ["hw_slowdown"],
    "power limit": ["power_limit_w"],
    "temperature": ["temperature_c"],
    "firmware": ["vbios"],
}
_BUSY_PERCENT = 50
_COLUMNS = ["host", "bus_id", "port", "check", "level", "text"]


def evidence(gpus: pd.DataFrame, xids: pd.DataFrame, ports: pd.DataFrame) -> pd.DataFrame:
    """Return one row per GPU or port and check that it fails."""
    rows = _apply(_GPU_RULES, _gpus_in_context(gpus), ["bus_id"]) if len(gpus) else []
    rows += _apply(_XID_RULES, _explained(xids), ["bus_id", "xid"]) if len(xids) else []
    rows += _apply(_PORT_RULES, _ports_in_context(ports), ["port"]) if len(ports) else []
    return pd.DataFrame(rows, columns=_COLUMNS, dtype=object).fillna("").astype(str)


def _apply(rules: list[Rule], table: pd.DataFrame, keys: list[str]) -> list[dict[str, str]]:
    found: dict[tuple[str, ...], dict[str, str]] = {}
    for rule in rules:
        for _, row in table.query(rule.condition, engine="python")[::-1].iterrows():
            entry = {key: row[key] for key in ("host", *keys)} | {"check": rule.check}
            details = {"level": rule.level, "text": rule.text.format_map(row)}
            found.setdefault(tuple(entry.values()), entry | details)
    return list(found.values())


def _increase(table: pd.DataFrame, key: str, counters: list[str]) -> pd.DataFrame:
    first = table.groupby(["host", key])[counters].transform("first")
    return (table[counters] - first).add_prefix("added_")


def _gpus_in_context(gpus: pd.DataFrame) -> pd.DataFrame:
    """Add the increase of each counter since the first reading, and the peers' usual values."""
    gpus = gpus.assign(busy=gpus["utilization"] >= _BUSY_PERCENT)
    counters = ["hw_thermal_us", "sw_thermal_us", "power_brake_us", "pcie_replays"]
    loads = ["temperature_c", "clock_mhz", "pcie_gen"]
    # Boards with one name but different default power limits are different products.
    peers = gpus.assign(**gpus[loads].where(gpus["busy"])).groupby(
        ["model", "default_power_limit_w"], dropna=False
    )
    numbers = peers[[*loads, "power_limit_w", "pcie_width"]].transform(
        lambda values: values.quantile(interpolation="higher")
    )
    firmware = peers[list(_FIRMWARE)].transform(lambda values: values.mode().max())
    usual = numbers.join(firmware).add_prefix("peers_")
    return gpus.join([usual, _increase(gpus, "bus_id", counters)])


def _ports_in_context(ports: pd.DataFrame) -> pd.DataFrame:
    ports = ports.assign(port=ports["name"], alone=ports["host"].nunique() == 1)
    ports = ports.astype({"up": float})
    peers = ports.groupby("kind")[["gbit_s", *PORT_COUNTERS]]
    usual = peers.transform("median").add_prefix("peers_")
    return ports.join([usual, _increase(ports, "port", ["up", *PORT_COUNTERS])])


def _explained(xids: pd.DataFrame) -> pd.DataFrame:
    meanings = {
        f"Xid {n}": f" ({text})" for text, numbers in _XID_MEANINGS.items() for n in numbers
    }
    hardware = {f"Xid {number}" for number in _HARDWARE_XIDS}
    return xids.assign(
        is_hardware=[xid in hardware or xid.startswith("SXid") for xid in xids["xid"]],
        meaning=[meanings.get(xid, "") for xid in xids["xid"]],
    )


def unreported(gpus: pd.DataFrame, ports: pd.DataFrame) -> Iterator[tuple[str, str, str]]:
    """The host, check and reason of each check that the readings do not allow."""
    readings = gpus.groupby(["host", "bus_id"])
    known = readings.count()
    for check, fields in _NEEDED_FIELDS.items():
        for host, _ in known.index[known[fields].sum(axis="columns") == 0]:
            yield host, check, "nvidia-smi does not report it"
    for host, _ in known.index[~(readings["utilization"].max() >= _BUSY_PERCENT)]:
        yield host, "PCIe generation under load", "the GPU was not seen under load"
    for host in ports.loc[ports[PORT_COUNTERS].isna().all(axis="columns"), "host"]:
        yield host, "InfiniBand errors", "a port has no error counters"
