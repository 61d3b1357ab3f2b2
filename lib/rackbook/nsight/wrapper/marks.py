"""`mark_steps`, which runs inside a training job to mark its steps."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

# The innermost launcher first: torchrun or mpirun may itself be one task of srun.
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
STEPS_VARIABLE = "RACKBOOK_PROFILE_STEPS"  # FIRST-LAST, or empty for all; unset on other ranks
CAPTURE_RANGE = "rackbook_capture"

_steps_begun = 0  # counted over all loops of this process, so that epochs continue the count
_capture = ExitStack()


def mark_steps(batches: Iterable[T]) -> Iterator[T]:
    """Mark the steps of a training loop: `for batch in mark_steps(loader): ...`

    Each step becomes an NVTX range named `step`, and `rackbook profile --steps` captures the
    selected ones. Steps count from 0, and each includes fetching the next batch. On a rank that
    `rackbook profile` does not profile, the batches are only passed through.
    """
    global _steps_begun
    if (chosen := os.environ.get(STEPS_VARIABLE)) is None:
        yield from batches
        return
    first, last = map(int, chosen.split("-")) if chosen else (-1, -1)
    with ExitStack() as step:
        for batch in batches:
            step.close()
            if _steps_begun == last + 1:
                _capture.close()
            if _steps_begun == first:
                _capture.enter_context(_range(CAPTURE_RANGE))
                _capture.callback(_let_gpu_finish)
            step.enter_context(_range("step"))
            _steps_begun += 1
            yield batch
    if _steps_begun == last + 1:
        _capture.close()


def _let_gpu_finish() -> None:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def _range(name: str) -> Iterator[None]:
    """An NVTX start/end range. Unlike a push/pop range, it may overlap the job's own ranges."""
    end: Callable[[Any], object] | None = None
    with suppress(ImportError, RuntimeError):  # torch's CPU build has no NVTX
        if (torch := sys.modules.get("torch")) and torch.version.cuda:
            handle, end = torch.cuda.nvtx.range_start(name), torch.cuda.nvtx.range_end
        else:
            import nvtx

            handle, end = nvtx.start_range(name), nvtx.end_range
    try:
        yield
    finally:
        if end:
            end(handle)
