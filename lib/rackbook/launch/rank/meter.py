"""What a rank observes of its node during a launch: other load, CPU governor and throttling."""

import os
import re
import time
from pathlib import Path
from typing import Any

from rackbook.launch.rank import hardware
from rackbook.record.provenance import output_of

# The bits of NVML's clocks event reasons that mean a loss.
_THROTTLES = {
    0x04: "its power cap",
    0x08: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "the power brake",
}


def _busy_s() -> float:
    """Time in programs on this process's CPUs, and time that a hypervisor took from them."""
    cpus, ticks = set(hardware.cpus()), 0
    for cpu, times in re.findall(r"^cpu(\d+) (.+)", hardware.read(Path("/proc/stat")), re.M):
        user, nice, system, _, _, _, _, stolen, *_ = map(int, [*times.split(), *"0" * 8])
        ticks += user + nice + system + stolen if int(cpu) in cpus else 0
    return ticks / os.sysconf("SC_CLK_TCK")


class Meter:
    """Runs on a rank, from its start to the end of its work."""

    def __init__(self) -> None:
        self._start = self._now()

    @staticmethod
    def _now() -> dict[str, float]:
        return {"wall_s": time.monotonic(), "busy_s": _busy_s(), "own_s": sum(os.times()[:4])}

    def read(self, gpu: str | None) -> dict[str, Any]:
        spent = {name: value - self._start[name] for name, value in self._now().items()}
        frequency = Path(f"/sys/devices/system/cpu/cpu{hardware.cpus()[0]}/cpufreq")
        return spent | {
            "cores": len(hardware.cpus()),
            "governor": hardware.read(frequency / "scaling_governor"),
            "throttled": _throttled(gpu) if gpu else [],
        }


def _throttled(uuid: str) -> list[str]:
    """The causes as the work ends. The driver's counters over time differ between versions."""
    gpu = uuid if uuid.isdigit() else f"GPU-{uuid.removeprefix('GPU-')}"
    query = ["--query-gpu=clocks_throttle_reasons.active", "--format=csv,noheader"]
    mask = re.match(r"0x\w+", output_of("nvidia-smi", f"--id={gpu}", *query))
    return sorted({why for bit, why in _THROTTLES.items() if mask and int(mask[0], 16) & bit})
