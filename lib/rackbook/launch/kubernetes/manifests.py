"""The objects of one launch: a ConfigMap with the code, a headless Service and an Indexed Job."""

import base64
import io
import json
import random
import zipfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from rackbook.errors import Error, UsageError
from rackbook.inputs import files
from rackbook.inputs.paths import expand_user
from rackbook.inputs.units import slurm_seconds
from rackbook.launch.kubernetes.kubectl import LABEL, Object
from rackbook.launch.site import Site
from rackbook.record.json_values import plain
from rackbook.record.provenance import NODE_VARIABLE, PACKAGE

CONTAINER = "ranks"
CODE = Path("/rackbook/code/rackbook")  # where a pod unpacks the package

_DEADLINE_S = 2 * 3600
_MAX_INPUT_BYTES = 750_000  # a ConfigMap holds 1 MiB, and base64 adds a third
_KEPT_S = 300  # after a Job has ended, in case nobody is left to delete it
_START = (
    "import base64, io, sys, zipfile\n"
    "archive = base64.b64decode(open('/rackbook/launch/code').read())\n"
    f"zipfile.ZipFile(io.BytesIO(archive)).extractall('{CODE}')\n"
    f"sys.path.insert(0, '{CODE.parent}')\n"
    "from rackbook.launch.rank.agent import main\n"
    "main('/rackbook/launch/launch.json')\n"
)


def for_launch(
    site: Site,
    run: str,
    number: int,
    python: str,
    nodes: int,
    hosts: Sequence[str] = (),
    folders: Sequence[Path] = (),
    inputs: Sequence[Path] = (),
    **ranks: Any,
) -> list[Object]:
    """The ConfigMaps, the Service and the Job. Without `hosts`, the scheduler chooses the nodes.

    The ranks write to `folders`, and find the files `inputs` in the first of them. `ranks` has the
    `command`, `per_node` and `env` that start them.
    """
    name = f"rackbook-{run}-{number}"
    metadata = {"name": name, "labels": {LABEL: run}}
    if site.kubernetes.namespace:
        metadata["namespace"] = site.kubernetes.namespace
    port = random.SystemRandom().randrange(10_000, 15_000)  # on the host's network it is shared
    launch = {"first_pod": f"{name}-0.{name}", "port": port, "nodes": nodes, "hosts": hosts}
    launch |= {"folders": list(map(str, folders)), **ranks}
    data = {"launch.json": json.dumps(launch), "code": _code()}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True}
    configs = {"launch": {"metadata": metadata, "data": data}}
    if inputs:
        own = metadata | {"name": f"{name}-inputs"}
        configs["inputs"] = {"metadata": own, "data": {"files": _inputs(inputs)}}
    pod = _pod(site, name, run, python, folders, configs)
    pod = merged(pod, _template(site.kubernetes.pod_template))
    job = {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        # With `backoffLimit`, one failure would delete every pod, and hide which one failed.
        "backoffLimitPerIndex": 0,
        "activeDeadlineSeconds": slurm_seconds(site.time or "") or _DEADLINE_S,
        "ttlSecondsAfterFinished": _KEPT_S,
        "template": _pinned(pod, hosts),
    }
    queue = {"kueue.x-k8s.io/queue-name": site.kubernetes.queue} if site.kubernetes.queue else {}
    return [
        *({"apiVersion": "v1", "kind": "ConfigMap", **config} for config in configs.values()),
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": service | {"selector": {"job-name": name}},
        },
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": merged(metadata, {"labels": queue}),
            "spec": job,
        },
    ]


