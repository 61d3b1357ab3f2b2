"""Ranks as processes of this machine."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rackbook.launch import processes
from rackbook.launch.mpirun import mpirun
from rackbook.launch.processes import Process
from rackbook.launch.rank import hardware
from rackbook.launch.site import Site
from rackbook.record.findings import Finding
from rackbook.record.provenance import hostname


class Local:
    """The `Launcher` for one machine."""

    name = "local"
    gpus_asked = 0

    def __init__(self, site: Site) -> None:
        self._site = site
        self.provenance: dict[str, str] = {}
        self.hosts = [hostname()]
        self.cpus_per_node = len(hardware.cpus())
        # Gloo otherwise looks the host's name up, which fails on many laptops and containers.
        self.default_env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def findings(self) -> Iterator[Finding]:
        return iter(())

    def rendezvous_address(self, first_node: str) -> str:
        return "127.0.0.1"

    def start(
        self, command: Sequence[str], per_node: int, env: Mapping[str, str]
    ) -> dict[Process, int | None]:
        return {**processes.spawn_ranks(command, {**os.environ, **env}, 0, per_node, 1)}

    def mpi_command(
        self, mpi: str, per_node: int, env: Mapping[str, str], hostfile: Path
    ) -> tuple[list[str], dict[str, str]]:
        return mpirun(self._site, ["localhost"], per_node, env, hostfile), {**os.environ, **env}

    def losses(self, line: str) -> Iterator[tuple[int | str, str]]:
        return iter(())  # each rank is a child process, whose exit status is read directly

    def close(self) -> None:
        pass
