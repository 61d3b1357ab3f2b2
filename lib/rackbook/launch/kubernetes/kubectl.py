"""Calling kubectl, which finds the user's kubeconfig or the pod's service account."""

import json
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rackbook.errors import Error

Object = dict[str, Any]

LABEL = "rackbook/run"  # on everything that one notebook creates


@dataclass(frozen=True)
class Kubectl:
    context: str | None
    namespace: str | None

    def command(self, *arguments: str) -> list[str]:
        options = [f"--{name}={value}" for name, value in vars(self).items() if value]
        return ["kubectl", *options, *arguments]

    def run(self, *arguments: str, stdin: str = "", timeout: float = 60) -> str:
        if not shutil.which("kubectl"):
            raise Error("kubectl was not found. Install it, and check `kubectl get pods`.")
        try:
            done = subprocess.run(
                self.command(*arguments),
                input=stdin,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise Error("Kubernetes does not answer. Check `kubectl get pods`.") from None
        if done.returncode:
            said = (done.stderr or done.stdout).strip().rpartition("\n")[2][-600:].rstrip(".")
            remedy = "Check the context, and the settings in rackbook.toml."
            if "forbidden: User" in said:
                remedy = "Ask for the rights of examples/kubernetes/role.yaml in this namespace."
            raise Error(f"`kubectl {arguments[0]}` failed: {said}. {remedy}")
        return done.stdout

    def find(self, kinds: str, *selectors: str) -> list[Object]:
        return list(json.loads(self.run("get", kinds, *selectors, "--output=json"))["items"])

    def remove(self, run: str) -> None:
        """Delete all that a notebook created, and wait until its pods have freed their GPUs."""
        ours = f"--selector={LABEL}={run}"
        self.run("delete", "jobs.batch,services,configmaps", ours, "--wait=false")
        with suppress(Error):
            self.run("delete", "pods", ours, "--timeout=10s")
            return
        self.run("delete", "pods", ours, "--force", "--wait=false")  # a lost node never confirms
