#include "phi_kernels/gpu/multi_tensor.cuh"

namespace paddle_ext {

using namespace gpu;

template <typename T>
struct TilePass : Totals<T> {
  static constexpr const bool* skip_update = nullptr;
};
struct FoldPass : TilePass<double> {};
template <typename T>
struct WeighPass : TilePass<T> {};

struct DeviceExp {
  PADDLE_EXT_INLINE float operator()(float x) const { return expf(x); }
  PADDLE_EXT_INLINE double operator()(double x) const { return exp(x); }
};

// A warp folds one row, or 32 columns over so many rows.
constexpr int kFoldedRows = 256;

template <typename T>
PADDLE_EXT_INLINE int64_t Units(const Tile<T>& t, const FoldPass&) {
  return t.rows + CeilDiv(t.columns, kWarp) * CeilDiv(t.rows, kFoldedRows);
}

template <typename T>
PADDLE_EXT_DEVICE void FoldRow(const Tile<T>& t, double* total, int64_t row) {
  ExpSum<T> own;
  for (int64_t block = 0; block * kBlock < t.columns; ++block) {
    const Window window = WindowOf(block, t.columns);
    Values<T> x = window.Load(t.logits + row * t.columns);
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      const bool is_match = window.offset + IndexOf(i) == row + t.diagonal;
      if (is_match || IndexOf(i) >= window.valid) x[i] = -INFINITY;
    }
    own.Add(x.at, DeviceExp());
  }
  const T peak = AcrossLanes(own.peak, [](T a, T b) { return a > b ? a : b; });
  const T sum = WarpSum(own.sum * DeviceExp()(own.peak - peak));
  if (Lane() == 0) *total = WithExpSum(*total, peak, sum);
}

template <typename T>
PADDLE_EXT_DEVICE void FoldColumn(const Tile<T>& t, double* total, int64_t first, int64_t column) {
  ExpSum<T> own;
  for (int64_t row = first; row < Min(first + kFoldedRows, t.rows); row += kPerLane) {
    T x[kPerLane];
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      const bool counts = row + i < t.rows && row + i + t.diagonal != column;
      x[i] = counts ? t.logits[(row + i) * t.columns + column] : -INFINITY;
    }
    own.Add(x, DeviceExp());
  }
  // Other warps add the column's other rows.
  auto* bits = reinterpret_cast<unsigned long long*>(total);
  for (unsigned long long seen = *bits, assumed = ~seen; seen != assumed;) {
    assumed = seen;
    const double merged = WithExpSum(BitCast<double>(assumed), own.peak, own.sum);
    seen = atomicCAS(bits, assumed, BitCast<unsigned long long>(merged));
  }
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const Tile<T>& t, const FoldPass& pass, int64_t unit) {
  if (unit < t.rows) return FoldRow(t, pass.of_rows + unit, unit);
  const int64_t strips = CeilDiv(t.columns, kWarp), patch = unit - t.rows;
  const int64_t column = patch % strips * kWarp + Lane();
  if (column >= t.columns) return;
  FoldColumn(t, pass.of_columns + column, patch / strips * kFoldedRows, column);
}

template <typename T>
PADDLE_EXT_INLINE int64_t Units(const Tile<T>& t, const WeighPass<T>&) {
  return t.rows * CeilDiv(t.columns, kBlock);
}

template <typename T>
PADDLE_EXT_DEVICE void Process(const Tile<T>& t, const WeighPass<T>& pass, int64_t unit) {
  const int64_t blocks = CeilDiv(t.columns, kBlock), row = unit / blocks;
  const Window window = WindowOf(unit % blocks, t.columns);
  T* logits = t.logits + row * t.columns;
  const Values<T> of_columns = window.Load(pass.of_columns);
  Values<T> x = window.Load(logits);
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    const bool is_match = window.offset + IndexOf(i) == row + t.diagonal;
    x[i] = is_match ? 0 : PairWeight(x[i], pass.of_rows[row], of_columns[i], DeviceExp());
  }
  window.Store(logits, x);
}

template <typename T>
void LaunchFold(Gpu gpu, const Tile<T>& tile, const Totals<double>& totals) {
  Launch(gpu, std::vector{tile}, FoldPass{{totals}});
}

template <typename T>
void LaunchWeigh(Gpu gpu, const Tile<T>& tile, const Totals<T>& totals) {
  Launch(gpu, std::vector{tile}, WeighPass<T>{{totals}});
}

template void LaunchFold(Gpu, const Tile<float>&, const Totals<double>&);
template void LaunchFold(Gpu, const Tile<double>&, const Totals<double>&);
template void LaunchWeigh(Gpu, const Tile<float>&, const Totals<float>&);
template void LaunchWeigh(Gpu, const Tile<double>&, const Totals<double>&);

}  // namespace paddle_ext
