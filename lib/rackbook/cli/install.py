"""`rackbook install`: install packages whose versions must match the installed torch."""

import sys

import click

from rackbook.cli import terminal
from rackbook.cli.options import rackbook


@rackbook.command()
@click.argument("notebook", type=click.Choice(["qebc"], case_sensitive=False))
@click.option(
    "--build",
    type=click.Choice(["auto", "cpu", "cuda"], case_sensitive=False),
    default="auto",
    help="Which FBGEMM build to install. auto uses cuda if this node has a GPU. On the login node "
    "of a GPU cluster, choose cuda.",
)
@click.option(
    "--python", metavar="PATH", help="Python interpreter to install into. Default: rackbook's own."
)
@click.option("--dry-run", is_flag=True, help="Show the pip commands without running them.")
def install(notebook: str, build: str, python: str | None, dry_run: bool) -> None:
    """Install TorchRec and FBGEMM to match your torch, without changing torch."""
    from rackbook.qebc import installer

    installer.install(python or sys.executable, build, dry_run=dry_run, say=terminal.line)
