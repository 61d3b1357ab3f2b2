"""Findings from NCCL's own log lines: the transport, misconfigurations and errors."""

from collections.abc import Iterator
from typing import NamedTuple

from rackbook.collectives.analysis.references import find_system
from rackbook.collectives.readers.transport import Host, Transport
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level

_SOCKET_PROVIDERS = {"tcp", "sockets", "udp"}
_SLOW_START_UP_S = 60
_FEW_NVLINK_CHANNELS = 8
_PER_HOST = ("_FILE", "_ID", "HOSTID", "IFNAME", "_HCA", "GID_INDEX")  # these may differ by design

_ERRORS: dict[str, tuple[Level, str, str]] = {
    "completion": (
        "problem",
        "network-error",
        "Status 12 means that the retries ran out. Check the port and its path to the peer, and "
        "NCCL_IB_TIMEOUT. For other values, check that PCIe ACS is off.",
    ),
    "port-event": ("warning", "network-error", "Check that port's cable and error counters."),
    "shared-memory": (
        "problem",
        "nccl-setup",
        "/dev/shm is too small. Give the container more shared memory.",
    ),
    "mnnvl": (
        "problem",
        "nccl-setup",
        "NVLink between nodes needs IMEX. Start nvidia-imex and give the job an IMEX channel.",
    ),
    "version": ("problem", "nccl-setup", "Use the same NCCL library on every node."),
    "same-gpu": ("problem", "nccl-setup", "Give each rank its own GPU."),
}


class Hardware(NamedTuple):
    """What is known about the job from outside NCCL's lines."""

    nodes: int | None
    ranks_per_node: int
    gpu: str
    has_rdma: bool = False
    has_nvlink: bool = False


def transport_findings(log: Transport, hardware: Hardware, where: str = "") -> list[Finding]:
    """`where` starts each text. The subjects are hosts."""
    found = [*_network(log, hardware), *_nvlink(log, hardware), *_settings(log), *_errors(log)]
    return [Finding(it.level, it.code, where + it.text, it.subjects) for it in found]


def _networks_of(host: Host) -> set[str]:
    opened = {path.removeprefix("NET/") for path in host.paths if path.startswith("NET/")}
    return opened or host.networks


def _uses_sockets(host: Host) -> bool:
    return "Socket" in _networks_of(host) or bool(host.providers & _SOCKET_PROVIDERS)


def _network(log: Transport, hardware: Hardware) -> Iterator[Finding]:
    paths, used = log.union(lambda host: host.paths), log.union(_networks_of)
    is_opened = any(path.startswith("NET/") for path in paths)
    # A single node, or nodes joined by NVLink, do not use the network that NCCL selected.
    is_inside = 1 in (hardware.nodes, log.domains) or ("P2P/MNNVL" in paths and not log.domains)
    if not used or (is_inside and not is_opened):
        if paths or used:
            way = f" It used {listing(sorted(paths))}." if paths else ""
            yield Finding("info", "transport", f"NCCL needed no network.{way}")
        return
    providers = sorted(log.union(lambda host: host.providers))
    name = listing(sorted(used)) + "".join(f" ({provider})" for provider in providers)
    if hosts := log.where(_uses_sockets):
        has_rdma = hardware.has_rdma or len(used) > 1 or log.where(lambda host: host.saw_rdma)
        yield _sockets(log, name, hosts, bool(has_rdma))
        return
    # `GDR 0` is printed by all ranks if one of them lacks GPUDirect, so channels are better proof.
    staged = log.where(lambda host: host.staged)
    if hosts := staged or log.where(lambda it: "no-gpu-direct" in it.signs and not _is_direct(it)):
        text = (
            f"NCCL used {name} without GPUDirect RDMA on {listing(hosts)}, so data passed through "
            "host memory. Check nvidia-peermem or DMA-BUF there, and NCCL_NET_GDR_LEVEL."
        )
        yield Finding("warning", "transport-detour", text, hosts)
    else:
        direct = " with GPUDirect RDMA" if is_opened else ""
        yield Finding("info", "transport", f"NCCL used {name}{direct}.")
    yield from _nics(log, hardware)


def _is_direct(host: Host) -> bool:
    return any(path.startswith("NET/") for path in host.paths) and not host.staged


def _sockets(log: Transport, name: str, hosts: list[str], has_rdma: bool) -> Finding:
    text = f"NCCL used TCP sockets ({name}) on {listing(hosts)}, "
    if has_rdma:
        text += "although the nodes have RDMA ports."
    else:
        text += "and no RDMA port was found. If the nodes have RDMA ports, they are unused."
    if log.setting("NCCL_IB_DISABLE") == "1":
        text += " NCCL_IB_DISABLE=1 is set."
    if blind := log.where(lambda host: "no-ib-device" in host.signs):
        text += f" NCCL found no InfiniBand or RoCE device on {listing(blind)}."
    if bare := log.where(lambda host: "no-plugin" in host.signs):
        text += f" It found no network plugin on {listing(bare)}, which EFA and Slingshot need."
    text += (
        " Check the network plugin, NCCL_NET, NCCL_IB_DISABLE, NCCL_IB_HCA, and that containers "
        "can see /dev/infiniband."
    )
    return Finding("problem" if has_rdma else "warning", "transport-sockets", text, hosts)


