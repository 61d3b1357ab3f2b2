"""`rackbook run` on an empty notebook, report included, against papermill and then nbconvert.

Target: faster.
"""

import sys
import tempfile
from functools import partial
from statistics import median

import nbformat

from measuring import RACKBOOK, cost, interleaved

with tempfile.TemporaryDirectory() as folder:
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    cells = [nbformat.v4.new_code_cell("pass")]
    empty = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(empty, f"{folder}/empty.ipynb")
    papermill = [sys.executable, "-m", "papermill", "empty.ipynb", "out.ipynb"]
    nbconvert = [sys.executable, "-m", "jupyter", "nbconvert", "--to", "html", "out.ipynb"]
    contenders = {
        "rackbook": partial(cost, [*RACKBOOK, "run", "empty.ipynb"], cwd=folder),
        "papermill, nbconvert": partial(cost, papermill, nbconvert, cwd=folder),
    }
    results = interleaved(contenders, rounds=5)

ours, theirs = (median(one.seconds for one in costs) for costs in results.values())
print(f"rackbook {ours:.2f} s; papermill and nbconvert {theirs:.2f} s; ratio {ours / theirs:.2f}")
