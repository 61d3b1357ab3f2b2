"""The `[kubernetes]` table of `rackbook.toml`."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from rackbook.errors import UsageError
from rackbook.inputs.spec import convert_fields, from_settings
from rackbook.inputs.values import Seconds, Size, pairs


def _texts(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise UsageError('expected a table, such as { "nvidia.com/gpu.product" = "H100" }.')
    return {name: str(it).lower() if type(it) is bool else str(it) for name, it in value.items()}


def _tables(value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UsageError('expected a list, such as [{ key = "gpu", operator = "Exists" }].')
    return value


@dataclass(frozen=True, kw_only=True)
class Settings:
    context: str | None = None
    namespace: str | None = None
    image: str | None = None
    gpu_resource: str = "nvidia.com/gpu"
    resources: Annotated[dict[str, str], _texts] = field(default_factory=dict)
    """Further resources of each pod, such as RDMA devices."""
    node_selector: Annotated[dict[str, str], _texts] = field(default_factory=dict)
    tolerations: Annotated[list[dict[str, Any]], _tables] = field(default_factory=list)
    host_network: bool = False
    shared_memory: Size = 16 << 30
    """The limit of /dev/shm. NCCL needs more than a container's default of 64 MB."""
    queue: str | None = None
    """A LocalQueue of Kueue."""
    pod_template: str | None = None
    """A YAML file to merge into the pods. Only its path is saved, since it may hold a secret."""
    wait: Seconds = 30
    """How long pods may be unschedulable or over quota."""

    def __post_init__(self) -> None:
        convert_fields(self)


def from_table(value: Any) -> Settings:
    return value if isinstance(value, Settings) else from_settings(Settings, pairs(value))
