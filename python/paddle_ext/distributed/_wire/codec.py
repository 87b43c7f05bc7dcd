"""The codecs, and how a tensor is encoded with one."""

from dataclasses import dataclass

BLOCK = 256
# Sums over a tensor keep one number for each chunk of this many elements.
CHUNK = 32 * BLOCK
# Adam's v gets no rho in a tensor's first steps, which would then be too long and mostly noise.
UNCORRECTED_STEPS = 5


@dataclass(frozen=True)
class Codec:
    name: str
    # For each element. The ops know a codec by this number.
    bits: int
    # A packet's squared error, over its block's squared norm.
    noise: float

    @property
    def packet_bytes(self) -> int:
        """With the block's scale, unless it is dense."""
        return BLOCK * self.bits // 8 + (2 if self.noise else 0)

    @property
    def needs_correction(self) -> bool:
        """At 4 bits the noise is smaller than the error of the sketch that would correct for it."""
        return self.noise > 0.1


BINARY = Codec("binary", 1, 0.57)
TERNARY = Codec("ternary", 2, 0.24)
FOUR_BIT = Codec("4-bit", 4, 0.0114)
DENSE = Codec("dense", 32, 0.0)
BY_BITS = {codec.bits: codec for codec in (BINARY, TERNARY, FOUR_BIT, DENSE)}


@dataclass(frozen=True)
class Encoding:
    codec: Codec
    # Whether a matrix is sent in its units, as an update that divides by past gradients needs.
    units: bool = False
    # Whether a vocabulary matrix gets a rho for each token, as Adam's v needs.
    by_tokens: bool = False
    # Whether a block's owner sends an update's direction down, in place of the mean gradient.
    sends_direction: bool = False
    # Whether a thin matrix's codes travel as half a byte each.
    narrows: bool = False

    def dense(self) -> "Encoding":
        return Encoding(DENSE, sends_direction=self.sends_direction)

    def four_bit(self) -> "Encoding":
        return Encoding(FOUR_BIT, self.units) if self.codec.needs_correction else self


def blocks_of(numel: int) -> int:
    return -(-numel // BLOCK)
