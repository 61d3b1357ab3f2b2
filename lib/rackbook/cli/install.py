"""`rackbook install`: what a notebook needs that pip cannot choose by itself."""

import sys

import click

from rackbook.cli import terminal
from rackbook.cli.commands import rackbook


@rackbook.command()
@click.argument("notebook", type=click.Choice(["qebc"], case_sensitive=False))
@click.option(
    "--build",
    type=click.Choice(["auto", "cpu", "cuda"], case_sensitive=False),
    default="auto",
    help="FBGEMM's build. auto is cuda where there is a GPU.",
)
@click.option("--python", metavar="PATH", help="Install for this interpreter. [rackbook's own]")
@click.option("--dry-run", is_flag=True, help="Show the pip commands, and run none.")
def install(notebook: str, build: str, python: str | None, dry_run: bool) -> None:
    """Install the TorchRec and FBGEMM that match your torch, which stays as it is."""
    from rackbook.qebc import installer

    installer.install(python or sys.executable, build, dry_run=dry_run, say=terminal.line)
