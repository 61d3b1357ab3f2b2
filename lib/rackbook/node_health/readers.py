"""Reading what was saved on the nodes: nvidia-smi reports, kernel logs and copies of sysfs."""

import re
import tarfile
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from rackbook.errors import UsageError
from rackbook.inputs import files
from rackbook.inputs.paths import Paths, as_text, expand_user, find_files
from rackbook.launch import health
from rackbook.launch.rank.hardware import nvlink_gbit_s
from rackbook.node_health import nvidia_smi
from rackbook.node_health.inspection import Snapshot, find_xids, read_ports
from rackbook.node_health.observations import Observations
from rackbook.prose import listing
from rackbook.record.findings import Finding

MAX_REPORT_BYTES = 16 << 20  # a report of 8 GPUs has 0.2 MB
MAX_LOG_BYTES = 256 << 20
_MAX_ARCHIVE_MEMBERS = 20_000

_HEAD = 1 << 16
_KERNEL_LINE = re.compile(
    r"NVRM: |SXid | kernel: |\[ *\d+\.\d{6}\] |^\[\w{3} \w{3} [ \d:]+\] |^\d{4}-\S+,\d{6}\S+ ", re.M
)
_NVLINK_LINE = re.compile(r"^\s*Link \d+: ([\d.]+ GB/s|<inactive>)", re.M)
_ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_KINDS = {"report": "GPU state", "log": "Xid errors", "sysfs": "InfiniBand"}

# Words in the name of a file or folder that describe its content, and not its node.
_CONTENT = (
    r"nvidia|smi(?:[-_. ]+(?:q|x|a|qx))*|query|dmesg|kern|kernel|journal(?:ctl)?|syslog|"
    r"messages|var|logs?|xml|txt|out|output|sys|sysfs|class|infiniband|nvlink|status|"
    r"before|after|tar|t?gz|bz2|xz|zst"
)
_AROUND_HOST = re.compile(rf"^(?:(?:{_CONTENT})(?:[-_. ]+|$))+|(?:[-_. ]+(?:{_CONTENT}))+$", re.I)


def read_files(paths: Paths) -> Observations:
    """Read saved `nvidia-smi -q` output (XML or text) and kernel logs. No GPU is needed.

    paths: files, folders or globs, with one file or folder per node, named after the node.
        They may also hold `nvidia-smi nvlink --status` and a copy of /sys/class/infiniband.

    The result is the same kind as that of `measure`, without speeds.
    """
    given = [expand_user(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]  # type: ignore[union-attr]
    kinds = _classify(find_files(given))
    unknown = [path for path, kind in kinds.items() if not kind]
    if refused := unknown if len(unknown) == len(kinds) else [p for p in unknown if p in given]:
        raise UsageError(
            f"{refused[0]} is neither a report of nvidia-smi nor a kernel log. Save the output of "
            "`nvidia-smi -q -x` or `dmesg` on each node."
        )
    kinds = {path: kind for path, kind in kinds.items() if kind}
    snapshots: dict[str, Snapshot] = {}
    findings: list[Finding] = []
    for path, host in _hosts(kinds, given):
        missing = dict.fromkeys(_KINDS.values(), "no file has it")
        snapshot = snapshots.setdefault(host, Snapshot(host, "file", unread=missing))
        snapshot.unread.pop(_KINDS.get(kinds[path], ""), None)
        with files.reading(path):
            findings += _read(path, kinds[path], snapshot)

    seen = Observations(list(snapshots.values()))
    if nodes := [{"host": it.host, "links": it.ports} for it in snapshots.values() if it.ports]:
        findings += health.differences(nodes, ["active RDMA ports"])
    if unknown:
        text = f"These files were not recognized, and were left out: {listing(unknown, 4)}."
        findings.append(Finding("warning", "file-ignored", text, list(map(str, unknown))))
    seen.findings += findings
    return seen


def _read(path: Path, kind: str, snapshot: Snapshot) -> Iterator[Finding]:
    """Add a file to the snapshot of its node. NVLinks are judged at once, by the probe's rule."""
    if kind == "sysfs":
        snapshot.ports += read_ports(path.glob("*/ports/*")) if path.is_dir() else _unpack(path)
        return
    text = files.read_typed(path, MAX_LOG_BYTES if kind == "log" else MAX_REPORT_BYTES)
    if kind == "report":
        snapshot.add_report(text)
    if kind == "nvlink":
        node = {"host": snapshot.host, "nvlink_gbit_s": nvlink_gbit_s(text)}
        yield from health.weak_nvlinks([node])
    if xids := find_xids(line for line in text.splitlines() if "NVRM" in line or "SXid" in line):
        snapshot.xids += xids
        snapshot.unread.pop(_KINDS["log"], None)


def _classify(paths: list[Path]) -> dict[Path, str]:
    """The kind of each file, or "" if it is unknown. A copy of sysfs counts as one entry."""
    states = (path for path in paths if path.match("*/ports/*/state"))
    adapters = {path.parents[2] for path in states}
    kinds = {adapter.parent: "sysfs" for adapter in sorted(adapters)}
    return kinds | {path: _kind(path) for path in paths if adapters.isdisjoint(path.parents)}


def _kind(path: Path) -> str:
    if path.name.endswith(_ARCHIVES):
        return "sysfs"
    with files.reading(path), files.open_text(path) as file:
        head = file.read(_HEAD)
    if nvidia_smi.is_report(head):
        return "report"
    if _NVLINK_LINE.search(head):
        return "nvlink"
    return "log" if _KERNEL_LINE.search(head) else ""


def _unpack(path: Path) -> list[dict[str, object]]:
    """Read the ports in an archive of /sys/class/infiniband."""
    try:
        with tarfile.open(path) as archive, tempfile.TemporaryDirectory() as folder:
            for number, member in enumerate(archive):
                if (
                    number > _MAX_ARCHIVE_MEMBERS
                    or member.offset_data + member.size > MAX_LOG_BYTES
                ):
                    raise UsageError("the archive is too large for a copy of sysfs. Unpack it.")
                if member.isfile() and "/ports/" in member.name:
                    archive.extract(member, folder, filter="data")
            ports = read_ports(Path(folder).glob("**/ports/*"))
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UsageError(f"the archive is damaged ({error}). Create it again.") from None
    if not ports:
        raise UsageError("the archive is not a copy of /sys/class/infiniband. Unpack it.")
    return ports


def _name(path: Path) -> str:
    """What a name says besides its content: `node3` for `dmesg_node3.log.1.gz`."""
    return _AROUND_HOST.sub("", re.sub(r"(?<=log)\.\d+(?=$|\.)", "", as_text(path.name)))


def _hosts(kinds: dict[Path, str], given: list[Path]) -> Iterator[tuple[Path, str]]:
    """Name the node of each file after its folder, or after the file if the folder has several."""
    folders = defaultdict(list)
    for path in kinds:
        folders[next(filter(_name, path.absolute().parents), path.parent)].append(path)
    named = {path.absolute() for path in given}
    repeats = Counter(name for paths in folders.values() for name in set(map(_name, paths)))
    for folder, paths in folders.items():
        per_kind = Counter(kind for kind, _ in {(kinds[path], _name(path)) for path in paths})
        is_subfolder = not named.isdisjoint(folder.parents) or (
            folder in named and len(folders) > 1
        )
        is_nameless = any(not name or repeats[name] > 1 for name in map(_name, paths))
        is_node = max(per_kind.values()) == 1 and (is_subfolder or is_nameless)
        for path in paths:
            yield path, ("" if is_node else _name(path)) or _name(folder) or "node"
