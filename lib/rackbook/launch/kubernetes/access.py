"""What the user may do in a cluster, and what its nodes offer."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

from rackbook.errors import Error
from rackbook.launch.kubernetes.kubectl import Kubectl
from rackbook.launch.kubernetes.settings import Settings
from rackbook.record.provenance import output_of

# All that rackbook does in a namespace. examples/kubernetes/role.yaml grants exactly this.
RIGHTS = {
    "jobs.batch": ["create", "get", "list", "delete"],
    "configmaps": ["create", "get", "list", "patch", "delete"],
    "services": ["create", "get", "list", "patch", "delete"],
    "pods": ["get", "list", "watch", "delete"],
    "pods/log": ["get"],
    "events": ["list"],
}


def has_cluster(settings: Settings) -> bool:
    """Whether kubectl knows of a cluster. If it does not, it would try a port of this machine."""
    named = settings.context or os.environ.get("KUBERNETES_SERVICE_HOST")
    return bool(shutil.which("kubectl")) and bool(
        named or output_of("kubectl", "config", "current-context")
    )


def missing_rights(kubectl: Kubectl) -> list[str]:
    """The rights that the user lacks, such as "get pods/log"."""

    def is_denied(right: str) -> bool:
        try:
            kubectl.run("auth", "can-i", *right.replace("/", " --subresource=").split(), "--quiet")
        except Error:
            return True
        return False

    rights = [f"{verb} {resource}" for resource, verbs in RIGHTS.items() for verb in verbs]
    with ThreadPoolExecutor(4) as pool:
        return [
            it for it, denied in zip(rights, pool.map(is_denied, rights), strict=True) if denied
        ]


def allocatable_gpus(kubectl: Kubectl, settings: Settings) -> dict[str, int]:
    """The GPUs of each ready node that matches the node selector. This needs a cluster role."""
    selector = ",".join(f"{name}={value}" for name, value in settings.node_selector.items())
    return {
        node["metadata"]["name"]: int(node["status"]["allocatable"].get(settings.gpu_resource, 0))
        for node in kubectl.find("nodes", f"--selector={selector}")
        if not node["spec"].get("unschedulable")
        and any(
            (it["type"], it["status"]) == ("Ready", "True") for it in node["status"]["conditions"]
        )
    }
