"""The loop over launches, deployments and loads."""

import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import pandas as pd

from rackbook.launch.job import Job
from rackbook.launch.rank import hardware
from rackbook.notebook.progress import Progress
from rackbook.record.findings import Finding
from rackbook.record.secrets import Secrets
from rackbook.serving.analysis import points
from rackbook.serving.measuring import preflight
from rackbook.serving.measuring.pool import Clients, Row
from rackbook.serving.measuring.tokens import count_tokens, load_tokenizer
from rackbook.serving.spec import KEY_VARIABLE, Load, Sweep
from rackbook.serving.worker import prompts
from rackbook.serving.worker.endpoint import Endpoint

# One process can read about 20,000 tokens per second. These limits keep it well below that.
_USERS_PER_CLIENT, _TOKENS_PER_CLIENT = 64, 6_000
# Users that start at the same moment queue inside the client, so their starts are staggered. The
# server is partly idle during this ramp-up, so it is limited to a small share of the point's time.
_GAP_S, _RAMP_SHARE = 0.002, 0.02


class Sweeper:
    """Runs a sweep and holds its results, so that they survive a failure or an interrupt."""

    def __init__(self, sweep: Sweep, job: Job, save: Callable[[], object]) -> None:
        self.points: list[Row] = []
        self.findings: list[Finding] = []
        self._sweep, self._job, self._save = sweep, job, save
        self._requests = [points.request_table([])]
        self._tokenizer = None
        self._prompt_file: str | None = None
        self._latency_s: dict[str, float] = {}  # the shortest latency of each deployment

    def requests(self) -> pd.DataFrame:
        return pd.concat(self._requests, ignore_index=True)

    def run(self, endpoints: Sequence[Endpoint], progress: Progress, file: str | None) -> None:
        """Deployments take turns within each launch, so that drift affects them equally."""
        sweep, job, self._prompt_file = self._sweep, self._job, file
        if sweep.tokenizer:
            self._tokenizer = load_tokenizer(sweep.tokenizer)
        loads = {endpoint.name: sweep.loads() for endpoint in endpoints}
        for launch in range(job.launches):
            with closing(Clients(self._processes(), job.timeout)) as clients:
                clients.prepare(self._prompts())
                if not launch:
                    endpoints = [self._check(endpoint, clients) for endpoint in endpoints]
                report = progress.part(launch, job.launches)
                for place, endpoint in enumerate(endpoints):
                    ahead = loads[endpoint.name]
                    for step, load in enumerate(ahead):
                        doing = f"{endpoint.name} at {points.load_label(*load)}"

                        def advance(done: float) -> None:
                            report(doing, (place + (step + done) / len(ahead)) / len(endpoints))  # noqa: B023

                        point = self._point(clients, endpoint, load, launch, advance)
                        if 2 * point["errors"] > point["requests"]:
                            loads[endpoint.name] = ahead[:step]
                            break
            if not any(loads.values()):
                break

    def _processes(self) -> int:
        users, rate = self._sweep.loads()[-1]
        tokens = (rate or 0) * self._sweep.output_tokens
        wanted = math.ceil((users or 0) / _USERS_PER_CLIENT + tokens / _TOKENS_PER_CLIENT)
        return self._sweep.clients or max(1, min(wanted, len(hardware.cpus()) - 1, 32))

    def _prompts(self) -> prompts.Prompts:
        sweep = self._sweep
        lengths = (sweep.input_tokens, sweep.output_tokens, sweep.shared_prefix)
        return prompts.Prompts(secrets.token_hex(8), *lengths, self._prompt_file, self._job.seed)

    def _check(self, endpoint: Endpoint, clients: Clients) -> Endpoint:
        refused = [] if self._sweep.ignore_eos else preflight.LENGTH_FIELDS
        endpoint = replace(endpoint, refused=refused)
        variable = self._sweep.api_key_env or KEY_VARIABLE
        endpoint, latency_s, findings = preflight.check(
            endpoint, clients, self._prompts(), variable
        )
        self._latency_s[endpoint.name] = latency_s
        self.findings += findings
        return endpoint

    def _point(
        self,
        clients: Clients,
        endpoint: Endpoint,
        load: Load,
        launch: int,
        advance: Callable[[float], None],
    ) -> Row:
        sweep, fresh = self._sweep, self._prompts()
        warmup, measured = load.requests_in(sweep.warmup), sweep.measured(load)
        warm: list[Row] = []
        rows: list[Row] = []

        def send(numbers: range, into: list[Row]) -> Row:
            def take(new: list[Row]) -> None:
                into.extend(new)
                advance((len(warm) + len(rows)) / (warmup + measured))

            users = load.concurrency or 1
            seconds = self._latency_s[endpoint.name] * len(numbers) / users
            gap = min(_GAP_S, _RAMP_SHARE * seconds / users)
            seed = f"{self._job.seed} {launch} {load} {numbers}"
            return clients.run(endpoint, fresh, load, numbers, take, gap=gap, seed=seed)

        key = {"deployment": endpoint.name, "load": points.load_label(*load), "launch": launch}
        point: Row = key | load._asdict() | {"model": endpoint.model, "tool": "rackbook"}
        # The URL's path may hold a token, and a cell may display this table before it is saved.
        point |= {"source": Secrets({"url": endpoint.base}).hide(endpoint.base), "complete": False}
        if not sweep.prompts:
            point |= {
                "asked_input_tokens": sweep.input_tokens,
                "shared_prefix": sweep.shared_prefix,
            }
        try:
            if warmup:
                send(range(-warmup, 0), warm)
                if times := [row["latency_ms"] / 1e3 for row in warm if "latency_ms" in row]:
                    self._latency_s[endpoint.name] = min(times)
            point |= send(range(measured), rows) | {"complete": True}
        finally:
            if rows:
                count_tokens(rows, fresh, self._tokenizer)
                requests = points.request_table([key | row for row in rows])
                point |= points.statistics(requests)
                point |= points.admission(rows, point.pop("refused_at", []))
                point |= points.goodput(requests, sweep.max_ttft_ms, sweep.max_itl_ms)
                self.points.append(point)
                self._requests.append(requests)
                self._save()
        return point
