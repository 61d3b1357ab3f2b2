"""The commands for getting started: doctor, init and lab."""

import sys
from pathlib import Path

import click

from rackbook.cli import terminal
from rackbook.cli.options import PATH, rackbook
from rackbook.inputs.paths import expand_user
from rackbook.suite import workspace


@rackbook.command()
def doctor() -> None:
    """Check this machine's setup. Exits with 1 if something is installed but broken."""
    from rackbook.suite.doctor import examine

    states = []
    for check in examine():
        terminal.check(*check)
        states.append(check.state)
    sys.exit("broken" in states)


@rackbook.command()
@click.argument("folder", metavar="DIR", type=PATH)
def init(folder: Path) -> None:
    """Copy the notebooks for editing, with a template for a benchmark of your own."""
    for path, copied in workspace.copy_notebooks(expand_user(folder)).items():
        terminal.line(str(path) if copied else f"{path} already exists, and was not changed")
    terminal.line(f"Edit them with `rackbook lab {folder}`. Run a copy by its path, not its name:")
    terminal.line(f"  rackbook run {folder / workspace.TEMPLATE.name}")


@rackbook.command()
@click.argument("folder", metavar="[DIR]", type=PATH, required=False)
@click.option(
    "--port", type=click.IntRange(1, 65535), help="Port to use. [the first free port from 8888]"
)
def lab(folder: Path | None, port: int | None) -> None:
    """Open JupyterLab on the notebooks, on loopback and with this environment's kernel."""
    workspace.serve(expand_user(folder or workspace.default_folder()), port, terminal.line)
