"""Every kernel of a job as a DataFrame. The analysis discards events, so this reads them again."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from rackbook.errors import UsageError
from rackbook.nsight.analysis.digest import Digest, step_of
from rackbook.nsight.readers import formats, names
from rackbook.nsight.readers.trace import Trace, ints


def read_events(
    files: Mapping[Path, Sequence[int | None]],
    digests: Mapping[int, Digest],
    is_communication: Callable[[str], bool],
) -> pd.DataFrame:
    """`files` gives the rank of each trace in each file, or None for a trace to skip."""
    paths = [path for path, ranks in files.items() if set(ranks) != {None}]
    codes: dict[str, int] = {}
    parts = {}
    for path, traces in formats.each(paths, formats.traces):
        if isinstance(traces, str) or len(traces) != len(files[path]):
            raise UsageError(f"{path} has changed since it was read. Read the captures again.")
        for rank, trace in zip(files[path], traces, strict=True):
            if rank is not None:
                parts[rank] = _kernels(rank, trace, digests[rank], codes)
    if not parts:
        raise UsageError("`ranks` is empty. Pass at least one rank, or None for all ranks.")
    table = pd.concat([parts.pop(rank) for rank in sorted(parts)], ignore_index=True)
    code = table.pop("code").to_numpy()
    return table.assign(
        is_communication=np.array(list(map(is_communication, codes)), bool)[code],
        short_name=pd.Categorical(list(map(names.short, codes)))[code].remove_unused_categories(),
        name=pd.Categorical(list(codes))[code].remove_unused_categories(),
    )


def _kernels(rank: int, trace: Trace, digest: Digest, codes: dict[str, int]) -> pd.DataFrame:
    kernels = trace.kernels[np.argsort(trace.kernels.start, kind="stable")]
    start, stream = kernels.start + trace.zero_ns, kernels.column("stream")
    step = step_of(start, np.r_[digest.steps[:, 0], digest.steps[-1:].sum(axis=1)], digest.counted)
    return pd.DataFrame(
        {
            "rank": np.full(len(start), rank),
            "stream": pd.Series(stream, dtype="Int64").mask(stream < 0),
            "start_ns": start,
            "duration_ns": kernels.duration,
            "step": pd.Series(step, dtype="Int64").mask(step < 0),
            "code": ints(codes.setdefault(name, len(codes)) for name in kernels.names)[
                kernels.name
            ],
        }
    )
