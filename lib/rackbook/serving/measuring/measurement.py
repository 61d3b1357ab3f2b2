"""`measure`, which joins the endpoints that it measures with the results that it reads."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pandas as pd

from rackbook.errors import UsageError
from rackbook.launch.job import Job
from rackbook.notebook.progress import Progress
from rackbook.prose import listing, suggest
from rackbook.record.findings import Finding
from rackbook.record.folder import Folder
from rackbook.record.shared_findings import measured_on_cpu
from rackbook.run import Run
from rackbook.serving.analysis import points
from rackbook.serving.analysis.points import TEMPLATE_TOKENS, Measurement
from rackbook.serving.measuring import small_model
from rackbook.serving.measuring.sweeper import Sweeper
from rackbook.serving.prompt_file import plain_copy
from rackbook.serving.readers.results import import_results
from rackbook.serving.spec import Sweep
from rackbook.serving.worker.endpoint import Endpoint, locate

_SMALL_MODEL_TOKENS = 1_000_000  # more would keep it busy for hours


def measure(sweep: Sweep, run: Run) -> Measurement:
    """Measure each `url` of the sweep, and read its `results`. With neither, measure a small model.

    Saves the tables `requests` and `launches` after each load, and returns a Measurement with:

    launches: one row per deployment, load and launch. The main columns are `output_tokens_per_s`,
        `tokens_per_s_per_gpu`, `tokens_per_s_per_user`, `ttft_ms_p50`, `itl_ms_p50` (also `_mean`,
        `_p90` and `_p99`), `meets_limits`, `errors`, and `fault` (why the row is invalid, if so).
    requests: one row per request that was sent, with its times, token counts and `error`.
    findings: notes on how the results were obtained. `explain` includes them.
    """
    endpoints = _endpoints(sweep)
    earlier, findings = points.table([]), list[Finding]()
    if sweep.results:
        earlier, findings = import_results(sweep, [endpoint.name for endpoint in endpoints])
    gpus = _gpus(sweep, [*(endpoint.name for endpoint in endpoints), *earlier["deployment"]])
    job = run.job

    def save() -> None:  # after each point, so that a killed run can still be read
        run.save("requests", sweeper.requests())
        run.save("launches", _launches(sweeper, earlier, gpus, sweep))

    sweeper = Sweeper(sweep, job, save)
    if endpoints or not sweep.results:
        if not endpoints:
            _need_small_model(sweep, job, run)
        with run.measuring() as progress, ExitStack() as stack:
            if not endpoints:
                endpoints = [_start_small_model(sweep, job, run, progress, stack)]
                gpus = {endpoints[0].name: 1} if run.environment["device"] == "cuda" else {}
            prompts = sweep.prompts and stack.enter_context(plain_copy(Path(sweep.prompts)))
            sweeper.run(endpoints, progress, prompts)
        if not sweeper.points and earlier.empty:
            run.raise_if_failed()
        if job.launcher not in ("auto", "local"):
            text = (
                "`launcher` has no effect here: the client runs on the same machine as the "
                "notebook. To run both on a compute node, use `rackbook run --slurm`."
            )
            findings.append(Finding("info", "client-here", text))
    run.environment["imported"] = _origin(endpoints, earlier)

    launches = _launches(sweeper, earlier, gpus, sweep)
    run.environment["conditions"] = {"source": listing(sorted(launches["tool"].dropna().unique()))}
    return Measurement(launches, sweeper.requests(), findings + sweeper.findings)


def _launches(
    sweeper: Sweeper, earlier: pd.DataFrame, gpus: dict[str, int], sweep: Sweep
) -> pd.DataFrame:
    launches = pd.concat([points.table(sweeper.points), earlier], ignore_index=True)
    given = launches["deployment"].map(gpus).astype("Int64")
    launches["gpus"] = given.fillna(launches["gpus"])
    if isinstance(sweep.gpus, int) and (sweep.url or sweep.results):
        launches["gpus"] = launches["gpus"].fillna(sweep.gpus)
    return points.derive(launches, sweep.max_ttft_ms, sweep.max_itl_ms)


def _endpoints(sweep: Sweep) -> list[Endpoint]:
    key = os.environ.get(sweep.api_key_env or "", "")
    found = [
        locate(url, sweep.api, sweep.headers or {}, sweep.body or {}, key)
        for url in sweep.url or ()
    ]
    names = [endpoint.name for endpoint in found]
    if len(set(names)) < len(names):
        raise UsageError("url: two deployments have the same host. Name them: one=URL,other=URL.")
    return [replace(endpoint, model=sweep.model) for endpoint in found]


def _gpus(sweep: Sweep, names: list[str]) -> dict[str, int]:
    named = sweep.gpus if isinstance(sweep.gpus, dict) else {}
    if unknown := [name for name in named if name not in names]:
        raise UsageError(
            f"gpus: no deployment is called {unknown[0]!r}. {suggest(unknown[0], names)}"
        )
    return named


def _need_small_model(sweep: Sweep, job: Job, run: Run) -> None:
    requests = sum(sweep.measured(load) + load.requests_in(sweep.warmup) for load in sweep.loads())
    tokens = job.launches * requests * (sweep.input_tokens + sweep.output_tokens)
    if tokens > _SMALL_MODEL_TOKENS:
        run.skip(f"a sweep of {tokens:,} tokens is too large for the small model. Set `url`.")
    try:
        small_model.fetch(sweep.model or small_model.MODEL)
    except small_model.UnavailableError as error:
        run.skip(str(error))


def _start_small_model(
    sweep: Sweep, job: Job, run: Run, progress: Progress, stack: ExitStack
) -> Endpoint:
    model = sweep.model or small_model.MODEL
    device = run.environment["device"] = small_model.choose_device(job.device)
    each = sweep.input_tokens + sweep.output_tokens + TEMPLATE_TOKENS
    tokens = _SMALL_MODEL_TOKENS if sweep.prompts else each * (sweep.loads()[-1].concurrency or 16)
    server = small_model.serving(
        small_model.command(model, device, tokens),
        Folder(run.folder).logs / "server.log",
        lambda: progress.update("starting the model server", 0),
    )
    name = f"{model.rstrip('/').rpartition('/')[2]} on {'CPU' if device == 'cpu' else 'one GPU'}"
    if device == "cpu":
        run.add(measured_on_cpu("To measure your own deployment, set `url`."))
    endpoint = locate(stack.enter_context(server), sweep.api, {}, sweep.body or {}, "")
    return replace(endpoint, name=name, model=model)


def _origin(endpoints: list[Endpoint], earlier: pd.DataFrame) -> str:
    parts = [f"Measured {listing(endpoint.name for endpoint in endpoints)}"] if endpoints else []
    if len(earlier):
        parts.append(f"Results read from files of {listing(earlier['tool'].unique())}")
    return " · ".join(parts)
