import pandas as pd
import pytest

import rackbook
from rackbook.errors import UsageError
from rackbook.record.tables import METRICS


@pytest.fixture
def run():
    return rackbook.start("tables")


@pytest.mark.parametrize("dtype", ["string", "category", object])
def test_text_stays_text_in_a_spreadsheet_and_exact_in_the_record(run, dtype):
    names = ["=1+1", "@cmd", "-x", 'a,"b"\nc', "plain"]
    run.save("t", pd.DataFrame({"=head": pd.Series(names, dtype=dtype), "n": [-1, 2, 3, 4, 5]}))
    assert list(rackbook.load(run.folder).tables["t"]["=head"]) == names
    sheet = pd.read_csv(run.folder / "tables" / "t.csv")
    assert list(sheet["'=head"]) == ["'=1+1", "'@cmd", "'-x", *names[3:]]
    assert sheet["n"][0] == -1


def test_a_grouped_table_with_lists_and_mixed_cells_is_saved(run):
    table = pd.DataFrame({"host": ["a", "b"], "ids": [[1, 2], [3]], "mixed": [1, "x"]})
    run.save("t", table.set_index("host"))
    saved = rackbook.load(run.folder).tables["t"]
    assert (list(saved["host"]), list(saved["ids"][0])) == (["a", "b"], [1, 2])
    assert list(saved["mixed"]) == ["1", "x"]


@pytest.mark.parametrize(
    ("make", "first"),
    [
        (lambda t: t[["us"]].describe(), {"index": "count", "us": 2}),
        (lambda t: t.set_index("host", drop=False), {"host": "a", "us": 1}),
        (lambda t: t.groupby("host")["us"].median(), {"host": "a", "us": 1}),
        (lambda t: t.sort_values("us", ascending=False), {"host": "b", "us": 3}),
        (lambda t: t.assign(us=pd.cut(t["us"], [0, 2, 4])), {"host": "a", "us": "(0, 2]"}),
        (
            lambda t: t.groupby("us").agg(["min", "max"]),
            {"us": 1, "host_min": "a", "host_max": "a"},
        ),
    ],
)
def test_what_pandas_makes_is_saved_with_its_labels(run, make, first):
    run.save("t", make(pd.DataFrame({"host": ["a", "b"], "us": [1, 3]})))
    assert rackbook.load(run.folder).tables["t"].iloc[0].to_dict() == first


def test_two_columns_of_one_name_are_refused(run):
    with pytest.raises(UsageError, match="two columns named '1'"):
        run.save("t", pd.DataFrame([[1, 2]], columns=[1, "1"]))
    with pytest.raises(UsageError, match="two columns named 'size'"):
        run.save("t", pd.DataFrame({"size": [8], "us": [1]}).groupby("size")["us"].agg(["size"]))


def test_metrics_always_have_the_same_shape(run):
    rows = pd.DataFrame({"case": ["a"], "metric": "t", "unit": "s", "better": "lower", "value": 1})
    run.save("metrics", rows.assign(extra=2))
    assert list(rackbook.load(run.folder).tables["metrics"]) == list(METRICS)
    with pytest.raises(UsageError, match="unit"):
        run.save("metrics", rows.drop(columns="unit"))
    with pytest.raises(UsageError, match="'higher' or 'lower'"):
        run.save("metrics", rows.assign(better="less"))


def test_a_tables_name_cannot_leave_the_folder(run):
    with pytest.raises(UsageError, match=r"[.][.]/x"):
        run.save("../x", pd.DataFrame())
