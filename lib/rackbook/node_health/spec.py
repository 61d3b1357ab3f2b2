"""What to measure."""

from dataclasses import dataclass

from rackbook.inputs.spec import FieldError, convert_fields, documented, parameter
from rackbook.inputs.values import Files, Seconds, Share, Size


@documented
@dataclass(frozen=True, kw_only=True)
class HealthCheck:
    """How long to load the devices, and what counts as slow."""

    burn_in: Seconds | None = parameter(
        None, "Duration of the load, such as 4m. Default: 10s on GPUs and 3s on CPUs."
    )
    tolerance: Share | None = parameter(
        None, "Loss of speed that counts as slow. Default: 7% on GPUs and 25% on CPUs."
    )
    storage: str | None = parameter(
        None, "A folder whose write and read speed is measured on each node. Default: none."
    )
    storage_bytes: Size = parameter("256M", "Size of the temporary file that each node writes.")
    files: Files | None = parameter(
        None, "Saved `nvidia-smi -q` output and kernel logs to read instead of measuring."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
        if not 1 <= (self.burn_in or 1) <= 24 * 3600:
            raise FieldError("burn_in", "the duration must be from 1s to 24h.")
        if not 4 << 20 <= self.storage_bytes <= 1 << 40:
            raise FieldError("storage_bytes", "the size must be from 4M to 1T.")
