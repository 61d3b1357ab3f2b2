import os
import shutil
from importlib.util import find_spec

import pytest

from support import need

# Without TorchRec these cannot even be collected. Under CI that is a failure.
if not find_spec("torchrec") and not os.environ.get("CI"):
    collect_ignore = [f"test_{it}.py" for it in ("accelerated", "cuda_timing", "drop_in", "models")]


@pytest.fixture
def kernel():
    """What lookup.c needs, and the same random tables every time."""
    import torch

    capable = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    need(capable and shutil.which("cc"), "lookup.c needs AVX2 and a C compiler")
    torch.manual_seed(0)
