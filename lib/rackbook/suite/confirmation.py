"""Measuring the winner of a sweep again, because the best of many results is partly luck."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rackbook.errors import Error
from rackbook.notebook.progress import say
from rackbook.record.result import Result
from rackbook.suite.interleave import take_turns
from rackbook.suite.interrupts import Interrupts
from rackbook.suite.plan import Plan
from rackbook.suite.points import Point, enough_launches
from rackbook.suite.ranking import Ranking, confirmation_names, rankings


def confirm_winners(
    plan: Plan, ran: Sequence[Point], interrupts: Interrupts, show: Callable[[Result], None]
) -> None:
    """Interleave each winner with the default, in the sweeps that the points in `ran` belong to."""
    points = {point.name: point for point in plan.points}
    try:
        for ranking in rankings(plan.results(*plan.points)):
            names = {result.folder.path.name for result in ranking.points.values()}
            if interrupts.cause or names.isdisjoint(point.name for point in ran):
                continue
            # A second attempt would give a lucky winner a second chance.
            if ranking.is_tuning and ranking.candidate and not ranking.confirmation:
                say(f"Confirming {ranking.candidate} in new launches")
                pair, mark = list(_pair(ranking, points)), {"confirms": ranking.candidate}
                for result in take_turns(plan.run, pair, interrupts, plan.write_index, mark):
                    show(plan.judge(result))
    except Error as error:  # a damaged table, or a full disk
        say(f"rackbook: {error}")


def _pair(ranking: Ranking, points: dict[str, Point]) -> Iterator[Point]:
    """The default and the winner, as new points."""
    winner = points[ranking.points[str(ranking.candidate)].folder.path.name]
    if ranking.swept_variables:
        env = winner.parameters["env"]
        kept = {name: value for name, value in env.items() if name not in ranking.swept_variables}
        default = winner.with_values(env=kept)
    else:
        default = points[ranking.points[ranking.baseline].folder.path.name]
    launches = enough_launches(winner)
    for name, point in zip(confirmation_names(winner.name), (default, winner), strict=True):
        yield replace(point.with_values(launches=launches), name=name, swept={})
