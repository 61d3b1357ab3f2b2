"""NVLink domains that span nodes, such as a GB200 NVL72 rack.

Pairs inside a domain are many times faster than the network, so the two kinds are judged apart.
"""

import re
from collections.abc import Iterator, Mapping

from rackbook.node_pairs.diagnosis import Pair, connected_groups
from rackbook.prose import listing
from rackbook.record.findings import Finding

# Some drivers call a new model "NVIDIA Graphics Device".
_MODELS = re.compile(r"\b(GB\d00|GH200)|Graphics Device")
_NIC_GB_S = 120  # no single NIC reaches this: 800 Gbit/s is 100 GB/s
_NEAR_FASTEST = 0.6


def infer_domains(
    peaks: Mapping[Pair, float], gpu: str, collective: str = "sendrecv", ranks: int = 2
) -> dict[str, str]:
    """Map nodes to their domains, where only the results show them. Nodes in none are left out.

    A pair used NVLink if its peak bandwidth is more than its NICs could carry.
    """
    if not (peaks and _MODELS.search(gpu)):
        return {}
    # sendrecv crosses the network in one place. A GB200 usually has a 400 Gbit/s NIC.
    nics = 1 if collective == "sendrecv" else ranks / 2
    unusual = _NIC_GB_S * max(1, nics / 2 if "GB200" in gpu else nics)
    # Between two nodes, a tree can report almost twice the rate of the NICs.
    impossible = unusual * (2 if nics > 1 else 1)
    fastest = max(peaks.values())
    floor = min(impossible, max(unusual, _NEAR_FASTEST * fastest))
    domains = connected_groups(pair for pair, peak in peaks.items() if peak > floor)
    return domains if fastest > impossible or len(set(domains.values())) > 1 else {}


def outside_domains(nodes: list[str], inferred: Mapping[str, str]) -> Iterator[Finding]:
    if inferred and (outside := [node for node in nodes if node not in inferred]):
        text = (
            f"Other nodes reach NVLink rates, but these reach them with no partner: "
            f"{listing(outside)}. If they share a rack with a partner, their NVLink is slow or "
            "unused. Check `nvidia-smi nvlink --status` and the IMEX service on them."
        )
        yield Finding("warning", "outside-nvlink-domain", text, outside)
