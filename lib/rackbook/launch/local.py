"""Ranks as processes of this machine."""

import os
import sys
from collections.abc import Mapping, Sequence

from rackbook.launch import hardware, processes
from rackbook.launch.processes import Process
from rackbook.record.provenance import hostname


class Local:
    name = "local"
    gpus_asked = 0

    def __init__(self) -> None:
        self.hosts = [hostname()]
        self.cpus_per_node = len(hardware.cpus())
        # Gloo otherwise looks the host's name up, which fails on many laptops and containers.
        self.defaults = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def start(
        self, command: Sequence[str], per_node: int, env: Mapping[str, str]
    ) -> dict[Process, int | None]:
        started: dict[Process, int | None] = {}
        try:
            for rank in range(per_node):
                place = {"RANK": rank, "LOCAL_RANK": rank}
                place |= {"WORLD_SIZE": per_node, "LOCAL_WORLD_SIZE": per_node}
                variables = {**os.environ, **env, **{k: str(v) for k, v in place.items()}}
                started[processes.spawn(command, variables)] = rank
        except BaseException:
            processes.stop(started)
            raise
        return started

    def close(self) -> None:
        pass
