"""A folder of notebooks to edit, and JupyterLab on it."""

import getpass
import json
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rackbook.errors import UsageError
from rackbook.record.provenance import CHECKOUT, hostname
from rackbook.suite import catalog

TEMPLATE = catalog.FOLDER / "template" / "matmul.ipynb"

_LOOPBACK = "127.0.0.1"


def copy_notebooks(folder: Path) -> dict[Path, bool]:
    """Copy the notebooks and the template, and return which were copied. Overwrite nothing."""
    copied = {}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (*catalog.shipped(), TEMPLATE):
            copy = folder / path.name
            copied[copy] = not os.path.lexists(copy) and bool(shutil.copyfile(path, copy))
    except OSError as error:
        raise UsageError(
            f"cannot write in {folder}: {error.strerror}. Choose another folder."
        ) from None
    return copied


def default_folder() -> Path:
    """Here, if it has notebooks. Those of an installed package are not for editing."""
    if any(Path.cwd().glob("*.ipynb")):
        return Path.cwd()
    return catalog.FOLDER if CHECKOUT else Path("rackbook-notebooks")


def tunnel(port: int) -> str | None:
    """The command that reaches this machine's loopback from a laptop, where one is needed."""
    if not (os.environ.keys() & {"SSH_CONNECTION", "SLURM_JOB_ID"} or shutil.which("sbatch")):
        return None
    user, login = getpass.getuser(), os.environ.get("SLURM_SUBMIT_HOST", "")
    jump = f"-J {user}@{login} " if login.partition(".")[0] not in ("", hostname()) else ""
    host = hostname() if jump else socket.gethostname()
    return f"ssh -N -L {port}:{_LOOPBACK}:{port} {jump}{user}@{host}"


def _free_port(asked: int | None) -> int:
    for port in [asked] if asked else range(8888, 8988):
        with suppress(OSError), socket.create_server((_LOOPBACK, port)):
            return port
    raise UsageError(f"port {port} is in use. Choose another with --port.")


def serve(folder: Path, port: int | None, tell: Callable[[str], None]) -> None:
    """Run JupyterLab until it is stopped. In this process, so that `ps` shows nobody the token."""
    port, token = _free_port(port), secrets.token_hex(24)
    if not any(folder.glob("*.ipynb")):
        copy_notebooks(folder)
    tell(f"JupyterLab on {folder.resolve()}. Stop it with Ctrl-C.")
    if command := tunnel(port):
        tell(f"On your own machine, run: {command}")
    tell(f"Open http://{_LOOPBACK}:{port}/lab?token={token}")
    options = {
        "ServerApp.ip": _LOOPBACK,
        "ServerApp.port": port,
        "ServerApp.port_retries": 0,
        "ServerApp.root_dir": folder.resolve(),
        "ServerApp.allow_root": True,
        "ServerApp.log_level": "WARN",
        "AsyncLargeFileManager.files_handler_class": "rackbook.suite.lab_files.FileHandler",
        "IdentityProvider.token": token,
        "LabApp.open_browser": not command and "DISPLAY" in os.environ,
        # Clusters are often offline, and each of these would wait for the network.
        "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "LabApp.extension_manager": "readonly",
        "LabApp.news_url": "",
    }
    with tempfile.TemporaryDirectory(prefix="rackbook-") as data:
        # First on Jupyter's path, since a user's own `python3` may be another environment's.
        kernel = Path(data, "kernels", "python3", "kernel.json")
        kernel.parent.mkdir(parents=True)
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel.write_text(
            json.dumps({"argv": argv, "display_name": "rackbook", "language": "python"})
        )
        os.environ["JUPYTER_PATH"] = os.pathsep.join(
            filter(None, [data, os.getenv("JUPYTER_PATH")])
        )
        from jupyterlab.labapp import LabApp

        arguments = [f"--{name}={value}" for name, value in options.items()]
        LabApp.launch_instance(arguments)  # type: ignore[no-untyped-call]
