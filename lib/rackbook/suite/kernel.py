"""A kernel of this very environment, which leaves no process behind."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from rackbook.launch import processes
from rackbook.notebook import progress
from rackbook.record.folder import FOLDER_VARIABLE, Folder, explained

# At exit ipykernel stops the thread that sends output before its control thread, which may be
# waiting for it. The kernel then hangs until it is killed. So end the control thread first.
_END_IN_ORDER = (
    "--IPKernelApp.code_to_run=__import__('atexit').register("
    "lambda thread: (thread.stop(), thread.join()), get_ipython().kernel.control_thread); None"
)


class Kernel(AsyncKernelManager):
    options: dict[str, Any]
    process: subprocess.Popen[bytes] | None = None

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        arguments = [*options.pop("extra_arguments", ()), _END_IN_ORDER]
        await super().start_kernel(**options, **self.options, extra_arguments=arguments)
        self.process = getattr(self.provisioner, "process", None)

    def send(self, how: signal.Signals) -> None:
        if self.process:
            self.process.send_signal(how)


@contextmanager
def kernel_for(folder: Folder) -> Iterator[Kernel]:
    processes.adopt_orphans()
    before = set(psutil.Process().children(recursive=True))
    with explained(folder.logs):
        log = (folder.logs / "kernel.log").open("ab")
    # TCP ports are raced for, and a socket's path has a short limit: hence IPC, under /tmp.
    short = "/tmp" if len(tempfile.gettempdir()) > 60 else None
    with log, tempfile.TemporaryDirectory(prefix="rackbook-", dir=short) as sockets:
        kernel = Kernel(
            kernel_name="python3",
            # A user's own `python3` kernelspec may point at another environment.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",
            ip=f"{sockets}/kernel",
            connection_file=f"{sockets}/kernel.json",
        )
        terminal = os.dup(2)
        variables = {FOLDER_VARIABLE: folder.path.resolve(), progress.STREAM_VARIABLE: terminal}
        kernel.options = {
            "env": os.environ | {name: str(value) for name, value in variables.items()},
            "stdout": log,
            "stderr": log,
            "pass_fds": [terminal],
            "preexec_fn": processes.die_with_parent,
        }
        try:
            yield kernel
        finally:
            os.close(terminal)
            if kernel.has_kernel:
                run_sync(kernel.shutdown_kernel)()
            _end(set(psutil.Process().children(recursive=True)) - before)


def _end(left: set[psutil.Process]) -> None:
    for how in (signal.SIGTERM, signal.SIGKILL):
        for process in left:
            with suppress(psutil.Error):
                process.send_signal(how)
        left = set(psutil.wait_procs(list(left), timeout=3)[1])
