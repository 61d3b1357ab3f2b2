"""Planning a run again, from nothing but its folder."""

import json
import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from rackbook.change.differences import Difference, between
from rackbook.errors import UsageError
from rackbook.launch import site
from rackbook.launch.rank import hardware
from rackbook.record import provenance
from rackbook.record.folder import RunFolder, safe_name
from rackbook.record.result import Result, read_notebook
from rackbook.record.secrets import HIDDEN
from rackbook.suite import catalog
from rackbook.suite.plan import Plan
from rackbook.suite.points import Point, recheck


def replan(earlier: Plan, run: RunFolder) -> Plan:
    """The same plan for a new folder. This process takes on its directory and its settings."""
    if run.path.resolve() == earlier.run.path.resolve():
        raise UsageError("a rerun goes into a folder of its own. Choose another --out.")
    sources: dict[Path, str] = {}
    copies: dict[str, Path] = {}
    points = []
    for point in earlier.points:
        if not point.notebook:  # made by JupyterLab or plain papermill
            (result,) = earlier.results(point)
            shipped = catalog.FOLDER / f"{safe_name(result.notebook)}.ipynb"
            source = result.folder.notebook if result.folder.notebook.exists() else shipped
            declared = catalog.read(source).parameters if source.exists() else {}
            given = [name for name in result.parameters if name in declared]
            point = Point(point.name, str(shipped), result.parameters, given)
        name = Path(point.notebook).name
        copy = copies.setdefault(
            point.notebook, run.sources.resolve() / str(len(copies) + 1) / name
        )
        sources[copy] = sources.get(copy) or _source(earlier, point)
        points.append(replace(point, notebook=str(copy)))
    cwd = earlier.cwd if os.path.isdir(earlier.cwd) else str(Path.cwd())  # noqa: PTH112
    plan = replace(
        earlier, run=RunFolder(run.path.resolve()), points=points, jobs=[], cwd=cwd, sources=sources
    )
    plan.refuse_secrets()
    if HIDDEN in str(plan.site):
        raise UsageError("a secret in the run's settings was not saved. Use `rackbook run`.")
    os.chdir(cwd)
    if plan.site:
        os.environ[site.VARIABLE] = str(plan.run.plan)
    for point in points:
        recheck(catalog.read(Path(point.notebook), sources[Path(point.notebook)]), point)
    return plan


def _source(plan: Plan, point: Point) -> str:
    """The notebook as it ran, without what running added to it."""
    alike = (other for other in plan.points if other.notebook == point.notebook)
    folders = (result.folder for result in plan.results(*alike))
    ran = (path for folder in folders for path in (folder.notebook, folder.launch(0).notebook))
    if not (path := next(filter(Path.is_file, (*ran, Path(point.notebook))), None)):
        raise UsageError(f"{plan.run.path} has no notebook for {point.name}. Use `rackbook run`.")
    notebook = read_notebook(path)
    notebook.metadata.pop("papermill", None)
    cells = [c for c in notebook.cells if "injected-parameters" not in c.metadata.get("tags", [])]
    for cell in cells:
        cell.metadata.pop("papermill", None)
        cell.update({"outputs": [], "execution_count": None} if cell.cell_type == "code" else {})
        if HIDDEN in cell.source:
            raise UsageError(f"a secret was removed from {path}. Use rackbook run on the original.")
    return json.dumps(notebook | {"cells": cells}, indent=1)


def drift(earlier: Plan) -> list[Difference]:
    """What has changed since the earlier run, as far as this machine can tell."""
    results = earlier.results(*earlier.points)
    return list(dict.fromkeys(found for result in results for found in _drift(result, earlier)))


def _drift(result: Result, plan: Plan) -> Iterator[Difference]:
    then, now = result.environment, provenance.driver()
    versions = {name: then.get("versions", {}).get(name) for name in now["versions"]}
    elsewhere = (
        result.parameters.get("python"),
        *map(plan.site.get, ("python", "container", "prefix")),
    )
    if any(elsewhere):  # the recorded Python is then the ranks'
        versions["python"] = platform.python_version()
    elif torch := then.get("versions", {}).get("torch"):
        installed = next(iter(metadata.distributions(name="torch")), None)
        versions["torch"] = torch.partition("+")[0]
        now["versions"]["torch"] = installed and installed.version.partition("+")[0]
    yield from between("version", versions, now["versions"])
    yield from between("variable", then.get("shell", now["shell"]), now["shell"])
    if then.get("launcher") == "local" and "nodes" in then:
        node = then["nodes"][0] | {"driver": then["nodes"][0]["versions"]["driver"]}
        here = {"host": now["host"], "cpu": hardware.cpu_name(), "cores": len(hardware.cpus())}
        here["driver"] = hardware.driver_version()
        yield from between("hardware", {name: node[name] for name in here}, here)
