"""Student's t, and the two gamma functions that go with it.

scipy has them all. But wherever it is installed seaborn imports scipy.stats, which costs every
notebook two seconds.
"""

import math
from functools import lru_cache


def tails(t: float, freedom: float) -> float:
    """The chance of a value further from 0 than `t`."""
    if t == 0 or math.isinf(t * t):
        return float(t == 0)
    x, rest, a = freedom / (freedom + t * t), t * t / (freedom + t * t), freedom / 2
    if x < (a + 1) / (a + 2.5):
        return _beta(a, 0.5, x, rest)
    return 1 - _beta(0.5, a, rest, x)  # here the mirrored fraction converges faster


def _beta(a: float, b: float, x: float, rest: float) -> float:
    """The regularised incomplete beta function, by the continued fraction of DLMF 8.17.22."""
    if not x:
        return 0
    fraction = 1.0
    for m in range(40, -1, -1):
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        fraction = 1 + odd / (1 + even / fraction)
    scale = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)
    return math.exp(scale + a * math.log(x) + b * math.log(rest)) / (a * fraction)


@lru_cache(4096)
def reach(freedom: float, outside: float = 0.05) -> float:
    """The t whose tails hold `outside`."""
    low, high = 0.0, 64.0
    while high - low > 1e-7:
        middle = (low + high) / 2
        low, high = (middle, high) if tails(middle, freedom) > outside else (low, middle)
    return high


def digamma(x: float, step: float = 1e-4) -> float:
    return (math.lgamma(x + step) - math.lgamma(x - step)) / (2 * step)


def trigamma(x: float, step: float = 1e-3) -> float:
    return (math.lgamma(x + step) - 2 * math.lgamma(x) + math.lgamma(x - step)) / step**2
