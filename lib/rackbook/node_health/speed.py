"""Which devices are slower than their peers, or than the published value for their model?"""

from statistics import NormalDist

import numpy as np
import pandas as pd

from rackbook.inputs.gpu_models import find_model

METRICS = {
    "gemm": "gemm_tflop_s",
    "memory": "memory_gb_s",
    "host_to_device": "host_to_device_gb_s",
    "device_to_host": "device_to_host_gb_s",
}

GPU_TOLERANCE = 0.07  # Azure's ai-infrastructure-on-azure drains a node at this loss
CPU_TOLERANCE = 0.25
PUBLISHED_FLOOR = 0.7  # healthy GPUs reach 80 to 94% of the published best matrix shape

_HOST_COPY_TOLERANCE = 0.4  # a remote NUMA node costs less than this, and a degraded link half
_SUSPECT = 0.6  # the fraction of the tolerance that leads to a retest, and that confirms it
_FALSE_ALARMS = 0.008  # the accepted fraction of runs that accuse a healthy device
_WIDEST_SPREAD = 0.025  # a larger standard deviation between devices is a fault, not variation
_HEATING_S = 30  # in a longer load, only the second half counts


def published(model: str) -> dict[str, float]:
    """The published results of a model, per metric. Unknown ones are left out."""
    if not (known := find_model(model)):
        return {}
    values = {
        "gemm": known.best_gemm_tflop_s,
        "memory": known.copy_gb_s or 0.8 * known.peak_memory_gb_s,
        "host_to_device": known.host_to_device_gb_s,
    }
    return {metric: value for metric, value in values.items() if value}


def sustained(rounds: pd.DataFrame) -> pd.DataFrame:
    """The rounds that count. The first half of a long load only heats the device."""
    duration = rounds.groupby("retest")["elapsed_s"].transform("max")
    return rounds[(duration < _HEATING_S) | (rounds["elapsed_s"] > duration / 2)]


def compare(rounds: pd.DataFrame, tolerance: float) -> pd.DataFrame:
    """Return one row per `rank` and `metric`.

    value, peers: the device's speed, and that of its healthy peers.
    ratio, test, retest: the speed relative to the peers: in all, and in each of the two passes.
    published_ratio: the peers' speed in their better pass, divided by the `published` value.
    limit: the loss from which a device is slow.
    state: ok, borderline, slow, recovered, inconclusive, or unconfirmed (not retested).
    """
    parts = [
        _compare_peers(peers, metric, tolerance).assign(model=model)
        for model, peers in sustained(rounds).groupby("model")
        for metric, column in METRICS.items()
        if peers[column].notna().any()
    ]
    columns = ["rank", "model", "metric", "value", "peers", "published", "published_ratio"]
    columns += ["ratio", "test", "retest", "limit", "state"]
    return pd.concat(parts).reset_index()[columns] if parts else pd.DataFrame(columns=columns)


def _compare_peers(rounds: pd.DataFrame, metric: str, tolerance: float) -> pd.DataFrame:
    if metric not in ("gemm", "memory"):
        tolerance = max(tolerance, _HOST_COPY_TOLERANCE)
    values = rounds[METRICS[metric]]
    passes = rounds.assign(work=values * rounds["round_s"]).groupby(["rank", "retest"])
    speeds = (passes["work"].sum() / passes["round_s"].sum()).unstack()
    speeds = speeds.reindex(columns=[False, True]).set_axis(["test", "retest"], axis="columns")
    # Each pass has its own reference, because conditions may change between the two.
    healthy = speeds.apply(_healthy_speed, tolerance=tolerance)
    ratios = speeds / healthy
    ratio = ratios.mean(axis="columns")

    errors = passes[METRICS[metric]].sem() / passes[METRICS[metric]].mean()
    noise = np.nan_to_num(errors.median()) / np.sqrt(healthy.count())
    spread = min(1.4826 * (ratio - ratio.median()).abs().median(), _WIDEST_SPREAD)
    z = -NormalDist().inv_cdf(_FALSE_ALARMS / len(speeds))  # the Bonferroni correction
    limit = max(tolerance, z * spread, z * noise)

    is_low = ratios < 1 - _SUSPECT * tolerance
    states = {
        "unconfirmed": is_low["test"] & ratios["retest"].isna(),
        "slow": is_low.all(axis="columns") & (ratio < 1 - limit),
        "recovered": (ratios["test"] < 1 - limit) & ~is_low["retest"],
        "inconclusive": (ratios["retest"] < 1 - 2 * limit) | (z * noise > 2 * tolerance),
        "borderline": is_low.all(axis="columns") & (ratio < 1 - tolerance),
    }
    state = np.select(list(states.values()), list(states), "ok")
    ratio = ratio.mask(state == "recovered", ratios["retest"])
    reference = published(rounds["model"].iloc[0]).get(metric, np.nan)
    return ratios.assign(
        metric=metric,
        value=ratio * healthy.mean(),
        peers=healthy.mean(),
        published=reference,
        published_ratio=healthy.max() / reference,
        ratio=ratio,
        limit=limit,
        state=state,
    )


def _healthy_speed(speeds: pd.Series, tolerance: float) -> float:
    """The median of the fastest group, so that a slow majority does not set the standard."""
    top = speeds.quantile(0.9, interpolation="higher")
    return float(speeds[speeds >= top * (1 - 1.5 * tolerance)].quantile(interpolation="higher"))


def below_published(speeds: pd.DataFrame) -> pd.Series:
    """Select the rows of `compare` where even the peers are far below the published value."""
    return speeds["published_ratio"] < PUBLISHED_FLOOR


def needs_retest(speeds: pd.DataFrame) -> bool:
    return bool((speeds["state"] != "ok").any() or below_published(speeds).any())
