"""Just enough about a machine to estimate times. The figures are the makers' stated peaks."""

from dataclasses import dataclass

import torch

from fntrainer.sharding.errors import Error, suggest


@dataclass(frozen=True)
class Hardware:
    """Rates are per device and per second. Links count bytes in one direction."""

    half_flops: float  # Dense, in 16 bits.
    single_flops: float
    memory_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float = 50e9
    devices_per_node: int = 8
    # Assumptions: the share of a link's peak that a collective gets, and its fixed cost.
    link_efficiency: float = 0.8
    latency: float = 20e-6

    def flops(self, dtype: torch.dtype) -> float:
        return self.half_flops if dtype.itemsize <= 2 else self.single_flops


HARDWARE = {
    "A100": Hardware(312e12, 19.5e12, 2.039e12, 300e9, 25e9),
    "H100": Hardware(989e12, 67e12, 3.35e12, 450e9),
    "H200": Hardware(989e12, 67e12, 4.8e12, 450e9),
}


def hardware_named(name: str) -> Hardware:
    if name not in HARDWARE:
        raise Error(f"There is no description of {name!r}.", suggest(str(name), HARDWARE))
    return HARDWARE[name]
