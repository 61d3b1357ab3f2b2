"""A simulated PyTorch trace of one rank. A step takes 1 ms, and has four kernels of 200 µs."""

import json
import warnings
from pathlib import Path

from rackbook import nsight

START = 5e12


def event(cat, name, ts, dur, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "tid": tid, "args": args}


def training(steps=8, kernels=("a", "b", "c", "d"), time=200, gap=50, launch=5, pause=0, during=()):
    """Each step ends with a `pause` on the host, in which the events named `during` run."""
    events, now = [], START
    for step in range(steps):
        began = now
        for name in kernels:
            number = len(events)
            events.append(
                event("cuda_runtime", "cudaLaunchKernel", now, launch, correlation=number)
            )
            events.append(event("kernel", name, now + 20, time, 7, stream=7, correlation=number))
            now += time + gap
        events += [event(cat, name, now - 2, pause + 1) for cat, name in during]
        now += pause
        events.append(event("user_annotation", f"ProfilerStep#{step}", began, now - began))
    return events


def of(events, cat):
    return [each for each in events if each["cat"] == cat]


def write(events, name="trace.json"):
    Path(name).write_text(json.dumps({"traceEvents": events}))
    return name


def read(events, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*impossible times")
        return nsight.read(write(events), **options)


def findings(job):
    return {finding.code: finding for finding in nsight.explain(job)}