def _pod(
    site: Site, name: str, run: str, python: str, folders: Sequence[Path], configs: Object
) -> Object:
    settings = site.kubernetes
    gpus = {settings.gpu_resource: str(gpus_per_node(site))} if gpus_per_node(site) else {}
    # The ranks' folders have the same paths as on the notebook's machine, but start empty.
    volumes: dict[str, Object] = {
        **{
            f"/rackbook/{key}": {"configMap": {"name": it["metadata"]["name"]}}
            for key, it in configs.items()
        },
        str(CODE.parent): {"emptyDir": {}},
        "/dev/shm": {"emptyDir": {"medium": "Memory", "sizeLimit": str(settings.shared_memory)}},
        **{str(folder): {"emptyDir": {}} for folder in folders},
    }
    names = {path: f"rackbook-{number}" for number, path in enumerate(volumes)}
    fields = {NODE_VARIABLE: "spec.nodeName", "POD_IP": "status.podIP"}
    container = {
        "name": CONTAINER,
        "image": settings.image,
        "command": [python, "-u", "-c", _START],
        "env": [
            {"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in fields.items()
        ],
        "resources": {"limits": gpus | settings.resources},
        "volumeMounts": [{"name": names[path], "mountPath": path} for path in volumes],
    }
    one_per_node = {
        "labelSelector": {"matchLabels": {"job-name": name}},
        "topologyKey": "kubernetes.io/hostname",
    }
    spec = {
        "restartPolicy": "Never",
        "subdomain": name,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 5,
        "nodeSelector": settings.node_selector,
        "tolerations": settings.tolerations,
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [one_per_node]}
        },
        "containers": [container],
        "volumes": [{"name": names[path], **volume} for path, volume in volumes.items()],
    }
    if settings.host_network:
        spec |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    return {"metadata": {"labels": {LABEL: run}}, "spec": spec}


def gpus_per_node(site: Site) -> int:
    if isinstance(site.gpus_per_node, str):
        raise UsageError(
            f"Kubernetes has no typed GPUs such as {site.gpus_per_node}. Give a number, and "
            "choose the type with `node_selector` in rackbook.toml."
        )
    return site.gpus_per_node or 0


def _pinned(pod: Object, hosts: Sequence[str]) -> Object:
    """Allow only these nodes. The user named them, or they met the template's node affinity."""
    if hosts:
        # A requirement on a field takes one value, and a node must match one of the terms.
        fields = ({"key": "metadata.name", "operator": "In", "values": [host]} for host in hosts)
        terms = {"nodeSelectorTerms": [{"matchFields": [field]} for field in fields]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        pod["spec"]["affinity"]["nodeAffinity"] = required
    return pod


def merged(ours: Any, theirs: Any) -> Any:
    """Merge mappings by key, and lists by the `name` of their items. Otherwise `theirs` wins."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: merged(ours.get(key), value) for key, value in theirs.items()}
    are_lists = isinstance(ours, list) and isinstance(theirs, list)
    if are_lists and all(isinstance(item, dict) for item in ours + theirs):
        ours, theirs = ({it.get("name", id(it)): it for it in side} for side in (ours, theirs))
        return list(merged(ours, theirs).values())
    return ours if theirs is None else theirs


def _template(path: str | None) -> Object:
    if not path:
        return {}
    try:
        template = yaml.safe_load(files.read_typed(expand_user(path))) or {}
    except yaml.YAMLError as error:  # its own message would quote the file, which may hold a secret
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise UsageError(f"{path}{line}: this is not valid YAML. Check its indentation.") from None
    parts = template.items() if isinstance(template, dict) else [("spec", template)]
    ours = {key: part for key, part in parts if key not in ("apiVersion", "kind")}
    if not (ours.keys() <= {"metadata", "spec"} and all(type(it) is dict for it in ours.values())):
        raise UsageError(f"{path} is not a pod template. Its keys must be `metadata` and `spec`.")
    return ours


@cache
def _code() -> str:
    """The package as a zip file in base64, without what only the command needs."""
    names = (path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*")))
    needed = (
        it for it in names if it.suffix in (".py", ".c") and it.parts[0] not in ("cli", "suite")
    )
    return base64.b64encode(_zipped({name: PACKAGE / name for name in needed})).decode()


def _inputs(paths: Sequence[Path]) -> str:
    if len(archive := _zipped({Path(path.name): path for path in paths})) > _MAX_INPUT_BYTES:
        raise Error(
            f"the ranks' input takes {len(archive) // 1000:,} kB when compressed, and on "
            f"Kubernetes the limit is {_MAX_INPUT_BYTES // 1000} kB. Use a smaller input file."
        )
    return base64.b64encode(archive).decode()


def _zipped(paths: Mapping[Path, Path]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, path in paths.items():
            archive.write(path, name)
    return buffer.getvalue()


def as_yaml(objects: Sequence[Mapping[str, Any]]) -> str:
    return yaml.safe_dump_all(plain(objects), sort_keys=False, width=1 << 30)
