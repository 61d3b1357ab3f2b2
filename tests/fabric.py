"""A simulated network, for the tests, the benchmark and the picture of node_pairs."""

import random
from pathlib import Path

import nbformat
import pandas as pd

from rackbook.node_pairs.analysis import Verdicts
from rackbook.node_pairs.diagnosis import Sample, shared_domain
from rackbook.node_pairs.schedule import Schedule, fabrics

TESTS = Path(__file__).resolve().parent


def names(count):
    return [f"node{number}" for number in range(1, count + 1)]


def simulate(count, share=lambda *_: 1, *, mode="all", rails=1, noise=0.01, seed=0, rack=0):
    """Survey `count` nodes. A link reaches `share(a, b, rail, alone)` of 50 GB/s. 0 is a hang.

    If `rack` is given, so many nodes share an NVLink domain, whose links reach 700 GB/s.
    """
    draw, rows = random.Random(seed), []
    domains = {it: f"node{at - at % rack + 1}" for at, it in enumerate(names(count)) if rack}

    def measure(pairs, alone):
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
        number, samples = rows[-1]["round"] + 1 if rows else 1, []
        for a, b in pairs:
            domain = shared_domain((a, b), domains)
            for rail in range(rails):
                rate = (700 if domain else 50) * share(a, b, rail, alone) * max(
                    0.01, draw.gauss(1, noise)
                ) or None
                samples.append(Sample((a, b), rail, rate, alone))
                row = {"round": number, "alone": alone, "node_a": a, "node_b": b, "rail": rail}
                rates = dict.fromkeys(["busbw_gb_s", "a_to_b_gb_s", "b_to_a_gb_s"], rate)
                rows.append(
                    row | rates | {"error": None if rate else "it hung", "nvlink_domain": domain}
                )
        return samples

    for can_pair in fabrics(domains):
        Schedule(names(count), 0.1, seed, can_pair).follow(mode, measure)
    return Verdicts(pd.DataFrame(rows), 0.1, "simulated nodes, not real hardware")


def write_simulated_notebook(path, simulation):
    """Copy the notebook, with `measure` replaced by the expression `simulation`."""
    notebook = nbformat.read(TESTS.parent / "notebooks/node_pairs.ipynb", as_version=4)
    (imports,) = (cell for cell in notebook.cells if cell.id == "imports")
    imports.source += f"""
import sys
sys.path.append({str(TESTS)!r})
from fabric import Verdicts, boundary, names, simulate, slow_nodes

def measure(survey, run):
    verdicts = {simulation}
    run.environment["imported"] = f"{{len(verdicts.nodes):,}} {{verdicts.source}}"
    return verdicts
"""
    nbformat.write(notebook, path)


def slow_nodes(nodes, share=0.5):
    return lambda a, b, *_: share if a in nodes or b in nodes else 1


def boundary(behind):
    return lambda a, b, *_: 0.5 if (a in behind) != (b in behind) else 1
