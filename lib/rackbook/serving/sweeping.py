"""The sweep itself: each launch, each deployment, each load."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from rackbook.launch.job import Job
from rackbook.launch.rank import hardware
from rackbook.notebook.progress import Progress
from rackbook.record.findings import Finding
from rackbook.serving import points, preflight, prompts
from rackbook.serving.endpoint import Endpoint
from rackbook.serving.pool import Clients, Row
from rackbook.serving.spec import KEY_VARIABLE, Load, Sweep
from rackbook.serving.tokens import count_tokens, load_tokenizer

# One process reads about 20,000 tokens a second. These leave it most of that to spare.
_USERS_A_CLIENT, _TOKENS_A_CLIENT = 64, 6_000
# Users who start at one instant queue inside the client. Spreading them out leaves the server
# idle for a moment, so that may take only a small share of the point.
_GAP_S, _RAMP_SHARE = 0.002, 0.02


class Sweeper:
    """Holds what has been measured, so that a sweep that breaks off loses none of it."""

    def __init__(self, sweep: Sweep, job: Job, save: Callable[[], object]) -> None:
        self.points: list[Row] = []
        self.findings: list[Finding] = []
        self._sweep, self._job, self._save = sweep, job, save
        self._requests = [points.request_table([])]
        self._tokenizer = None
        self._latency_s: dict[str, float] = {}  # the shortest seen, of each deployment

    def requests(self) -> pd.DataFrame:
        return pd.concat(self._requests, ignore_index=True)

    def run(self, endpoints: Sequence[Endpoint], progress: Progress) -> None:
        """Deployments take turns within each launch, so that a drift touches them all alike."""
        sweep, job = self._sweep, self._job
        if sweep.prompts:
            prompts.read(Path(sweep.prompts))
        if sweep.tokenizer:
            self._tokenizer = load_tokenizer(sweep.tokenizer)
        loads = {endpoint.name: sweep.loads() for endpoint in endpoints}
        for launch in range(job.launches):
            with Clients(self._processes(), job.timeout) as clients:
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
        wanted = math.ceil((users or 0) / _USERS_A_CLIENT + tokens / _TOKENS_A_CLIENT)
        return self._sweep.clients or max(1, min(wanted, len(hardware.cpus()) - 1, 32))

    def _prompts(self) -> prompts.Prompts:
        sweep = self._sweep
        lengths = (sweep.input_tokens, sweep.output_tokens, sweep.shared_prefix)
        return prompts.Prompts(secrets.token_hex(8), *lengths, sweep.prompts, self._job.seed)

    def _check(self, endpoint: Endpoint, clients: Clients) -> Endpoint:
        endpoint = replace(endpoint, refused=[] if self._sweep.ignore_eos else preflight.FORCING)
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
        point = key | load._asdict() | {"model": endpoint.model, "tool": "rackbook"}
        point |= {"source": endpoint.base, "complete": False}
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
                point |= points.figures(requests)
                point |= points.goodput(requests, sweep.max_ttft_ms, sweep.max_itl_ms)
                self.points.append(point)
                self._requests.append(requests)
                self._save()
        return point
