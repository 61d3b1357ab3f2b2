"""Simulated GPUs, for the tests, the benchmark and the picture of node_health."""

from pathlib import Path

import nbformat
import numpy as np
import pandas as pd

from rackbook.node_health.inspection import Snapshot
from rackbook.node_health.observations import Observations

TESTS = Path(__file__).resolve().parent
H100 = "NVIDIA H100 80GB HBM3"
HEALTHY = {"model": H100, "utilization": 100, "power_limit_w": 700, "default_power_limit_w": 700}
HEALTHY |= {"pcie_gen": 5, "max_pcie_gen": 5, "pcie_width": 16, "max_pcie_width": 16}
HEALTHY |= {"ecc_uncorrected": 0, "remapped_rows": 0, "reset_required": 0, "hw_slowdown": 0}
HEALTHY |= {"temperature_c": 68, "clock_mhz": 1500, "vbios": "96.00.99.00.01"}


def bus_id(device):
    return f"00000000:{0x19 + 0x11 * device:02X}:00.0"


def rounds_of(speeds, *, retest=False, rounds=8, noise=0.003, seed=0, seconds=240):
    """One pass. `speeds` has each GPU's fraction of the healthy speed, or one per GPU and round."""
    draw = np.random.default_rng([seed, retest])
    shape = (len(speeds), rounds)
    factors = np.broadcast_to(np.reshape(speeds, (len(speeds), -1)), shape).ravel()
    rank, number = np.indices(shape).reshape(2, -1)
    table = pd.DataFrame({"rank": rank, "round": number, "retest": retest, "model": H100})
    return table.assign(
        gemm_tflop_s=660 * factors * draw.normal(1, noise, len(rank)),
        memory_gb_s=2900 * draw.normal(1, 0.003, len(rank)),
        host_to_device_gb_s=draw.normal(52, 1, len(speeds)).repeat(rounds),
        device_to_host_gb_s=draw.normal(52, 1, len(speeds)).repeat(rounds),
        elapsed_s=(number + 1) * seconds / rounds,
        round_s=seconds / rounds,
    )


def simulate(test, retest=None, *, per_node=8, readings=None, edit=None, model=H100, **options):
    """Observe GPUs with these speeds. `readings` maps a rank to what nvidia-smi says differently.

    `edit` changes the samples in place.
    """
    places = [(f"node{rank // per_node + 1}", rank % per_node) for rank in range(len(test))]
    devices = pd.DataFrame(places, columns=["host", "device"]).rename_axis("rank").reset_index()
    devices = devices.assign(kind="device", model=model, build="torch")
    devices["bus_id"] = devices["device"].map(bus_id)
    passes = [rounds_of(test, **options)]
    if retest is not None:
        passes.append(rounds_of(retest, retest=True, **options | {"seconds": 20}))
    rounds = pd.concat(passes).assign(kind="round", launch=0, wrong=0, digest="a", complete=True)
    samples = pd.concat([devices, rounds], ignore_index=True)
    if edit:
        edit(samples)
    snapshots = {host: Snapshot(host, "load") for host, _ in places}
    for rank, (host, device) in enumerate(places):
        own = {"device": device, "bus_id": bus_id(device), **(readings or {}).get(rank, {})}
        snapshots[host].gpus.append(HEALTHY | own)
    return Observations(list(snapshots.values()), samples)


def example(nodes):
    """A cluster where one GPU has a low power limit, and one overheats."""
    speeds = np.random.default_rng(1).normal(1, 0.012, (8 * nodes, 1)).repeat(24, axis=1)
    speeds *= np.linspace(1.01, 0.99, 24)
    speeds[21] *= 0.85
    speeds[48] *= np.linspace(1, 0.78, 24).clip(0.86)
    readings = {21: {"power_limit_w": 500}, 48: {"temperature_c": 87, "sw_thermal": 1}}
    return simulate(speeds, speeds[:, -1], readings=readings, rounds=24)


def write_simulated_notebook(path, seen):
    """Write the shipped notebook, with the expression `seen` in place of the measurement."""
    notebook = nbformat.read(TESTS.parent / "notebooks/node_health.ipynb", 4)
    for cell in notebook.cells:
        if "measure(check, run)" in cell.source:
            imports = f"import sys\nsys.path.append({str(TESTS)!r})\nfrom simulated_gpus import *\n"
            cell.source = imports + cell.source.replace("measure(check, run)", seen)
        cell.source = cell.source.replace("{run.hardware}", "simulated GPUs")
    nbformat.write(notebook, path)
