// The units of a matrix. The rotation spreads a block's noise evenly, so a small row or column
// would get more noise than signal. Each element is therefore divided by the product of its
// row's and its column's unit before the codec, and multiplied by it afterwards.
#pragma once

#include "phi_kernels/funcs/codec.h"

namespace paddle_ext {

struct MatrixUnits {
  uint8_t* codes;  // a byte for each row, and then for each column; null where all units are 1
  int64_t columns;
};

// The codes 128, 129, 130, 131, ... stand for 1, 1.5, 2, 3, ..., and 0 stands for 0.
template <typename Real, typename Bits>
PADDLE_EXT_INLINE Real UnitOfCode(Bits code) {
  return BitCast<Real>(code == 0 ? code : (code << 22) + (63u << 23));
}

// Roots under 2^-60 count as zero, since their squares would soon be denormal.
PADDLE_EXT_INLINE uint8_t CodeOfMeanSquare(float mean_square) {
  const int code =
      static_cast<int>((BitCast<uint32_t>(Sqrt(mean_square)) + (1u << 21)) >> 22) - 126;
  return code < 8 ? 0 : Min(code, 255);
}

// Bounded, so that no sum of squares overflows. The block's scale makes up for too small a unit.
template <typename V>
PADDLE_EXT_INLINE V BoundedSquare(V x) {
  return AtMost(x * x, 0x1p96f);
}

// An element whose unit is 0 is not sent. The bound keeps a stray residual from overflowing.
template <typename V>
PADDLE_EXT_INLINE V InUnits(V x, V unit) {
  return unit > 0 ? Clamped(x / unit, -0x1p30f, 0x1p30f) : 0.0f;
}

// Adam's direction has no scale of its own, so it needs to know only which elements are sent.
template <typename V>
PADDLE_EXT_INLINE V DirectionUnit(V unit) {
  return unit > 0 ? V{} + 1.0f : V{};
}

// The residual, given the codec's error in units. An element that was not sent had no gradient to
// speak of, but may still owe a direction.
template <typename V>
PADDLE_EXT_INLINE V ResidualFromUnits(V error, V unit, V owed, bool is_direction) {
  return is_direction ? (unit > 0 ? error : owed) : error * unit;
}

}  // namespace paddle_ext
