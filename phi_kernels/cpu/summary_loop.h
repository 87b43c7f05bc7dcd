#pragma once

#include "phi_kernels/cpu/convert.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/funcs/summary.h"

namespace paddle_ext::cpu {
namespace {

// Every count and extreme of one chunk, which stays in the cache while the bounds are tried.
template <typename T>
PADDLE_EXT_INLINE void CountChunk(const T* x, int size, const SummaryOptions& options,
                                  double* row) {
  using V = Register<T>;
  using Counts = decltype(V{} == V{});
  constexpr int kWidth = sizeof(V) / sizeof(T);
  const int whole = size / kWidth * kWidth;
  const auto count = [&](int column, auto matches) PADDLE_EXT_LAMBDA {
    Counts counts{};
    for (int i = 0; i < whole; i += kWidth) counts -= matches(Load<V>(x + i));
    int64_t total = 0;
    for (int lane = 0; lane < kWidth; ++lane) total += counts[lane];
    for (int i = whole; i < size; ++i) total += matches(x[i]);
    row[column] += total;
  };
  V high = V{} - T{INFINITY}, low = V{} + T{INFINITY};
  for (int i = 0; i < size; i += kWidth) {
    // Repeating an element in the spare lanes changes no extreme.
    V v = V{} + x[i];
    if (i < whole) {
      v = Load<V>(x + i);
    } else {
      __builtin_memcpy(&v, x + i, (size - i) * sizeof(T));
    }
    high = v > high ? v : high, low = v < low ? v : low;
  }
  for (int lane = 0; lane < kWidth; ++lane) {
    row[kMax] = high[lane] > row[kMax] ? high[lane] : row[kMax];
    row[kMin] = Min<double>(low[lane], row[kMin]);
  }
  // Any value that is not finite has shown in the squares.
  if (!(row[kSquares] < INFINITY)) {
    count(kNans, [](auto v) PADDLE_EXT_LAMBDA { return v != v; });
    count(kInfinities,
          [](auto v) PADDLE_EXT_LAMBDA { return (v == T{INFINITY}) | (v == -T{INFINITY}); });
  }
  count(kZeros, [](auto v) PADDLE_EXT_LAMBDA { return v == 0; });
  for (int i = 0; i < options.bound_count; ++i) {
    count(kAtMost + i,
          [bound = T{options.bounds[i]}](auto v) PADDLE_EXT_LAMBDA { return v <= bound; });
  }
}

// In double, where no float's square overflows, and in sixteen sums at every vector width.
template <typename T>
PADDLE_EXT_INLINE double SumOfSquares(const T* x, int size) {
  constexpr int kWidth = kLanes / 2;
  Vector<double, kWidth> sums[16 / kWidth] = {};
  const int whole = size / 16 * 16;
  for (int i = 0; i < whole; i += 16) {
    Prefetch(x + i, 4096);
    PADDLE_EXT_UNROLL
    for (int part = 0; part < 16 / kWidth; ++part) {
      const auto v = __builtin_convertvector(Load<Vector<T, kWidth>>(x + i + part * kWidth),
                                             Vector<double, kWidth>);
      sums[part] += v * v;
    }
  }
  double total = 0;
  for (int lane = 0; lane < 16; ++lane) total += sums[lane / kWidth][lane % kWidth];
  for (int i = whole; i < size; ++i) total += double{x[i]} * x[i];
  return total;
}

template <typename T>
void SummariseAs(const SummaryTensor& t, const SummaryOptions& options, int64_t begin,
                 int64_t end) {
  constexpr int64_t kChunk = 2048;
  alignas(64) T scratch[kChunk];
  for (int64_t offset = begin; offset < end; offset += kChunk) {
    const int size = Min(end - offset, kChunk);
    const T* x = Widen(t.x, offset, size, scratch);
    t.row[kSquares] += SumOfSquares(x, size);
    CountChunk(x, size, options, t.row);
  }
}

// Adds the elements [begin, end) to the row.
PADDLE_EXT_LOOP void Summarise(const SummaryTensor& t, const SummaryOptions& options, int64_t begin,
                               int64_t end) {
  (t.x.dtype == DType::kFloat64 ? SummariseAs<double> : SummariseAs<float>)(t, options, begin, end);
}

}  // namespace
}  // namespace paddle_ext::cpu
