"""`rackbook profile`."""

import signal
import sys
from contextlib import suppress
from typing import Any

import click

from rackbook.cli.commands import rackbook


@rackbook.command(context_settings={"allow_interspersed_args": False})
@click.option("--out", default="captures", metavar="DIR", help="Where captures go. [captures]")
@click.option("--ranks", default="all", metavar="WHICH", help="all, one-per-node or 0,8-15. [all]")
@click.option("--delay", metavar="TIME", help="Begin after this long, such as 90 or 5m.")
@click.option("--duration", metavar="TIME", help="Capture for this long. The job goes on.")
@click.option("--steps", metavar="FIRST-LAST", help="Capture these steps of `mark_steps(loader)`.")
@click.option("--metrics", is_flag=True, help="Sample GPUs and NICs, on one rank a node.")
@click.option("--scratch", metavar="DIR", help="Node-local space. [$SLURM_TMPDIR, $TMPDIR, /tmp]")
@click.option("--nsys", default="nsys", metavar="PATH", help="The profiler. [nsys]")
@click.option(
    "--nsys-arg", "nsys_args", multiple=True, metavar="ARG", help="As --nsys-arg=--trace=cuda,mpi."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def profile(command: tuple[str, ...], **options: Any) -> None:
    """Run one rank of a job under Nsight Systems.

    Put it behind srun, or `torchrun --no-python`, and the job's command after `--`. Signals and the
    exit status are the command's. Read the captures with `rackbook run nsight -p captures=DIR`.
    """
    from rackbook.nsight import wrapper

    status = wrapper.profile(wrapper.Capture(**options), command)
    if status < 0:  # die as the job did, so that the launcher says so
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