def _nics(log: Transport, hardware: Hardware) -> Iterator[Finding]:
    most = max(len(host.nics) for host in log.hosts.values())
    if hosts := log.where(lambda host: 0 < len(host.nics) < most):
        fewer = listing(f"{len(log.hosts[name].nics)} on {name}" for name in hosts)
        text = f"NCCL uses {most} NICs on some nodes, but only {fewer}. Check `ibstat` there."
        yield Finding("warning", "nic-selection", text, hosts)
    elif 0 < most < hardware.ranks_per_node:
        text = (
            f"NCCL uses {count(most, 'NIC')} for the {hardware.ranks_per_node} GPUs of a node. If "
            "the nodes have more, check NCCL_IB_HCA and the devices of the container."
        )
        yield Finding("info", "nic-selection", text, log.where(lambda host: host.nics))
    if hosts := log.where(lambda it: {*it.nics.values()} == {"IB", "RoCE"} or _has_slow_port(it)):
        text = (
            f"NCCL uses ports of different kinds or rates on {listing(hosts)}. The slowest can "
            "limit the bandwidth. Check `ibstat`, and exclude front-end ports with NCCL_IB_HCA."
        )
        yield Finding("warning", "nic-selection", text, hosts)
    yield from _few_channels(log, min(most, hardware.ranks_per_node), "the NICs")


def _has_slow_port(host: Host) -> bool:
    return len({gbit_s for _, gbit_s in host.ports.values()}) > 1


def _few_channels(log: Transport, needed: int, links: str) -> Iterator[Finding]:
    if hosts := log.where(lambda host: 0 < host.channels < needed):
        text = (
            f"NCCL opened only {count(log.hosts[hosts[0]].channels, 'channel')} on "
            f"{listing(hosts)}, which is too few to fill {links}. Check NCCL_MAX_NCHANNELS, "
            "NCCL_MAX_CTAS and the topology file."
        )
        yield Finding("warning", "few-channels", text, hosts)


def _nvlink(log: Transport, hardware: Hardware) -> Iterator[Finding]:
    system = find_system(hardware.gpu)
    has_nvlink = hardware.has_nvlink or bool(system and system.ring)
    if has_nvlink and (hosts := log.where(lambda host: "SHM" in host.paths)):
        text = (
            f"NCCL sent data through host memory on {listing(hosts)}, although the GPUs have "
            "NVLink. Check NCCL_P2P_DISABLE, and that each process can see all GPUs of its node."
        )
        yield Finding("warning", "transport-detour", text, hosts)
    # With four GPUs or fewer, NCCL prefers a ring, and some boards have no switch.
    needs_nvls = system and system.has_nvls and hardware.ranks_per_node > 4
    if needs_nvls and (hosts := log.where(lambda host: "no-nvls" in host.signs)):
        text = (
            f"Reduction in the NVLink switch (NVLS) is not available on {listing(hosts)}, which "
            "costs all_reduce about a fifth. Check the fabric manager and NCCL_NVLS_ENABLE."
        )
        yield Finding("warning", "nvls-unavailable", text, hosts)
    if has_nvlink and hardware.nodes == 1 and hardware.ranks_per_node >= 4:
        yield from _few_channels(log, _FEW_NVLINK_CHANNELS, "NVLink")


def _settings(log: Transport) -> Iterator[Finding]:
    names = sorted(name for name in log.union(lambda it: it.settings) if "DEBUG" not in name)
    if names:
        values = listing((f"{name}={log.setting(name)}" for name in names), 20)
        yield Finding("info", "nccl-settings", f"NCCL ran with {values}.")
    for name in (name for name in names if not name.endswith(_PER_HOST)):
        own = {host: it.settings[name] for host, it in log.hosts.items() if name in it.settings}
        usual = max(own.values(), key=list(own.values()).count)
        if others := [host for host, value in own.items() if value != usual]:
            text = f"{name} is {usual} on some nodes, but {own[others[0]]} on {listing(others)}. "
            yield Finding("warning", "settings-differ", f"{text}Use one value on all.", others)


def _errors(log: Transport) -> Iterator[Finding]:
    for sign, (level, code, remedy) in _ERRORS.items():
        if hosts := [name for name in log.where(bool) if sign in log.hosts[name].signs]:
            text = f"NCCL reported on {listing(hosts)}: {log.hosts[hosts[0]].signs[sign]}."
            yield Finding(level, code, f"{text} {remedy}", hosts)
    if hosts := log.where(lambda host: host.start_up_s > _SLOW_START_UP_S):
        longest = max(host.start_up_s for host in log.hosts.values())
        text = (
            f"NCCL took up to {longest:,.0f} s to start on {listing(hosts)}. Look for a node that "
            "started late, and check name resolution and NCCL_SOCKET_IFNAME."
        )
        yield Finding("warning", "slow-start", text, hosts)
