"""Where several groups run at once, the curves show the slowest. This says which that is."""

from statistics import median

import pandas as pd

from rackbook.inputs.units import format_size
from rackbook.prose import listing
from rackbook.record.findings import Finding
from rackbook.stats.variation import stragglers


def slow_groups(samples: pd.DataFrame, groups: str) -> list[Finding]:
    """Compare the nodes or the rails, at the largest size of the first collective measured."""
    if groups == "all" or "time_us" not in samples:
        return []
    rows = samples[samples["complete"] & samples["time_us"].notna()]
    if rows.empty or rows["ranks"].max() == 1:
        return []
    collective = rows["collective"].iloc[0]
    rows = rows[rows["collective"] == collective]
    rows = rows[rows["bytes"] == (size := rows["bytes"].max())]
    local = rows["rank"] - rows.groupby("host")["rank"].transform("min")
    names = rows["host"] if groups == "node" else local.map("rail {}".format)
    slowest = rows.groupby([names.rename("group"), "launch"])["time_us"].max()
    times = slowest.groupby("group").agg(list).to_dict()
    where = f"{collective} at {format_size(size)}"
    if slow := stragglers(times, "lower"):
        ratios = listing(f"{ratio:.2f} × as long on {name}" for name, ratio in slow.items())
        text = f"In every launch, {where} takes {ratios} as on the median {groups}."
        text += " The curves show that slowest one. Check its GPUs and links."
        return [Finding("problem", "slow-group", text, list(slow))]
    middles = {name: median(values) for name, values in times.items()}
    worst = max(middles, key=middles.__getitem__)
    text = (
        f"The curves show the slowest {groups}. For {where} that is {worst}, with "
        f"{middles[worst] / median(middles.values()):.2f} × the median time, which is not enough "
        "evidence to call it slow."
    )
    return [Finding("info", "groups", text, [worst])] if len(times) > 1 else []
