"""The parts of the worker, on this machine's CPU and disk."""

from pathlib import Path

import pandas as pd
import pytest
import torch

from rackbook.node_health import device_table, explain
from rackbook.node_health.observations import Observations
from rackbook.node_health.worker import load
from rackbook.node_health.worker.storage import measure_folder
from support import need

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_same_seed_gives_the_same_result():
    first, second, other = (load.gemm(CPU, seed) for seed in (1, 1, 2))
    assert first.digest() == second.digest() != other.digest()


def test_one_wrong_element_in_one_call_is_noticed(monkeypatch):
    multiply, faults = torch.mm, [0, 1, 0]

    def faulty(a, b, out=None):
        result = multiply(a, b, out=out)
        result[7, 7] += 0 if out is None else faults.pop()
        return result

    monkeypatch.setattr(torch, "mm", faulty)
    kernel = load.gemm(CPU, 0)
    assert kernel.wrong == 0
    kernel.run()
    kernel.run()
    assert kernel.wrong == 1


def test_storage_leaves_no_file_even_while_it_is_measured(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    listings = []
    result = measure_folder(str(folder), 8 << 20, lambda: listings.append(list(folder.iterdir())))
    if "skipped" in result:
        pytest.skip(result["skipped"])
    assert min(result["write_gb_s"], result["read_gb_s"]) > 0
    assert listings == [[]] * 4


def test_a_folder_in_memory_is_not_checked_and_a_missing_one_is_a_problem():
    need(Path("/dev/shm").is_dir(), "there is no /dev/shm")
    folders = {"a": "/dev/shm", "b": "absent"}
    rows = [{"host": it, **measure_folder(path, 4 << 20, print)} for it, path in folders.items()]
    rows += [{"host": "c", "read_gb_s": 0.2}, {"host": "d", "read_gb_s": 2}]
    seen = Observations([], pd.DataFrame(rows).assign(kind="storage"))
    assert seen.not_checked[["host", "check"]].to_numpy().tolist() == [["a", "storage"]]
    found = [(it.code, it.subjects) for it in explain(seen, device_table(seen))]
    assert found[:2] == [("storage-failed", ["b"]), ("slow-storage", ["c"])]
