import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.errors import UsageError
from rackbook.inputs import sheets


def read(text):
    return list(sheets.rows(io.StringIO(text), lambda cells: "rows" in cells))


@given(
    st.sampled_from(",;\t|"),
    st.lists(st.tuples(st.from_regex(r'a[a-z,;|" ]{0,8}z', fullmatch=True), st.integers(0))),
    st.integers(0, 3),
)
def test_what_a_spreadsheet_writes_is_read_back(delimiter, body, titles):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [["A title"]] * titles + [["name", "rows"], *body]
    )
    (line, header), *rows = read(text.getvalue())
    assert (line, header) == (titles + 1, ["name", "rows"])
    assert [cells for _, cells in rows] == [[name, str(number)] for name, number in body]


def test_gaps_comments_and_a_repeated_header_are_left_out_and_lines_keep_their_numbers():
    assert read("rows;dim\n;\n# later\n1;2\nrows;dim\n#N/A\n")[1:] == [
        (4, ["1", "2"]),
        (6, ["#N/A"]),
    ]


def test_a_thousands_mark_that_splits_a_cell_is_refused():
    with pytest.raises(UsageError, match="line 2 has more cells"):
        read("rows,dim\n1,000,64\n")


@pytest.mark.parametrize(
    "cell", ["2500000", "2,500,000", "2.500.000", "2 500 000", "2.5e6", "2.5M"]
)
def test_counts_are_read_as_people_write_them(cell):
    assert sheets.count(cell) == 2_500_000


@pytest.mark.parametrize("cell", ["1.000", "1,5", "2.5", "", "#N/A"])
def test_a_count_that_could_be_misread_is_refused(cell):
    with pytest.raises(UsageError):
        sheets.count(cell)
