"""Following the ranks of one launch, and naming the one at fault when it goes wrong."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rackbook.errors import Error
from rackbook.launch import processes
from rackbook.launch.processes import Process
from rackbook.launch.rank.protocol import HEARTBEAT_S, START_UP_S, Decoder
from rackbook.prose import listing
from rackbook.record.folder import Folder

_SILENT_S = 3 * HEARTBEAT_S
_SETTLE_S = 0.5  # one failure causes others, and their reports arrive in any order
_EXIT_S = 15


class RankError(Error):
    """A launch failed. `subjects` has the ranks and nodes at fault, if they are known.

    `lost` has the nodes that died or stopped responding, and not only one of their ranks.
    """

    def __init__(
        self, message: str, subjects: Sequence[object] = (), lost: Iterable[str] = ()
    ) -> None:
        super().__init__(message)
        self.subjects, self.lost = subjects, list(dict.fromkeys(lost))


@dataclass
class RankState:
    index: int
    host: str
    heard: float | None = None  # the time of its last event
    about: dict[str, Any] | None = None  # given once its imports are done
    variables: dict[str, str] = field(default_factory=dict)
    steps: int = 0
    doing: str = "start-up"
    done: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # an exception that it reported
    failed_at: float = 0  # when it did, by its own clock
    offset: float = math.inf  # from its clock to ours, as its quickest event shows
    death: str | None = None  # how its process ended
    node_failed: bool = False

    def __str__(self) -> str:
        return f"rank {self.index} on {self.host}"


@dataclass
class Watch:
    ranks: list[RankState]
    folder: Folder
    timeout: float
    on_progress: Callable[[str, float], None]
    on_ready: Callable[[list[RankState]], None]
    losses: Callable[[str], Iterable[tuple[int | str, str]]]  # see `Launcher.losses`

    def __post_init__(self) -> None:
        self._decoder = Decoder()
        self._progressed = time.monotonic()
        self._starting = len(self.ranks)
        self._broken: float | None = None  # since when
        self._said = ""  # the last line from the launcher itself

    def follow(self, started: Mapping[Process, int | None]) -> None:
        """Return when every rank is done. `started` is the result of `Launcher.start`."""
        try:
            for rank in started.values():
                if rank is not None:  # a local process owes its first heartbeat at once
                    self.ranks[rank].heard = time.monotonic()
            checked = 0.0
            for batch in processes.lines(started):
                for line in batch:
                    self._hear(line)
                if not batch or time.monotonic() - checked > 0.2:
                    if self._is_over(started):
                        return
                    checked = time.monotonic()
        finally:
            processes.stop(started)

    def _hear(self, line: str) -> None:
        decoded = self._decoder.feed(line)
        if decoded is None or decoded[0] >= len(self.ranks):
            self._hear_launcher(line)
            return
        rank, event = self.ranks[decoded[0]], decoded[1]
        rank.heard = time.monotonic()
        rank.offset = min(rank.offset, rank.heard - event.get("at", -math.inf))
        match event.get("kind"):
            case "ready":
                rank.about, rank.variables = event["about"], event["variables"]
                rank.doing = "its work"
                self._starting -= 1
                if not self._starting:
                    self.on_ready(self.ranks)
            case "progress":
                rank.steps += 1
                rank.doing = event.get("doing", rank.doing)
                if rank.index == 0 and event.get("done") is not None:
                    self.on_progress(rank.doing, event["done"])
            case "done":
                rank.done = event
            case "unnumbered":
                raise Error(
                    f"{len(self.ranks)} ranks were started, but one sees a total of "
                    f"{event['world_size']}, so the variables that number them did not reach it. "
                    "The usual cause is a `prefix` or `python` that clears the environment, such "
                    "as `apptainer exec --cleanenv` or `env -i`. Remove that option."
                )
            case "error":
                rank.error, rank.failed_at = event["message"], event["at"]
            case _:
                return
        self._progressed = rank.heard

    def _hear_launcher(self, line: str) -> None:
        with suppress(OSError), self.folder.launcher_log.open("a") as log:
            print(line, file=log)
        losses = dict(self.losses(line))
        for rank in self.ranks if losses else ():
            if rank.host in losses:
                rank.death, rank.node_failed = losses[rank.host], True
            rank.death = rank.death or losses.get(rank.index)
        if line.strip() and not losses:
            self._said = line.strip()[:300]

    def _is_over(self, started: Mapping[Process, int | None]) -> bool:
        now = time.monotonic()
        ended = {process: at for process, at in started.items() if process.poll() is not None}
        for process, index in ended.items():
            if index is not None:
                self.ranks[index].death = processes.describe_exit(process.returncode)
        working = [rank for rank in self.ranks if not rank.done]
        if not working:
            return len(ended) == len(started) or now - self._progressed > _EXIT_S
        if None in ended.values() or any(rank.error or rank.death for rank in working):
            self._broken = self._broken or now
            # The others notice a dead node long before the scheduler does. Wait to hear from each.
            unheard = [
                rank
                for rank in working
                if rank.about
                and not (rank.error or rank.death)
                and (rank.heard or 0) < self._broken
            ]
            known = any(rank.death and not rank.error for rank in working) or None in ended.values()
            if now - self._broken > (_SILENT_S if unheard and not known else _SETTLE_S):
                for rank in () if known else unheard:
                    rank.death = "stopped responding (its node may have failed)"
                raise self._failure(working)
        else:
            self._broken = None  # its last event was still in the pipe when it exited
            if now - self._progressed > self.timeout:
                self._check_for_hang(working, now)
        return False

    def _failure(self, working: list[RankState]) -> RankError:
        lost = [rank for rank in working if rank.node_failed]
        # A rank that died without an error is the cause. Its peers only report losing it.
        mute = [rank for rank in working if rank.death and not rank.error]
        failed = [rank for rank in working if rank.error]
        failed.sort(key=lambda rank: rank.failed_at + rank.offset)
        if not (culprits := lost or mute or failed):
            log = self.folder.launcher_log
            return RankError(
                f"the launcher exited before the ranks finished: {self._said}. See {log}"
            )
        rank = culprits[0]
        log = self.folder.rank_log(rank.index)
        if rank.error and not lost:
            text = f"{rank} failed during {rank.doing}: {rank.error.rstrip('.')}."
        else:
            text = f"{rank} {rank.death} during {rank.doing}."
            if rank.about is None and (words := self._said or processes.last_line(log)):
                text += f" Last output: {words}"
        log = log if log.exists() else self.folder.launcher_log
        return RankError(
            f"{text} Its log: {log}", [rank.host, rank.index], (it.host for it in lost)
        )

    def _check_for_hang(self, working: list[RankState], now: float) -> None:
        # An import can hold the interpreter, and with it the heartbeat, for a long while.
        patience = max(self.timeout, 5 * _SILENT_S) if self._starting else _SILENT_S
        silence = [(rank, now - rank.heard) for rank in working if rank.heard]
        if culprits := [rank for rank, seconds in silence if seconds > patience]:
            verb = "froze"
        elif self._starting:
            if now - self._progressed < max(START_UP_S, self.timeout):
                return
            culprits, verb = [rank for rank in working if rank.about is None], "hung"
        elif any(seconds > _SILENT_S / 2 for _, seconds in silence):
            return  # a moment more will show whether it is frozen
        else:
            fewest = min(rank.steps for rank in working)
            culprits, verb = [rank for rank in working if rank.steps == fewest], "hung"
        first = culprits[0]
        everyone = len(culprits) == len(self.ranks) > 1
        raise RankError(
            f"{'every rank' if everyone else listing(culprits, 4)} {verb} during {first.doing}: "
            f"no progress for {now - self._progressed:.0f} s. If that step is just slow, raise "
            f"`timeout`. Its log: {self.folder.rank_log(first.index)}",
            [] if everyone else [*dict.fromkeys(r.host for r in culprits), first.index],
            (rank.host for rank in culprits if verb == "froze" and not everyone),
        )
