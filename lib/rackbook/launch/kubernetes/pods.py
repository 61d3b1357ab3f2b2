"""Waiting for the pods of a Job to start, and saying why they do not."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from rackbook.errors import Error
from rackbook.launch.kubernetes.kubectl import Kubectl, Object
from rackbook.launch.kubernetes.manifests import CONTAINER
from rackbook.launch.rank.protocol import START_UP_S
from rackbook.launch.watch import RankError
from rackbook.prose import count, listing

_QUEUE_S = 1800
_CANNOT_START = re.compile(r"ImagePullBackOff|InvalidImageName|ErrImageNeverPull|\w+Error")
_NODE_FAILED = re.compile(r"node\.kubernetes\.io/(unreachable|not-ready)")


def wait_until_started(
    kubectl: Kubectl,
    job: str,
    nodes: int,
    hosts: Sequence[str],
    patience: float,
    say: Callable[[str], None],
) -> list[Object]:
    """Return the Job's pods once all have started. `hosts` has their nodes, if those are fixed."""
    created = admitted = time.monotonic()
    while True:
        pods = kubectl.find("pods", f"--selector=job-name={job}")
        for pod in pods:
            _raise_if_broken(kubectl, pod)
        waiting = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
        if len(pods) >= nodes and not waiting:
            return pods
        now = time.monotonic()
        if not pods and now - created > 2 and _is_suspended(kubectl, job):
            if admitted == created:
                say(f"Waiting for the queue to admit the Job {job}.")
            if now - created > _QUEUE_S:
                raise Error(f"the queue did not admit the Job {job}. See `kubectl get workloads`.")
            admitted = now
        elif now - admitted > patience and len(pods) < nodes:
            raise _not_created(kubectl, job, len(pods), nodes)
        elif now - admitted > patience and not all(map(node_of, pods)):
            raise _not_scheduled(pods, hosts)
        elif now - admitted > START_UP_S or any(map(is_unreachable, waiting)):
            stuck = [node_of(pod) for pod in list(filter(is_unreachable, waiting)) or waiting]
            text = (
                f"the pods on {listing(stuck)} did not start. Check those nodes and their events."
            )
            raise RankError(text, stuck)
        time.sleep(min(5, 0.3 + (now - created) / 10))


def node_of(pod: Object) -> str:
    return str(pod["spec"].get("nodeName", ""))


def _condition(pod: Object, kind: str) -> Object:
    return next((it for it in pod["status"].get("conditions", []) if it["type"] == kind), {})


def is_unreachable(pod: Object) -> bool:
    """Whether the control plane has marked a pod as not ready, although its kubelet has not."""
    ready, own = (_condition(pod, kind).get("status") for kind in ("Ready", "ContainersReady"))
    is_running = pod["status"]["phase"] == "Running"
    is_evicted = _condition(pod, "DisruptionTarget").get("reason") == "DeletionByTaintManager"
    return is_evicted or (is_running and ready == "False" and own != "False")


def how_it_ended(pod: Object) -> str | None:
    """The predicate of a sentence about a pod that has ended or is being deleted."""
    status = pod["status"]
    ends = [it["state"].get("terminated") for it in status.get("containerStatuses", [])]
    if message := _condition(pod, "DisruptionTarget").get("message") or status.get("message"):
        return f"was evicted ({message})"
    if pod["metadata"].get("deletionTimestamp"):
        return "was deleted"
    if end := next(filter(None, ends), None):
        cause = ": ".join(filter(None, map(end.get, ("reason", "message"))))
        return f"exited with status {end['exitCode']} ({cause})"
    return "failed" if status["phase"] == "Failed" else None


def _raise_if_broken(kubectl: Kubectl, pod: Object) -> None:
    status, node = pod["status"], node_of(pod)
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container["state"].get("waiting", {})
        if _CANNOT_START.fullmatch(reason := waiting.get("reason", "")):
            remedy = "Check the pod template."
            if "Image" in reason:
                remedy = "Check the image's name, and `imagePullSecrets` in the pod template."
            raise Error(
                f"{node} cannot start the image {container['image']} ({reason}: "
                f"{waiting.get('message', '').rstrip('.')}). {remedy}"
            )
    if status["phase"] == "Failed":
        said = ""
        with suppress(Error):
            said = kubectl.run("logs", pod["metadata"]["name"], "-c", CONTAINER, "--tail=1").strip()
        raise RankError(
            f"the pod on {node} {how_it_ended(pod)} during start-up. The image needs Python 3.10 "
            "or later, as `python3` or at the path in `python`."
            + (said and f" Last output: {said[:300]}"),
            [node],
        )


def _is_suspended(kubectl: Kubectl, job: str) -> bool:
    return kubectl.run("get", "jobs.batch", job, "--output=jsonpath={.spec.suspend}") == "true"


def _not_created(kubectl: Kubectl, job: str, created: int, nodes: int) -> Error:
    events = kubectl.find(
        "events", f"--field-selector=involvedObject.name={job},reason=FailedCreate"
    )
    cause = events[-1]["message"] if events else "the Job controller gave no reason"
    return Error(
        f"Kubernetes created only {created} of {count(nodes, 'pod')}: {cause}. Check the quota "
        "and the policies of the namespace, or use fewer nodes."
    )


def _not_scheduled(pods: list[Object], hosts: Sequence[str]) -> Error:
    placed = sorted(filter(None, map(node_of, pods)))
    pending = next(pod for pod in pods if not node_of(pod))
    cause = _condition(pending, "PodScheduled").get("message", "").partition(" preemption:")[0]
    text = f"only {len(placed)} of {count(len(pods), 'pod')} could be scheduled"
    text += f", on {listing(placed)}." if placed else "."
    if missing := [host for host in hosts if host not in placed]:
        text += f" This run can no longer use {listing(missing)}."
    text += (
        f" The scheduler says: {cause} Check the nodes, their free GPUs, `node_selector` and "
        "`tolerations`. If nodes are added on demand, raise `wait` in rackbook.toml."
    )
    # A node that another workload has taken is not at fault.
    return (
        RankError(text, missing, missing) if missing and _NODE_FAILED.search(cause) else Error(text)
    )
