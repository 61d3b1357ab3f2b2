"""Measuring with NVIDIA's nccl-tests binaries, under srun or mpirun."""

import os
import time
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

import pandas as pd

from rackbook.collectives.findings.logs import run_findings
from rackbook.collectives.readers.identification import group_size, runs_in
from rackbook.collectives.readers.logs import rows_of
from rackbook.collectives.readers.parser import Parser, parse_file
from rackbook.collectives.readers.sections import Section
from rackbook.collectives.spec import Sweep
from rackbook.errors import Error, UsageError
from rackbook.inputs.nccl_conventions import DTYPES
from rackbook.inputs.paths import expand_user
from rackbook.launch import links, processes
from rackbook.launch.cluster import Cluster
from rackbook.launch.rank.protocol import START_UP_S
from rackbook.prose import count
from rackbook.record.findings import Finding
from rackbook.record.folder import Folder, explained
from rackbook.record.provenance import tuning_variables
from rackbook.run import Run


def measure(sweep: Sweep, run: Run, env: Mapping[str, str]) -> tuple[pd.DataFrame, list[Finding]]:
    """Run each binary once per launch. Its raw output is kept in the run's `logs` folder."""
    folder = Folder(run.folder)
    launch_of: dict[Path, int] = {}
    with run.measuring() as progress:
        cluster = run.cluster(with_torch=False)
        binaries = Binaries(sweep, cluster, folder, env)
        run.environment.update(device="cuda", variables=tuning_variables(binaries.variables))
        ranges = [(size, size) for size in sweep.sizes or ()] or [
            (sweep.min_bytes, sweep.max_bytes)
        ]
        steps = list(product(range(cluster.job.launches), sweep.collectives, ranges))
        for done, (launch, collective, (low, high)) in enumerate(steps):
            log = folder.logs / f"{collective}-{f'{low}-' if sweep.sizes else ''}{launch}.log"
            launch_of[log] = launch
            progress.update(f"{collective}_perf", done / len(steps))
            try:
                binaries.run(collective, low, high, log)
            except UsageError:  # the results look plausible but are wrong
                del launch_of[log]
                raise

    runs = runs_in([parse_file(log) for log in launch_of if log.exists()])
    for logged in runs:
        logged.label, logged.basis = "nccl-tests", "named"
        logged.collective = logged.log.path.name.partition("-")[0]
    if not runs:
        return rows_of([]), []
    devices = runs[0].section.devices.items()
    run.environment["ranks"] = [
        {"rank": rank, "host": it.host, "cpus": None, "gpu": {"index": it.address, "name": it.name}}
        for rank, it in devices
    ]
    rows = rows_of(runs)
    rows["launch"] = [launch_of[Path(source)] for source in rows["source"]]
    rows = rows.assign(
        source="nccl-tests",
        section=[sweep.collectives.index(name) for name in rows["collective"]],
        ranks=rows["group_size"],
        nodes=1 if sweep.groups == "node" else rows["nodes"],
    )
    return rows, run_findings(runs, links.has_rdma(run.environment))


def arguments(sweep: Sweep, low: int, high: int) -> list[str]:
    options = {
        "-b": low,
        "-e": high,
        "-f": sweep.factor,
        "-g": 1,
        "-w": sweep.warmup,
        "-n": sweep.iterations,
        "-d": DTYPES[sweep.dtype][0],
        "-o": sweep.reduction,
        "-c": 1,
        "-a": 3,  # the slowest rank's time, as with torch. The default is the mean.
    } | ({"-G": 1} if sweep.cuda_graph else {})
    return [str(word) for option in options.items() for word in option]


def split_variables(groups: str, per_node: int) -> dict[str, str]:
    """nccl-tests puts a rank in the group `rank & mask`. Newer builds also have MOD and DIV."""
    if per_node & (per_node - 1) and groups != "all":
        return {"NCCL_TESTS_SPLIT": f"{'MOD' if groups == 'rail' else 'DIV'} {per_node}"}
    masks = {"all": 0, "rail": per_node - 1, "node": 0x7FFFFFFF & ~(per_node - 1)}
    return {"NCCL_TESTS_SPLIT_MASK": hex(masks[groups])}


