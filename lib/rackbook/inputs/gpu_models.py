"""Published specifications and results of GPU models. None of them was measured by rackbook."""

import re
from dataclasses import dataclass

_STAS = "stas00/ml-engineering"
_AZURE = "Azure/AI-benchmarking-guide"
_AMD = "ROCm/system-acceptance-docs"
_SUPERBENCH = "microsoft/superbench-results"

# Where each field comes from. Capacities are from the vendors' data sheets.
SOURCES = {
    "peak_tflop_s": _STAS,
    "best_gemm_tflop_s": f"{_STAS}; for the A100 40 GB, {_SUPERBENCH}",
    "peak_memory_gb_s": f"{_STAS}; for the A100, its data sheet",
    "copy_gb_s": f"{_AZURE}; for the MI300X, {_AMD}",
    "host_to_device_gb_s": f"{_AZURE}; for the A100, {_SUPERBENCH}",
}


@dataclass(frozen=True)
class GpuModel:
    """One model. A field is None where no published value was found."""

    name: str
    pattern: str  # a regular expression for the name that the driver reports
    memory_gb: int
    peak_tflop_s: float  # dense bfloat16
    best_gemm_tflop_s: float | None  # bfloat16 at the best shape; a square is 6 to 20% slower
    peak_memory_gb_s: float
    copy_gb_s: float | None = None  # STREAM copy: bytes read plus bytes written
    host_to_device_gb_s: float | None = None


# The first match counts, so variants come before the name that they contain.
MODELS = [
    GpuModel("A100 80 GB PCIe", r"A100.80GB.PCIe", 80, 312, 253, 1935),
    GpuModel("A100 40 GB PCIe", r"A100.PCIe", 40, 312, None, 1555),
    GpuModel("A100 40 GB", r"A100.*40 ?GB", 40, 312, 266, 1555, None, 25.9),
    GpuModel("A100", r"A100", 80, 312, 271, 2039, 1610, 25.9),
    GpuModel("H100 PCIe", r"H100.PCIe", 80, 756, None, 2000),
    GpuModel("H100", r"H100(?!.*NVL)", 80, 989, 795, 3350, 2900, 51),
    GpuModel("H200", r"H200(?!.*NVL)", 141, 989, 795, 4800, 4010, 52),
    GpuModel("GB200", r"GB200", 186, 2500, 1822, 8000, None, 201),
    GpuModel("B200", r"B200", 180, 2250, 1745, 8000),
    GpuModel("MI300X", r"MI300X", 192, 1307, 668, 5300, 4177, 48),
]


def find_model(name: str) -> GpuModel | None:
    """The model with this name, such as "NVIDIA H100 80GB HBM3" or "h100", if it is known.

    A MIG instance is only a part of its GPU, so it matches no model.
    """
    if "MIG" in name:
        return None
    exact = [model for model in MODELS if model.name.casefold() == name.casefold()]
    matching = [model for model in MODELS if re.search(rf"\b{model.pattern}(?!\d)", name, re.I)]
    return next(iter(exact + matching), None)
