"""Starting an MPI program with Open MPI's mpirun."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from rackbook.errors import UsageError
from rackbook.launch.site import Site
from rackbook.record.folder import write_text


def mpirun(
    site: Site, hosts: Sequence[str], per_node: int, variables: Iterable[str], hostfile: Path
) -> list[str]:
    """Write `hostfile`, and return a command prefix that passes `variables` to every rank."""
    if site.container:
        raise UsageError(
            "mpirun cannot start a Pyxis container. Set `-p mpi=pmix`, or use the `prefix` setting."
        )
    write_text(hostfile, "".join(f"{host} slots={per_node}\n" for host in hosts))
    passed = [*variables, *({"PATH", "LD_LIBRARY_PATH"} & os.environ.keys())]
    return [
        *("mpirun", "-np", str(per_node * len(hosts)), "--hostfile", str(hostfile)),
        *("--map-by", f"ppr:{per_node}:node", "--bind-to", "none", "--oversubscribe"),
        *(word for name in passed for word in ("-x", name)),
    ]