class Binaries:
    def __init__(self, sweep: Sweep, cluster: Cluster, folder: Folder, env: Mapping[str, str]):
        self._sweep, self._cluster, self._folder = sweep, cluster, folder
        self._hosts = cluster.launcher.hosts
        # The binaries do not need torch, so they may work on GPUs that the probe could not use.
        counts = [len(cluster.nodes[0]["gpus"]), cluster.launcher.gpus_asked]
        gpus = next(filter(None, counts), cluster.nodes[0]["gpus_on_bus"])
        self._per_node = cluster.job.ranks_per_node or gpus
        if not self._per_node:
            raise UsageError("nccl-tests needs GPUs, but none was found. Set --gpus-per-node.")
        self._ranks = self._per_node * len(self._hosts)
        self.variables = {
            **{name: value for name, value in os.environ.items() if name.startswith("OMPI_")},
            **cluster.variables({**env, **split_variables(sweep.groups, self._per_node)}),
        }

    def _binary(self, collective: str) -> str:
        folder = expand_user(self._sweep.nccl_tests or "").absolute()
        names = [f"{collective}_perf_mpi", f"{collective}_perf"]
        found = (path for at in (folder, folder / "build") for path in map(at.joinpath, names))
        if path := next(filter(Path.is_file, found), None):
            return str(path)
        if self._cluster.site.container or self._cluster.site.prefix:
            return str(folder / names[1])  # a path inside a container cannot be checked
        raise UsageError(f"{folder} has no {names[1]}. Set nccl_tests to the build folder.")

    def run(self, collective: str, low: int, high: int, log: Path) -> None:
        hostfile = self._folder.logs.absolute() / "hostfile"
        starter, env = self._cluster.launcher.mpi_command(
            self._sweep.mpi, self._per_node, self.variables, hostfile
        )
        binary = self._binary(collective)
        command = [*starter, *self._cluster.site.prefix, binary, *arguments(self._sweep, low, high)]
        process = processes.spawn(command, env, gentle=True)
        parser = Parser()
        try:
            with explained(log), log.open("w") as raw:
                for batch in _output(process, parser, self._cluster.job.timeout, log):
                    print(*batch, sep="\n", file=raw, flush=True)
                    parser.feed(batch)
                    self._check_ranks(parser.sections, binary, log)
        finally:
            processes.stop([process])
        section = parser.sections[0] if parser.sections else None
        # Wrong values also make it exit with an error, but those are a finding.
        if (
            not section
            or section.average is None
            or (process.returncode and not section.out_of_bounds)
        ):
            cause = (section and section.error) or processes.last_line(log)
            ending = processes.describe_exit(process.returncode)
            raise Error(f"{collective}_perf {ending} before it finished: {cause}. Log: {log}")

    def _check_ranks(self, sections: list[Section], binary: str, log: Path) -> None:
        """Check that the header lists every rank, in groups of the requested size."""
        sizes = {"all": self._ranks, "node": self._per_node, "rail": len(self._hosts)}
        for section in (section for section in sections if section.columns):
            if len(section.devices) == 1 < self._ranks:
                raise UsageError(
                    f"{binary} ran as {self._ranks} separate one-rank tests. Either it was built "
                    f"without MPI, or it does not support mpi={self._sweep.mpi}. Rebuild it with "
                    f"MPI=1, or try `-p mpi=mpirun`. Log: {log}"
                )
            found, wanted = group_size(section) or 0, sizes[self._sweep.groups]
            if (len(section.devices), found) != (self._ranks, wanted):
                raise UsageError(
                    f"{binary} reports {count(len(section.devices), 'rank')} in groups of {found}, "
                    f"but {self._ranks} in groups of {wanted} were requested. Use a newer build. "
                    f"Log: {log}"
                )


def _output(
    process: processes.Process, parser: Parser, timeout: float, log: Path
) -> Iterator[list[str]]:
    """Yield batches of lines until the process exits. `timeout` applies once the table starts."""
    deadline = time.monotonic() + max(START_UP_S, timeout)
    for batch in processes.output(process):
        if batch:
            yield batch
            if any(section.columns for section in parser.sections):
                deadline = time.monotonic() + timeout
        elif time.monotonic() > deadline and process.poll() is None:
            raise Error(f"nccl-tests hung. If it is only slow, raise `timeout`. Log: {log}")
