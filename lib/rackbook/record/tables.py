"""Tables: Parquet for the record, and the same as CSV for spreadsheets."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from rackbook.errors import UsageError
from rackbook.inputs.units import label
from rackbook.prose import listing, suggest
from rackbook.record.folder import Folder, damaged, whole
from rackbook.record.secrets import Secrets

METRICS = {
    "case": "string",
    "x": "float64",
    "subject": "string",
    "metric": "string",
    "unit": "string",
    "better": "string",
    "launch": "int64",
    "value": "float64",
    "complete": "bool",
}
_OPTIONAL = {"x": float("nan"), "subject": None, "launch": 0, "complete": True}


class Tables(Mapping[str, pd.DataFrame]):
    """A notebook's saved tables, each read when it is asked for."""

    def __init__(self, folder: Folder) -> None:
        self._paths = {path.stem: path for path in sorted(folder.tables.glob("*.parquet"))}

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._paths:
            raise KeyError(f"no table {name!r}. {suggest(name, self._paths)}")
        try:
            table = pd.read_parquet(self._paths[name])
            return table[list(METRICS)] if name == "metrics" else table
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            raise damaged(self._paths[name], error) from None

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"Tables({', '.join(self)})"


def check(folder: Folder) -> None:
    """Refuse a table that was cut short or overwritten. Its footer tells, at little cost."""
    for path in folder.tables.glob("*.parquet"):
        try:
            pyarrow.parquet.read_metadata(path)
        except (pa.ArrowException, OSError) as error:
            raise damaged(path, error) from None


def typed(rows: Any, columns: Mapping[str, str], **absent: Any) -> pd.DataFrame:
    """Build a DataFrame with exactly these columns and types, even if there are no rows.

    A column that no row has is empty, unless `absent` gives a value for it.
    """
    frame = pd.DataFrame(rows).reindex(columns=list(columns))
    filled = {name: value for name, value in absent.items() if frame[name].isna().all()}
    return frame.assign(**filled).astype(columns).reset_index(drop=True)


def per_launch(metrics: pd.DataFrame) -> pd.DataFrame:
    """Metrics with one row per launch, even if each rank recorded its own value."""
    keys = ["case", "x", "subject", "metric", "unit", "better", "launch"]
    named = metrics.fillna(dict.fromkeys(["case", "subject", "metric", "unit"], ""))
    grouped = named.groupby(keys, sort=False, dropna=False)
    return grouped.agg(value=("value", "median"), complete=("complete", "all")).reset_index()


def x_label(x: float) -> str:
    """Format a value of the `x` column of `metrics`, such as a size or a batch size.

    Its unit is not recorded, so 2^20 is shown as it is typed: `1M`.
    """
    return label("sizes", int(x)) if x >= 1024 and x % 1024 == 0 else f"{x:,.10g}"


def case_name(row: Any) -> str:
    """Name the case of a row of metrics: `all_reduce at 8M, node3`."""
    place = "" if pd.isna(row.x) else f" at {x_label(row.x)}"
    return f"{row.case}{place}" + (f", {row.subject}" if row.subject else "")


def save(folder: Folder, name: str, table: pd.DataFrame, secrets: Secrets) -> None:
    if not re.fullmatch(r"\w[\w-]{0,99}", name):
        raise UsageError(f"{name!r} is not a valid table name. Use letters, digits, _ and -.")
    table = _as_metrics(_flat(table)) if name == "metrics" else _flat(table)
    record = pa.Table.from_pandas(_map_text(table, secrets.hide), preserve_index=False)
    with whole(folder.tables / f"{name}.parquet") as path:
        pyarrow.parquet.write_table(record, path, compression="zstd")
    del record

    sheet = _map_text(table, lambda value: _inert(str(secrets.hide(value)))).rename(columns=_inert)
    with whole(folder.tables / f"{name}.csv") as path:
        pyarrow.csv.write_csv(pa.Table.from_pandas(sheet, preserve_index=False), path)


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    """Flatten the output of `groupby`, `describe`, `agg` or `cut` to plain, named columns."""
    table = pd.DataFrame(table)  # a Series too
    names = [
        "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)
        for name in table.columns
    ]
    table, index = table.set_axis(names, axis=1), table.index
    if any(index.names) or (len(index) and index.dtype.kind not in "iu"):
        levels = [
            n for n in range(index.nlevels) if not _is_column(index.get_level_values(n), table)
        ]
        table = table.reset_index(levels, allow_duplicates=True).rename(columns=str)
    if len(twice := table.columns[table.columns.duplicated()]):
        raise UsageError(f"the table has two columns named {twice[0]!r}. Rename one.")
    categories = table.select_dtypes("category").items()
    ranges = [name for name, it in categories if isinstance(it.cat.categories, pd.IntervalIndex)]
    return table.assign(**{name: table[name].cat.rename_categories(str) for name in ranges})


def _is_column(labels: pd.Index, table: pd.DataFrame) -> bool:
    return any(name == labels.name and labels.equals(pd.Index(it)) for name, it in table.items())


def _as_metrics(table: pd.DataFrame) -> pd.DataFrame:
    """Check and convert the `metrics` table, whose columns are the same for every benchmark."""
    table = table.assign(**{name: fill for name, fill in _OPTIONAL.items() if name not in table})
    if missing := [name for name in METRICS if name not in table]:
        raise UsageError(
            f"the metrics table has no column {listing(missing)}. Add it with .assign()."
        )
    if not table["better"].isin(["higher", "lower"]).all():
        raise UsageError("in the metrics table, `better` must be 'higher' or 'lower'.")
    return table[list(METRICS)].astype(METRICS)


def _map_text(table: pd.DataFrame, change: Callable[[object], object]) -> pd.DataFrame:
    """Apply `change` to the cells of every text column, looking at each distinct value once."""
    changed = {}
    for name, column in table.items():
        if column.dtype == object:
            cells = column.map(change, na_action="ignore")
            try:
                pa.array(cells, from_pandas=True)
            except pa.ArrowException:  # Parquet has no column for a mixture
                cells = cells.map(lambda value: change(str(value)), na_action="ignore")
            changed[name] = cells
        elif column.dtype.kind in "OU":  # strings and categories
            values = {value: change(value) for value in column.dropna().unique()}
            if any(old != new for old, new in values.items()):
                changed[name] = column.astype(object).map(values)
    return table.assign(**changed)


def _inert(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text
