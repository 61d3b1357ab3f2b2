"""How findings write times and ranks."""

from rackbook.inputs.units import format_number
from rackbook.nsight.analysis.profile import Profile
from rackbook.prose import listing

PERIODS = {"step": "a step", "cycle": "one cycle of kernels", "capture": "the captured work"}


def ms(nanoseconds: float) -> str:
    return f"{format_number(nanoseconds / 1e6)} ms"


def cost(profile: Profile, nanoseconds: float) -> str:
    """Such as `2.93 ms per step (21%)`."""
    return f"{ms(nanoseconds)} {profile.per} ({nanoseconds / profile.step_ns:.0%})"


def ranks_on(numbers: list[int], nodes: list[str]) -> str:
    """Such as `ranks 4 and 5 on node3`."""
    where = f" on {listing(nodes)}" if nodes else ""
    return f"rank{'s' * (len(numbers) > 1)} {listing(numbers, 8)}{where}"
