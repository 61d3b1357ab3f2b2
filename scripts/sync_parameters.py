"""Copy each spec's defaults and help into the parameters cell of its notebook.

Run it after changing a field of a spec. Name notebooks to update only those. A test checks that
the notebooks are up to date.
"""

import ast
import dataclasses
import json
import sys
import textwrap
from pathlib import Path

import nbformat

from rackbook.suite import catalog

LINE_LENGTH = 100


def declaration(field: dataclasses.Field[object]) -> list[str]:
    """A field's assignment, with its help beside it or, if that is too long, above it."""
    value = json.dumps(field.default) if isinstance(field.default, str) else repr(field.default)
    assignment, text = f"{field.name} = {value}", field.metadata["help"]
    if len(one_line := f"{assignment}  # {text}") <= LINE_LENGTH:
        return [one_line]
    comment = textwrap.wrap(text, LINE_LENGTH, initial_indent="# ", subsequent_indent="# ")
    return [*comment, assignment]


def synced(path: Path) -> nbformat.NotebookNode:
    """The notebook with the current declaration of each field. Other lines stay as they are."""
    every_field = (field for spec in catalog.read(path).specs for field in dataclasses.fields(spec))
    fields = {field.name: field for field in every_field if "help" in field.metadata}
    notebook = nbformat.read(path, as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    lines = cell.source.split("\n")
    for node in reversed(ast.parse(cell.source).body):
        match node:
            case ast.Assign([ast.Name(name)]) if name in fields:
                first = node.lineno - 1
                while first and lines[first - 1].startswith("#"):
                    first -= 1
                lines[first : node.end_lineno] = declaration(fields[name])
    cell.source = "\n".join(lines)
    return notebook


if __name__ == "__main__":
    for notebook_path in map(Path, sys.argv[1:] or catalog.shipped()):
        nbformat.write(synced(notebook_path), notebook_path)
