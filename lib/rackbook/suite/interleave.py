"""An A/B test: the points of a sweep alternate launches, so that drift affects all equally."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pandas as pd

from rackbook.notebook.progress import say
from rackbook.record import tables
from rackbook.record.folder import RunFolder
from rackbook.record.result import Result, now
from rackbook.record.secrets import Secrets
from rackbook.suite.execute import begin, conclude, execute
from rackbook.suite.interrupts import Interrupts
from rackbook.suite.points import Point


def take_turns(
    run: RunFolder,
    points: Sequence[Point],
    interrupts: Interrupts,
    index: Callable[[], object],
    mark: dict[str, str] | None = None,
) -> Iterator[Result]:
    """Run one notebook's points, and give their merged results. One that fails drops out.

    `mark` is added to the environment of each result, to show that the results belong together.
    """
    mark = mark or {"interleaved": now()}
    merged = {point.name: begin(point, run.notebook(point.name)) for point in points}
    parts: dict[str, list[Result]] = {point.name: [] for point in points}
    for point, launch in _turns(points):
        own = parts[point.name]
        if interrupts.cause or (own and own[-1].status != "passed"):
            continue
        say(f"Running {point.name}, launch {launch + 1} of {point.parameters['launches']}")
        once = point.with_values(launches=1)
        own.append(execute(once, merged[point.name].folder.launch(launch), interrupts, index))
        _merge(merged[point.name], own, mark)
    for point in points:
        own, folder = parts[point.name], merged[point.name].folder
        if own and (own[-1].status != "passed" or len(own) == point.parameters["launches"]):
            yield conclude(folder, own[-1].status, own[-1].error)
        else:
            yield conclude(folder, interrupts.status, interrupts.cause)


def _turns(points: Sequence[Point]) -> Iterator[tuple[Point, int]]:
    """A B, B A, A B: a steady drift then favours nobody."""
    for launch in range(max(point.parameters["launches"] for point in points)):
        for point in points[:: -1 if launch % 2 else 1]:
            if launch < point.parameters["launches"]:
                yield point, launch


def _merge(merged: Result, parts: list[Result], mark: dict[str, str]) -> None:
    """Bring a point's own folder up to date, so that a kill loses nothing."""
    merged.environment |= parts[-1].environment | mark
    known = {(found.code, str(found.subjects)) for found in merged.findings}
    merged.add(
        *(
            found
            if found.level == "info"
            else replace(found, text=f"Launch {len(parts)}: {found.text}")
            for found in parts[-1].findings
            # The notes of one launch describe its results, which the merged metrics replace.
            if (found.level != "info" or found.code.startswith("noise-"))
            and (found.code, str(found.subjects)) not in known
        )
    )
    merged.save()
    metrics = [
        part.tables["metrics"].assign(launch=launch)
        for launch, part in enumerate(parts)
        if part.has_metrics
    ]
    if metrics:
        tables.save(merged.folder, "metrics", pd.concat(metrics), Secrets(merged.parameters))
