"""Gathering what the ranks wrote into one table."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.json

from rackbook.errors import Error
from rackbook.inputs.paths import natural
from rackbook.prose import listing
from rackbook.record import tables
from rackbook.record.folder import Folder, comes_true
from rackbook.record.secrets import Secrets

_BLOCK_BYTES = 8 << 20


def wait_for(expected: Mapping[Path, int]) -> None:
    """Wait until each file shows as many samples as its rank says it wrote."""
    short = list(expected)

    def are_whole() -> bool:
        short[:] = (path for path in short if _whole_lines(path).count(b"\n") < expected[path])
        return not short

    if not comes_true(are_whole):
        raise Error(
            f"the ranks wrote samples that are not visible on this node: {listing(short, 3)}. "
            "The run folder must be on a file system that every node shares. Change the "
            "working directory, or use `--out`."
        )


def keep(folder: Folder, name: str, complete: Collection[int], secrets: Secrets) -> pd.DataFrame:
    """Move the ranks' files into the table `name`. `complete` has the launches that finished."""
    # Arrow's own allocator keeps what is freed: 300 MB more for the samples of 4,096 ranks.
    pa.set_memory_pool(pa.system_memory_pool())
    parts = [_parse(block) for block in _blocks(folder.samples / name)]
    if not parts:
        return pd.DataFrame(columns=["launch", "rank", "host", "complete"])
    table = pa.concat_tables(parts, promote_options="permissive")
    del parts
    columns = {}
    for column in table.column_names:  # one at a time, so that millions of rows are never doubled
        columns[column], table = table[column].to_pandas(), table.drop_columns(column)
        pa.default_memory_pool().release_unused()
    samples = pd.DataFrame(columns, copy=False)
    samples["complete"] = samples["launch"].isin(complete)
    tables.save(folder, name, samples, secrets)
    shutil.rmtree(folder.samples / name, ignore_errors=True)
    with suppress(OSError):
        folder.samples.rmdir()
    return samples


def _whole_lines(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError:
        return b""
    return data[: data.rfind(b"\n") + 1]  # a rank that was killed can leave half a line


def _blocks(folder: Path) -> Iterator[bytes]:
    block = bytearray()
    for path in sorted(folder.glob("*.jsonl"), key=natural):
        block += _whole_lines(path)
        if len(block) > _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    if block:
        yield bytes(block)


def _parse(block: bytes) -> pa.Table:
    try:
        return pyarrow.json.read_json(pa.BufferReader(block)).combine_chunks()
    except pa.ArrowInvalid:  # a column holds both numbers and text, so all of it becomes text
        rows = pd.DataFrame(map(json.loads, block.splitlines()))
        mixed = {name: "string" for name, kind in rows.dtypes.items() if kind == "object"}
        return pa.Table.from_pandas(rows.astype(mixed))
