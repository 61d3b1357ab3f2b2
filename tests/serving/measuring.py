"""The notebook's measuring cells, without a kernel."""

import re
from typing import NamedTuple

import pandas as pd

import rackbook
from rackbook.serving import Sweep, answer, explain, measure, metrics, summarize
from support import ROOT, SHARED, need

DATA = SHARED / "data" / "serving"
NOTEBOOK = ROOT / "notebooks" / "serving.ipynb"


class Outcome(NamedTuple):
    summary: pd.DataFrame
    launches: pd.DataFrame
    requests: pd.DataFrame
    findings: dict  # the texts of each code
    subjects: dict  # the subjects of each code
    folder: object


def outcome(**parameters):
    small = {"concurrency": 2, "launches": 1, "warmup": 0, "timeout": 60}
    fields = small | parameters
    job = {name: fields.pop(name) for name in ("launches", "timeout")}
    sweep = Sweep(**fields)
    run = rackbook.start("serving", sweep, **job)
    try:
        measured = measure(sweep, run)
        launches = run.save("launches", measured.launches)
        run.save("metrics", metrics(launches))
        run.add(*explain(measured))
        run.answer(answer(measured))
    finally:
        run._close(finished=True)
    findings, subjects = {}, {}
    for finding in rackbook.load(run.folder).findings:
        findings[finding.code] = f"{findings.get(finding.code, '')} {finding.text}".strip()
        subjects.setdefault(finding.code, []).extend(finding.subjects)
    return Outcome(summarize(launches), launches, measured.requests, findings, subjects, run.folder)


def numbers(text):
    return [float(n.replace(",", "")) for n in re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", text)]


def real_data():
    need(DATA.is_dir(), "the real serving files are not beside the checkout")
    return DATA


def need_small_model():
    from rackbook.serving.measuring import small_model

    try:
        small_model.fetch()
    except small_model.UnavailableError as error:
        need(False, str(error))
