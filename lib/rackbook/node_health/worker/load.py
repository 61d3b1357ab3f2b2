"""The work that a device does. Every result is checked, outside the timed region."""

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from rackbook.launch.rank.timing import Call, Timing, time_calls


class Kernel:
    """A batch of calls whose outputs must all equal `expected`. `work` is that of one call."""

    def __init__(
        self,
        calls: Sequence[Call],
        outputs: torch.Tensor,
        expected: torch.Tensor,
        work: float,
        device: torch.device,
    ) -> None:
        self._calls, self._outputs, self.expected = calls, outputs, expected
        self.work, self._device = work, device
        self.wrong = 0
        self.run()  # the first call loads the kernel and touches the memory

    def run(self) -> Timing:
        """Run one batch, and return the mean time of a call."""
        timing = time_calls(self._calls, self._device)
        self.wrong += sum(not torch.equal(output, self.expected) for output in self._outputs)
        return timing

    def digest(self) -> str:
        """A checksum of the expected result, for the comparison with other devices."""
        return f"{zlib.crc32(self.expected.cpu().view(torch.uint8).numpy().data):08x}"


def gemm(device: torch.device, seed: int) -> Kernel:
    """Square matrix multiplications. The work is in TFLOP."""
    options: dict[str, Any] = {"device": device}
    options["generator"] = torch.Generator(device).manual_seed(seed)
    if device.type == "cuda":
        size, batch = 8192, 8
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        dtype = torch.bfloat16 if has_bfloat16 else torch.float16
        a, b = torch.randn((2, size, size), dtype=dtype, **options)
    else:
        # Small integers give exact sums, in whatever order a CPU library adds them.
        size, batch = (384 if torch.get_num_threads() == 1 else 2048), 1
        a, b = torch.randint(-8, 9, (2, size, size), dtype=torch.float32, **options)
    outputs = a.new_empty((batch, size, size))
    calls = [partial(torch.mm, a, b, out=output) for output in outputs]
    return Kernel(calls, outputs, torch.mm(a, b), 2 * size**3 / 1e12, device)


def memory_copy(device: torch.device) -> Kernel:
    """Copies within the device's memory. The work is in GB, read plus written, as in STREAM."""
    if device.type == "cuda":
        size, batch = 1 << 30, 8
    else:
        size, batch = min(torch.get_num_threads(), 16) * (32 << 20), 1
    source = _random_bytes(size, device)
    target = torch.empty_like(source)
    calls = [partial(target.copy_, source)] * batch
    return Kernel(calls, target[None], source, 2 * size / 1e9, device)


def host_copies(device: torch.device) -> dict[str, Kernel]:
    """Copies from pinned host memory to a GPU, and back. The work is in GB."""
    size, batch = 128 << 20, 4
    data = _random_bytes(size, device)
    pinned = data.cpu().pin_memory()
    on_gpu, on_host = torch.empty_like(data), torch.empty_like(pinned, pin_memory=True)
    upload = [partial(on_gpu.copy_, pinned, non_blocking=True)] * batch
    download = [partial(on_host.copy_, data, non_blocking=True)] * batch
    work = size / 1e9
    return {
        "host_to_device_gb_s": Kernel(upload, on_gpu[None], data, work, device),
        "device_to_host_gb_s": Kernel(download, on_host[None], pinned, work, device),
    }


def _random_bytes(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size // 8, dtype=torch.int64, device=device).random_(-(2**63), None)
