"""The status of a run, as its kernel writes it to `result.json`."""

from contextlib import suppress
from dataclasses import dataclass

from rackbook.errors import Error
from rackbook.record.result import Result, Status, load
from rackbook.record.secrets import Secrets

Ending = tuple[Status, str]  # a status other than "passed", and its cause


@dataclass
class RunStatus:
    result: Result
    has_runner: bool  # under `rackbook run`, which writes the final status
    failure: Ending | None = None  # the first one, which later cells cannot undo
    is_stopping: bool = False  # a signal has arrived
    is_closed: bool = False

    def fail(self, status: Status, cause: str) -> None:
        self.failure = self.failure or (status, Secrets(self.result.parameters).hide(cause))
        self.result.end(*self.failure)
        with suppress(Error):  # a full disk must not hide the first cause
            self.save()

    def save(self) -> None:
        if self.is_stopping and self.has_runner:
            # The runner knows why the signal came, and may be killed before it can write again.
            written = load(self.result.folder.path)
            if written.status != "running":
                self.result.end(written.status, written.error)
        self.result.save()
