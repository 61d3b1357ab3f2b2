"""Compare the overhead of the serving notebook and aiperf, on a mock server at concurrency 128.

    python benchmarks/serving_client.py PATH/TO/aiperf [ROUNDS]

Both run as complete commands. CPU time covers all of their processes during the middle 60% of the
tokens, which excludes start-up. Memory is the peak sum of their proportional set sizes.
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

import rackbook
from measuring import RACKBOOK, ROOT, interleaved
from rackbook.serving.measuring import small_model

USERS, REQUESTS, INPUT, OUTPUT = 128, 768, 128, 150
TTFT_MS, ITL_MS = 50, 10


def ours(url, out, users, requests, input_tokens, output_tokens):
    values = {"url": url, "concurrency": users, "requests": requests, "launches": 1}
    values |= {"input_tokens": input_tokens, "output_tokens": output_tokens}
    command = [*RACKBOOK, "run", "serving", "--out", out]
    return command + [word for item in values.items() for word in ("-p", "{}={}".format(*item))]


def theirs(aiperf, model, url, out, users, requests, input_tokens, output_tokens):
    options = {"model": model, "tokenizer": small_model.MODEL, "url": url, "artifact-dir": out}
    options |= {"concurrency": users, "request-count": requests, "warmup-request-count": users}
    options |= {"isl": input_tokens, "osl": output_tokens, "endpoint-type": "chat", "ui": "None"}
    flags = ["--streaming", "--no-gpu-telemetry", "--no-server-metrics"]
    return [aiperf, "profile", *flags, *(f"--{name}={value}" for name, value in options.items())]


def results_in(out):
    """Median TTFT, median ITL and tokens per second, as the tool that wrote `out` reports them."""
    if (export := Path(out, "profile_export_aiperf.json")).exists():
        result = json.loads(export.read_text())
        times = [result[name]["p50"] for name in ("time_to_first_token", "inter_token_latency")]
        return [*times, result["output_token_throughput"]["avg"]]
    summary = rackbook.load(Path(out, "serving")).tables["summary"]
    return summary.loc[0, ["ttft_ms_p50", "itl_ms_p50", "output_tokens_per_s"]].tolist()


def watch(command, url):
    """Run a command against the mock, and return its CPU time per token and its memory."""

    def served():
        with urllib.request.urlopen(f"{url}/v1/models") as response:
            return json.load(response)["tokens"]

    before, cpu, samples, whole_mb, sender_mb = served(), {}, [], 0, 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        members, sizes = [process], {}
        with suppress(psutil.Error):
            members += process.children(recursive=True)
        for member in members:
            with suppress(psutil.Error):
                cpu[member.pid] = sum(member.cpu_times()[:2])
        samples.append((served() - before, sum(cpu.values())))
        for member in members:
            with suppress(psutil.Error):
                sends = "rackbook.serving.worker" in member.cmdline()
                sizes[member.pid, sends] = member.memory_full_info().pss / 1e6
        whole_mb = max(whole_mb, sum(sizes.values()))
        sender_mb = max(sender_mb, sum(size for (_, sends), size in sizes.items() if sends))
        time.sleep(1)
    if process.returncode:
        sys.exit(f"this failed: {command}")
    total = served() - before
    first, *_, last = (sample for sample in samples if 0.2 * total < sample[0] < 0.8 * total)
    return (last[1] - first[1]) / (last[0] - first[0]) * 1e6, whole_mb, sender_mb


def main(aiperf, rounds=3):
    small_model.fetch()  # aiperf needs a tokenizer
    script = [sys.executable, ROOT / "tests/serving/mock_server.py"]
    timing = [str(TTFT_MS / 1e3), str(ITL_MS / 1e3)]
    with subprocess.Popen([*script, *timing], stdout=subprocess.PIPE, text=True) as mock:
        url = mock.stdout.readline().strip()

        def once(build, *first):
            with tempfile.TemporaryDirectory() as out:
                costs = watch(build(*first, url, out, USERS, REQUESTS, INPUT, OUTPUT), url)
                return (*costs, *results_in(out))

        try:
            tools = {"rackbook": lambda: once(ours), "aiperf": lambda: once(theirs, aiperf, "mock")}
            results = interleaved(tools, int(rounds))
        finally:
            mock.terminate()
    middle = {name: list(map(median, zip(*rows, strict=True))) for name, rows in results.items()}
    for name, (cpu_us, whole_mb, _, ttft_ms, itl_ms, _) in middle.items():
        print(
            f"{name}: {cpu_us:.0f} µs of CPU per token, {whole_mb:.0f} MB, "
            f"TTFT {ttft_ms - TTFT_MS:+.1f} ms, ITL {itl_ms / ITL_MS - 1:+.2%}"
        )
    (cpu_us, whole_mb, sender_mb, *_), (their_us, their_mb, *_) = middle.values()
    print(f"rackbook ÷ aiperf: CPU {cpu_us / their_us:.2f}, memory {whole_mb / their_mb:.2f}")
    print(f"rackbook's client processes alone: {sender_mb:.0f} MB, {sender_mb / their_mb:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
