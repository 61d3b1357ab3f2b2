"""Parameters, the files that users bring, and the check of memory."""

import gzip
import re

import numpy as np
import pytest

from rackbook.errors import UsageError
from rackbook.qebc import Lookups, ranks_for
from rackbook.qebc.readers import ids as recorded
from rackbook.qebc.readers.ids import read_ids
from rackbook.qebc.readers.tables import read_tables
from rackbook.qebc.worker import memory
from rackbook.qebc.workload import Load, Table, Workload

TWO = [Table("user", 1_000_000, 64), Table("clicks", 500, 16, True, 30)]


def written(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_parameters_are_understood_as_people_type_them():
    spec = Lookups(dtypes="INT4, float16", variants="AOTInductor,fx", cores="2-4,8", max_rows="1M")
    assert (spec.dtypes, spec.variants) == (("int4", "fp16"), ("eager", "script", "aot"))
    assert (spec.cores, ranks_for("1,8"), ranks_for(None)) == ((2, 3, 4, 8), 8, None)
    assert Lookups(**vars(spec)) == spec


def test_the_row_cap_is_honoured_and_leaves_a_users_tables_alone_unless_set(tmp_path):
    rows = [table.rows for table in Lookups(max_rows=1_000_000).capped_tables()]
    assert (len(rows), max(rows), rows.count(1_000_000), min(rows)) == (26, 1_000_000, 6, 3)
    path = written(tmp_path, "t.csv", "rows,dim\n5000000,8\n")
    assert Lookups(tables=path).capped_tables()[0].rows == 5_000_000
    assert Lookups(tables=path, max_rows=7).capped_tables()[0].rows == 7
    assert Lookups(tables="uniform", table_count=3, max_rows=7).capped_tables()[2].rows == 7


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"dtypes": "int3"}, "dtypes: 'int3'"),
        ({"batch_sizes": "0"}, "batch_sizes: 0 "),
        ({"pooling": ""}, "pooling: "),
        ({"tables": "dlmr"}, "tables: 'dlmr'"),
        ({"cores": "3-1"}, "cores: '3-1'"),
        ({"max_error": "5"}, "max_error: "),
        ({"batch_sizes": list(range(1, 99)), "pooling": list(range(1, 99))}, "2,000"),
    ],
)
def test_a_bad_parameter_is_named(parameters, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        Lookups(**parameters)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "name,rows,dim,pooling,pooling_factor\nuser,1e6,64\nclicks,500,16,MEAN,30\n"),
        (
            "b.csv",
            "Our model\n\nTable;Num Embeddings;embedding_dim;mode;pooling\r\n"
            'user;"1,000,000";64;;\r\n;;;;\r\nclicks; 500 ;16.0;mean;30\r\n',
        ),
        (
            "c.yaml",
            "tables:\n- {name: user, rows: 1_000_000, dim: 64}\n"
            "- {name: clicks, rows: 500, dim: 16, pooling: mean, pooling_factor: 30}",
        ),
        (
            "d.yml",
            "user: {rows: 1M, dim: 64, pooling: null}\n"
            "clicks: {rows: 500, dim: 16, pooling: mean, pooling_factor: 30}",
        ),
    ],
)
def test_a_list_of_tables_is_read_however_it_is_spelled(tmp_path, name, text):
    assert read_tables(written(tmp_path, name, text)) == (TWO, [])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "name,size\nuser,5\n", "rows and dim"),
        ("a.csv", "rows,dim\n5,8\n1,000,8\n", "line 3 "),
        ("a.csv", "rows,dim\n1.000,8\n", "line 2: rows: '1.000'"),
        ("a.csv", "rows,dim\n5,\n", "line 2: dim"),
        ("a.csv", "name,rows,dim\na,5,8\na,6,8\n", "line 3: the table 'a'"),
        ("a.csv", "name,rows,dim\na,5,8\nTotal,5,8\n", "line 3: 'Total'"),
        pytest.param("a.csv", "rows,dim\n" + "5,8\n" * 10_001, "10,000", id="many"),
        pytest.param("a.csv", "rows,dim\n" + "5,8\n" * 300_000, "1 MiB", id="large"),
        ("a.csv", "rows,dim\n3e9,8\n", "1 to 2,000,000,000"),
        ("a.yaml", "- {rows: [1], dim: 8}", "line 1: rows"),
        ("a.yaml", "- {rows: 5, dim: 8, pooling: max}", "line 1: 'max'"),
        ("a.yaml", "rows: 5", "line 1: "),
        ("a.yaml", "a: {rows: 5, dim: 8}\na: {rows: 6, dim: 8}", "line 2: the table 'a'"),
        ("a.yaml", "", "lists no tables"),
        ("a.yaml", "- {rows", "YAML"),
    ],
)
def test_a_bad_list_of_tables_is_refused_with_its_place(tmp_path, name, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        Lookups(tables=written(tmp_path, name, text))


def test_recorded_ids_are_read_long_wide_packed_or_as_arrays(tmp_path):
    huge = 2**64 - 1
    long = f"table,id\na,3\nother,x\nb,7\na,{huge}\na,0\n"
    (tmp_path / "long.csv.gz").write_bytes(gzip.compress(long.encode()))
    written(tmp_path, "wide.csv", f'label,B,a\n0.5,7.0,"[3, {huge}]"\n1,,0\n')
    np.savez(tmp_path / "ids.npz", a=np.array([3, huge, 0], np.uint64), b=[[7]])
    for name in ("long.csv.gz", "wide.csv", "ids.npz"):
        assert [ids.tolist() for ids in read_ids(tmp_path / name, "ab")] == [[3, huge, 0], [7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n", "header"),
        ("a,b\n1,-2\n", "line 2: '-2'"),
        ("a,b\n1,68fd1e64\n", "line 2: '68fd1e64'"),
        ('a,b\n1,"12,345"\n', "line 2: '12,345'"),
        ("table,id\na,1\n", "has no ids for b"),
        ("table,id\na,1\n,2\nb,3\n", "line 3 .*no table"),
    ],
)
def test_a_bad_recording_is_refused(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read_ids(written(tmp_path, "ids.csv", text), "ab")


def test_a_recording_that_is_too_large_or_lacks_a_table_is_refused_before_any_launch(
    tmp_path, monkeypatch
):
    np.savez_compressed(tmp_path / "ids.npz", table_0=np.zeros(999, int))
    (tmp_path / "ids.gz").write_bytes(gzip.compress(b"table,id\n" + b"table_0,1\n" * 999))
    with pytest.raises(UsageError, match=r"ids: .*ids.npz: it has no ids for table_1,"):
        Lookups(ids=tmp_path / "ids.npz")
    for name, limit in [("ids.npz", "MAX_ARRAYS"), ("ids.gz", "MAX_TEXT")]:
        monkeypatch.setattr(recorded, limit, 4096)
        with pytest.raises(UsageError, match=rf"{name}: .* 4 KiB"):
            Lookups(ids=tmp_path / name)


def test_the_ranks_get_the_most_tables_and_their_ids_without_the_users_files(tmp_path):
    names = [f"таблица {number}" for number in range(10_000)]
    tables = written(tmp_path, "t.csv", "name,rows,dim\n" + "".join(f"{n},9,8\n" for n in names))
    Lookups(tables=tables, cores="0-1").workload().save(tmp_path / "many.npz")
    np.savez(tmp_path / "ids.npz", table_0=np.array([3, 2**64 - 1, 2e9 - 1], object).astype("u8"))
    one = Lookups(tables="uniform", table_count=1, max_rows=2e9, ids=tmp_path / "ids.npz")
    one.workload().save(tmp_path / "recorded.npz")
    tables.unlink(), one.recording.unlink()

    many, replayed = (Workload.load(tmp_path / name) for name in ("many.npz", "recorded.npz"))
    assert many.tables == [Table(name, 9, 8) for name in names]
    assert (many.cores, many.recorded_ids, many.zipf_exponent) == ([0, 1], [], None)
    assert replayed.recorded_ids[0].tolist() == [3, (2**64 - 1) % 2_000_000_000, 1_999_999_999]
    assert replayed.folded == 1


def test_memory_is_counted_for_each_variant_and_replica_that_has_tables_of_its_own():
    model = {"tables": "uniform", "table_count": 8, "max_rows": 1 << 24, "dim": 124}
    spec = Lookups(**model, dtypes="int8", variants="script,accelerated").workload()
    one, three = [Load(1, 1)], [Load(1, 1), Load(1, 3)]
    memory.refuse_if_too_large(spec, one, 33 << 30, on_gpu=False)  # eager and accelerated
    memory.refuse_if_too_large(spec, three, 33 << 30, on_gpu=True)
    with pytest.raises(UsageError, match=r"31 GiB .* int8 .* 16 GiB.* 2 sets"):
        memory.refuse_if_too_large(spec, one, 31 << 30, on_gpu=False)
    with pytest.raises(UsageError, match=" 6 sets"):
        memory.refuse_if_too_large(spec, three, 33 << 30, on_gpu=False)
