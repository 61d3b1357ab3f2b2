import threading
from itertools import zip_longest

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.errors import Error
from rackbook.launch import samples
from rackbook.launch.rank.protocol import Decoder, encode
from rackbook.record.folder import Folder
from rackbook.record.secrets import Secrets


@given(st.lists(st.tuples(st.text(), st.integers(0, 500)), min_size=1, max_size=4))
def test_long_events_of_many_ranks_survive_being_interleaved(texts):
    events = {rank: {"text": text * times} for rank, (text, times) in enumerate(texts)}
    turns = zip_longest(*(encode(rank, event) for rank, event in events.items()))
    lines = [line for turn in turns for line in turn if line]
    assert max(map(len, lines)) < 1024
    decoder = Decoder()
    decoded = [decoder.feed(line.decode().removesuffix("\n")) for line in lines]
    assert {rank: event for rank, event in decoded if event} == events


def test_the_final_read_waits_for_a_file_system_that_lags(tmp_path, monkeypatch):
    path = tmp_path / "0-0.jsonl"
    path.write_text("{}\n")
    threading.Timer(0.3, path.write_text, ["{}\n{}\n"]).start()
    samples.wait_for({path: 2})
    assert path.read_text().count("\n") == 2
    monkeypatch.setattr("rackbook.record.folder._LAG_S", 0)
    with pytest.raises(Error, match="file system that every node shares"):
        samples.wait_for({path: 3})


def test_half_a_line_and_mixed_types_cost_no_other_sample(tmp_path):
    folder = Folder(tmp_path)
    (folder.samples / "samples").mkdir(parents=True)
    lines = '{"launch": 0, "v": 1, "t": NaN}\n{"launch": 0, "v": "x"}\n{"launch": 0, "v'
    (folder.samples / "samples" / "0-0.jsonl").write_text(lines)
    assert list(samples.keep(folder, "samples", [], Secrets({}))["v"]) == ["1", "x"]
