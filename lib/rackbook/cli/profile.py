"""`rackbook profile`."""

import signal
import sys
from contextlib import suppress
from typing import Any

import click

from rackbook.cli.options import rackbook


@rackbook.command(context_settings={"allow_interspersed_args": False})
@click.option("--out", default="captures", metavar="DIR", help="Output folder. [captures]")
@click.option(
    "--ranks",
    default="all",
    metavar="WHICH",
    help="Ranks to profile: all, one-per-node or a list such as 0,8-15. [all]",
)
@click.option("--delay", metavar="TIME", help="Start capturing after this time, such as 90 or 5m.")
@click.option(
    "--duration", metavar="TIME", help="Stop capturing after this time. The job keeps running."
)
@click.option(
    "--steps",
    metavar="FIRST-LAST",
    help="Capture these steps. The training loop must use `mark_steps(loader)`.",
)
@click.option(
    "--metrics", is_flag=True, help="Also sample GPU and NIC metrics, on one rank per node."
)
@click.option(
    "--scratch",
    metavar="DIR",
    help="Node-local folder for temporary files. [$SLURM_TMPDIR, $TMPDIR, /tmp]",
)
@click.option("--nsys", default="nsys", metavar="PATH", help="The nsys executable. [nsys]")
@click.option(
    "--nsys-arg",
    "nsys_args",
    multiple=True,
    metavar="ARG",
    help="An extra option for nsys, such as --nsys-arg=--trace=cuda,mpi. Repeatable.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def profile(command: tuple[str, ...], **options: Any) -> None:
    """Run one rank of a job under Nsight Systems.

    Start it with srun, mpirun or `torchrun --no-python`, and put the job's command after `--`.
    Signals are forwarded to the command, and its exit status is returned. Analyse the captures with
    `rackbook run nsight -p captures=DIR`.
    """
    from rackbook.nsight.wrapper.command import run_profiled
    from rackbook.nsight.wrapper.options import Capture

    status = run_profiled(Capture(**options), command)
    if status < 0:  # end with the job's signal, so that the launcher reports it
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
