"""The small model that the notebook serves on loopback if it is given no URL."""

import http.client
import math
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from rackbook.errors import Error
from rackbook.launch import processes
from rackbook.launch.rank import hardware, probe
from rackbook.notebook.progress import say

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PACKAGES = ("transformers", "fastapi", "uvicorn", "openai", "requests", "torch")
_FILES = ["*.json", "*.txt", "model.safetensors"]
_HUB_S = 10
_START_S = 600
_BLOCK = 32  # tokens in a block of the server's cache


class UnavailableError(Error):
    """The model or its server is not available on this machine."""


def fetch(model: str = MODEL) -> None:
    """Ensure the model is on disk. Only MODEL is downloaded, since others may take 100 GB."""
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise UnavailableError(
            f"the small model's server needs {missing[0]}. Set `url`, or install it: "
            "pip install 'transformers[serving]' requests."
        )
    with warnings.catch_warnings(action="ignore"):  # in a kernel, it asks for ipywidgets
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    with suppress(ValueError):  # not a repository's name
        needed = ["config.json", "tokenizer.json", *["model.safetensors"] * (model == MODEL)]
        if Path(model).is_dir() or all(
            isinstance(hub.try_to_load_from_cache(model, name), str) for name in needed
        ):
            return
    if model != MODEL:
        raise UnavailableError(f"{model} is not on this machine. Set `url` to its server.")
    try:
        # Without a network, a download retries for minutes. Check the connection first.
        hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json"), timeout=_HUB_S)
        say(f"Downloading {model} (270 MB)")
        hub.snapshot_download(model, allow_patterns=_FILES)
    except Exception as error:  # the hub's HTTP library, and so its errors, vary with its version
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        raise UnavailableError(
            f"{model} is not in the Hugging Face cache, and cannot be downloaded ({reason}). Set "
            f"`url`, or run `hf download {model}` on an online machine that shares this cache."
        ) from None


def choose_device(asked: str) -> str:
    if asked == "cpu" or (asked == "auto" and not hardware.gpus_on_bus()):
        return "cpu"
    test = "import torch; torch.ones(1, device='cuda')"
    if subprocess.run([sys.executable, "-c", test], capture_output=True).returncode:
        raise Error(
            "no GPU responds for the small model. Check `nvidia-smi`, and that torch is a CUDA "
            "build. To measure CPUs instead, set `-p device=cpu`."
        )
    return "cuda"


def command(model: str, device: str, tokens: int) -> list[str]:
    """The `transformers serve` command without its address, with a KV cache for `tokens` tokens."""
    blocks = min(1024, max(64, math.ceil(tokens / _BLOCK)))
    return [
        *(sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", model),
        *("--device", device, "--dtype", "float32", "--continuous-batching"),
        *("--cb-num-blocks", str(blocks), "--cb-block-size", str(_BLOCK)),
        *("--cb-max-batch-tokens", "256"),
    ]


@contextmanager
def serving(server: list[str], log: Path, on_wait: Callable[[], object]) -> Iterator[str]:
    """Run the server until the block ends, and yield its URL once it is healthy."""
    port = probe.free_port()
    # Leave one core for the client. Otherwise its timings would be too high.
    threads = {"OMP_NUM_THREADS": str(min(8, max(1, len(hardware.cpus()) - 1)))}
    with log.open("ab") as output:
        process = processes.spawn(
            [*server, "--host", "127.0.0.1", "--port", str(port)],
            threads | dict(os.environ) | {"HF_HUB_OFFLINE": "1"},
            gentle=True,
            output=output,
        )
    try:
        deadline = time.monotonic() + _START_S
        while not _is_healthy(port):
            if (status := process.poll()) is not None or time.monotonic() > deadline:
                how = "did not start" if status is None else processes.describe_exit(status)
                raise Error(f"the model server {how}: {processes.last_line(log)} Its log: {log}")
            on_wait()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        processes.stop([process])


def _is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
