"""The `rackbook` command: arguments in, text out."""

import pkgutil
import sys
from importlib import import_module

import click

from rackbook.errors import Error, UsageError


def load_commands() -> click.Group:
    from rackbook.cli.options import rackbook

    for module in pkgutil.iter_modules(__path__):  # each adds its commands to the group
        import_module(f"{__name__}.{module.name}")
    return rackbook


def main() -> None:
    # jsonschema, which nbformat loads, takes this up if JupyterLab installed it, and building its
    # grammar costs 2.5 s. It checks only the `iri` format, which notebooks do not use.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    try:
        load_commands()(prog_name="rackbook")
    except KeyboardInterrupt:
        sys.exit(1)
    except Error as error:
        click.echo(f"rackbook: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
