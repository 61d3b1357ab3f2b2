"""Reading a list of embedding tables from a CSV or YAML file."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rackbook.errors import UsageError
from rackbook.inputs import files, sheets
from rackbook.inputs.values import between, choose
from rackbook.prose import squash
from rackbook.qebc.workload import Table

MAX_TABLES = 10_000
MAX_ROWS = 2_000_000_000  # on GPUs FBGEMM takes 32-bit ids
MAX_DIM = 16_384
MAX_POOLING = 100_000

_SPELLINGS = {
    "name": ["table", "table_name"],
    "rows": ["num_embeddings", "num_rows", "hash_size", "cardinality"],
    "dim": ["embedding_dim", "dimension"],
    "pooling": ["pooling_mode", "mode"],
    "pooling_factor": [],
}
_COLUMNS = {squash(word): name for name, others in _SPELLINGS.items() for word in [name, *others]}
_HINT = "It needs the columns rows and dim, and may have name, pooling and pooling_factor."


Entry = list[tuple[str, Any]]  # one table of a file, as (column, value) pairs


class TableList(NamedTuple):
    tables: list[Table]
    ignored: list[str]  # columns of the file that are not used


def read_tables(path: Path) -> TableList:
    """Read the tables of a CSV or YAML file. An error gives the file and the line."""
    is_yaml = {".yaml", ".yml", ".json"} & {suffix.lower() for suffix in path.suffixes}
    tables: dict[str, Table] = {}
    ignored: dict[str, None] = {}
    with files.reading(path):
        for place, entry in (_yaml_entries if is_yaml else _csv_entries)(files.read_typed(path)):
            ignored |= {key: None for key, _ in entry if key and squash(key) not in _COLUMNS}
            try:
                table = _table(entry, f"table_{len(tables)}")
                if tables.setdefault(table.name, table) is not table:
                    raise UsageError(f"the table {table.name!r} is listed twice. Keep one.")
            except UsageError as error:
                raise UsageError(f"{place}: {error}") from None
            if len(tables) > MAX_TABLES:
                raise UsageError(f"it has over {MAX_TABLES:,} tables. List fewer.")
        if not tables:
            raise UsageError(f"it lists no tables. {_HINT}")
    return TableList(list(tables.values()), list(ignored))


def _table(entry: Entry, default_name: str) -> Table:
    given: dict[str, Any] = {}
    for key, value in entry:
        if (column := _COLUMNS.get(squash(key))) and value != "":
            if not isinstance(value, str):
                raise UsageError(f"{key} must be a single value.")
            if column == "pooling" and value[0].isdigit():
                column = "pooling_factor"
            if given.setdefault(column, value) != value:
                raise UsageError(f"{column} is given twice. Keep one.")

    def number(column: str, most: int) -> int:
        if column not in given:
            raise UsageError(f"{column} is missing. {_HINT}")
        try:
            return between(1, most)(sheets.count(given[column]))
        except UsageError as error:
            raise UsageError(f"{column}: {error}") from None

    name = given.get("name", default_name)
    sheets.refuse_total(name)
    mode = given.get("pooling", "sum").removeprefix("PoolingType.")
    return Table(
        name,
        number("rows", MAX_ROWS),
        number("dim", MAX_DIM),
        choose(mode, {"sum": False, "mean": True}),
        number("pooling_factor", MAX_POOLING) if "pooling_factor" in given else None,
    )


def _csv_entries(text: str) -> Iterator[tuple[str, Entry]]:
    def is_header(header: list[str]) -> bool:
        return {"rows", "dim"} <= {_COLUMNS.get(squash(cell)) for cell in header}

    rows = sheets.rows(io.StringIO(text), is_header)
    _, header = next(rows, (0, []))
    for number, cells in rows:
        yield f"line {number}", list(zip(header, cells, strict=False))


def _yaml_entries(text: str) -> Iterator[tuple[str, Entry]]:
    """Read a list of tables, or a mapping from names to tables, optionally under `tables`."""

    def pairs(node: Any) -> list[tuple[str, Any]]:
        mapping = node.value if isinstance(node, yaml.MappingNode) else []
        return [(key.value, item) for key, item in mapping if isinstance(key, yaml.ScalarNode)]

    try:  # YAML nodes keep their line numbers, their original text and duplicate keys
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"it is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    listed: Any = dict(pairs(root)).get("tables", root)
    is_list = isinstance(listed, yaml.SequenceNode)
    for name, node in [("", node) for node in listed.value] if is_list else pairs(listed):
        place = f"line {node.start_mark.line + 1}"
        if not pairs(node):
            raise UsageError(f"{place}: write a table like `- {{rows: 1000, dim: 64}}`.")
        given = [(key, item.value) for key, item in pairs(node) if item.value not in ("null", "~")]
        yield place, [("name", name), *given]
