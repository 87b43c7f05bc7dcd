#pragma once

#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/cpu/simd.h"
#include "phi_kernels/funcs/tile.h"

namespace paddle_ext::cpu {
namespace {

// Logits taken between two rescalings of a sum.
constexpr int kRun = 8;

// For x up to 0. Tiny results are 0, since denormals would slow the matrix products that follow.
template <typename T>
struct VectorExp {
  using V = Register<T>;

  PADDLE_EXT_INLINE V operator()(V x) const {
    constexpr bool kSingle = sizeof(T) == 4;
    // Adding 1.5 * 2^mantissa leaves the nearest integer in the low bits.
    constexpr T kRounder = kSingle ? 0x1.8p23 : 0x1.8p52;
    constexpr T kLn2High = 0.693359375, kLn2Low = -2.121944400546905827679e-4;
    using Word = std::conditional_t<kSingle, uint32_t, uint64_t>;
    const V rounded = x * T{M_LOG2E} + kRounder, twos = rounded - kRounder;
    const V rest = x - twos * kLn2High - twos * kLn2Low;
    const auto exponent = BitCast<Register<Word>>(rounded) + (kSingle ? 127 : 1023);
    const V result = Series<0>(rest, 1) * BitCast<V>(exponent << (kSingle ? 23 : 52));
    return x < T{kSingle ? -60 : -600} ? V{} : result;
  }

  template <int kPower>
  static PADDLE_EXT_INLINE V Series(V x, double coefficient) {
    const V term = V{} + static_cast<T>(coefficient);
    if constexpr (kPower == (sizeof(T) == 4 ? 6 : 12)) {
      return term;
    } else {
      return Series<kPower + 1>(x, coefficient / (kPower + 1)) * x + term;
    }
  }
};

// A matching pair, and whatever lies outside the tile, reads as -inf.
template <typename T>
PADDLE_EXT_INLINE Register<T> Negatives(const Tile<T>& t, int64_t row, int64_t column) {
  constexpr uint64_t kWidth = sizeof(Register<T>) / sizeof(T);
  const int64_t count = row < t.rows ? t.columns - column : 0, match = row + t.diagonal - column;
  const int64_t offset = row * t.columns + column;
  if (count >= int64_t{kWidth} && static_cast<uint64_t>(match) >= kWidth) {
    return Load<Register<T>>(t.logits + offset);
  }
  T lanes[kWidth];
  for (int64_t lane = 0; lane < int64_t{kWidth}; ++lane) {
    lanes[lane] = lane < count && lane != match ? t.logits[offset + lane] : -T{INFINITY};
  }
  return Load<Register<T>>(lanes);
}

// In sixteen sums at every vector width, so that all instruction sets round alike.
template <typename T>
PADDLE_EXT_LOOP void FoldRows(const Tile<T>& t, const Totals<double>& totals, int64_t begin,
                              int64_t end) {
  using V = Register<T>;
  constexpr int kWidth = sizeof(V) / sizeof(T);
  for (int64_t row = begin; row < end; ++row) {
    ExpSum<V, T> sums[16 / kWidth];
    for (int64_t column = 0; column < t.columns; column += 16 * kRun) {
      for (int part = 0; part < 16 / kWidth; ++part) {
        V run[kRun];
        PADDLE_EXT_UNROLL
        for (int i = 0; i < kRun; ++i) run[i] = Negatives(t, row, column + 16 * i + part * kWidth);
        sums[part].Add(run, VectorExp<T>());
      }
    }
    T peak = sums[0].peak[0];
    for (const auto& part : sums) {
      for (int lane = 0; lane < kWidth; ++lane) peak = -Min<T>(-peak, -part.peak[lane]);
    }
    double sum = 0;
    for (const auto& part : sums) {
      const V rescaled = part.sum * VectorExp<T>()(part.peak - peak);
      for (int lane = 0; lane < kWidth; ++lane) sum += rescaled[lane];
    }
    totals.of_rows[row] = WithExpSum(totals.of_rows[row], peak, sum);
  }
}

template <typename T>
PADDLE_EXT_LOOP void FoldColumns(const Tile<T>& t, const Totals<double>& totals, int64_t begin,
                                 int64_t end) {
  using V = Register<T>;
  constexpr int kWidth = sizeof(V) / sizeof(T);
  for (int64_t first = begin * kTileStrip; first < end * kTileStrip; first += kTileStrip) {
    const int size = Min(t.columns - first, kTileStrip);
    ExpSum<V, T> sums[kTileStrip / kWidth];
    for (int64_t row = 0; row < t.rows; row += kRun) {
      for (int column = 0; column < size; column += kWidth) {
        V run[kRun];
        PADDLE_EXT_UNROLL
        for (int i = 0; i < kRun; ++i) run[i] = Negatives(t, row + i, first + column);
        sums[column / kWidth].Add(run, VectorExp<T>());
      }
    }
    for (int i = 0; i < size; ++i) {
      double& total = totals.of_columns[first + i];
      total =
          WithExpSum(total, sums[i / kWidth].peak[i % kWidth], sums[i / kWidth].sum[i % kWidth]);
    }
  }
}

template <typename T>
PADDLE_EXT_LOOP void WeighRows(const Tile<T>& t, const Totals<T>& totals, int64_t begin,
                               int64_t end) {
  using V = Register<T>;
  for (int64_t row = begin; row < end; ++row) {
    T* logits = t.logits + row * t.columns;
    const T* of_columns = totals.of_columns;
    const V of_row = V{} + totals.of_rows[row];
    ForEachRegister<T>(t.columns, [&](int i, int count) PADDLE_EXT_LAMBDA {
      const V logit = Load<V>(logits + i, count), of_column = Load<V>(of_columns + i, count);
      Store(logits + i, PairWeight(logit, of_row, of_column, VectorExp<T>()), count);
    });
    if (const int64_t match = row + t.diagonal; match >= 0 && match < t.columns) logits[match] = 0;
  }
}

}  // namespace
}  // namespace paddle_ext::cpu
