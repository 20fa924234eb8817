"""Random numbers that are a function of an index and a seed, so they are the same on every device."""

from torch import Tensor


def random_bits(indices: Tensor, seed: int | Tensor) -> Tensor:
    """Return 31 random bits for each index. A tensor of seeds is broadcast against the indices."""
    low_bits = (1 << 31) - 1
    mixed = (indices + (seed & low_bits)).bitwise_and_(low_bits)
    for key in (seed >> 31 & low_bits, 0):
        mixed = (mixed ^ mixed >> 15 ^ key).mul_(0x2C1B3C6D).bitwise_and_(low_bits)
    return (mixed ^ mixed >> 13).mul_(0x297A2D39).bitwise_and_(low_bits)
