"""Phrases that several findings share."""

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.prose import listing
from rackbook.serving.analysis.frontier import SPEED


def loads(rows: pd.DataFrame) -> str:
    """`concurrency 8 and 16`, or `request rate 2/s and 4/s`."""
    kind = "request rate" if rows["rate"].notna().all() else "concurrency"
    return f"{kind} {listing(rows['load'].unique())}"


def load(point: pd.Series) -> str:
    return loads(point.to_frame().T)


def throughput(point: pd.Series) -> str:
    """`800 tokens/s (100 per GPU) with 12.5 tokens/s per user`, without the unknown parts."""
    text = f"{format_number(point['output_tokens_per_s'])} tokens/s"
    if pd.notna(point["gpus"]):
        text += f" ({format_number(point['tokens_per_s_per_gpu'])} per GPU)"
    if pd.notna(point[SPEED]):
        text += f" with {format_number(point[SPEED])} tokens/s per user"
    return text
