"""Waiting for the notebook file that belongs to a run."""

import os
from pathlib import Path

import nbformat
import pytest

from rackbook.errors import Error
from rackbook.notebook import saved
from support import write_result


@pytest.fixture
def folder(tmp_path):
    """A run, and its notebook as it was saved after the fifth cell."""
    folder = write_result(tmp_path / "outputs/run/own", {"step": [1]}).folder
    shown = nbformat.v4.new_output("display_data", metadata={"rackbook_folder": str(folder.path)})
    cell = nbformat.v4.new_code_cell("", execution_count=5, outputs=[shown])
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), "own.ipynb")
    Path("damaged.ipynb").write_text("{")
    return folder


def test_a_file_that_lacks_the_last_cell_is_not_used(folder, monkeypatch):
    monkeypatch.setattr(saved.time, "sleep", lambda _: None)
    assert saved.wait_until_saved(folder, 5).name == "own.ipynb"
    with pytest.raises(Error, match="rackbook report"):
        saved.wait_until_saved(folder, 6)


def test_a_save_ends_the_wait_even_if_the_last_cell_is_gone(folder, monkeypatch):
    monkeypatch.setattr(saved.time, "sleep", lambda _: os.utime("own.ipynb", (1, 1)))
    assert saved.wait_until_saved(folder, 6).name == "own.ipynb"
