"""The codecs, and how a tensor is encoded with one."""

from dataclasses import dataclass

BLOCK = 256
# Sums over a tensor keep one number for each chunk of this many elements.
CHUNK = 32 * BLOCK
# Adam's v gets no rho in a tensor's first steps, which would then be too long and mostly noise.
UNCORRECTED_STEPS = 5
# This leaves room for a residual hundreds of times the gradient, under the rotation's gain of 4096.
LARGEST_GRADIENT = 1e32
# This is for an optimizer that keeps squares, which must fit a float32.
LARGEST_SQUARED_GRADIENT = 1e19


@dataclass(frozen=True)
class Codec:
    name: str
    # For each element. The ops know a codec by this number.
    bits: int
    # A packet's squared error, over its block's squared norm.
    noise: float

    @property
    def packet_bytes(self) -> int:
        """They include the block's scale, unless it is dense."""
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
    # Whether a matrix has row and column scales, as an update that divides by past gradients needs.
    has_scales: bool = False
    # Whether a vocabulary matrix gets a rho for each token, as Adam's v needs.
    by_tokens: bool = False
    # Whether a block's owner sends an update's direction, in place of the mean gradient.
    sends_direction: bool = False
    # Whether a thin matrix's scales travel as half a byte each.
    packs_scales: bool = False
    # Under sharding the weights' deltas have this codec, if not that of the gradients.
    delta_codec: Codec | None = None

    def dense(self) -> "Encoding":
        return Encoding(DENSE, sends_direction=self.sends_direction)

    def codec_of_deltas(self, falls_back: bool) -> Codec:
        return self.four_bit().codec if falls_back else self.delta_codec or self.codec

    def four_bit(self) -> "Encoding":
        return Encoding(FOUR_BIT, self.has_scales) if self.codec.needs_correction else self


@dataclass(frozen=True)
class Precision:
    """One exchange departs from its entries' encodings in these ways."""

    # Whether each tensor's true norm is estimated.
    has_sketches: bool = False
    # Whether all go at 4 bits or more, and leave no residual.
    falls_back: bool = False
    # The positions of the entries that go at 4 bits in any case, and of those that go as float32.
    four_bit: frozenset[int] = frozenset()
    dense: frozenset[int] = frozenset()

    def encoding(self, position: int, usual: Encoding) -> Encoding:
        if position in self.dense:
            return usual.dense()
        return usual.four_bit() if self.falls_back or position in self.four_bit else usual


def blocks_of(numel: int) -> int:
    return -(-numel // BLOCK)
