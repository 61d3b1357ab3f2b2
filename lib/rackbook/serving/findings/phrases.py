"""Phrases that several findings share."""

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.prose import listing
from rackbook.serving.analysis.frontier import SPEED


def loads(rows: pd.DataFrame) -> str:
    """`concurrency 8 and 16`, `request rate 2/s and 4/s`, or `≈37 requests in flight`."""
    labels = rows["load"].unique()
    if all(label == "?" for label in labels):
        return "an unknown load"
    if all(label.startswith("≈") for label in labels):
        return f"{listing(labels)} requests in flight"
    if rows["rate"].notna().all() or all("/s" in label for label in labels):
        return f"request rate {listing(labels)}"
    return f"{'concurrency' if rows['concurrency'].notna().all() else 'load'} {listing(labels)}"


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
