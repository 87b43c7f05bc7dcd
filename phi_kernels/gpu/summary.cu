#include "phi_kernels/gpu/multi_tensor.cuh"

namespace paddle_ext {

using namespace gpu;

struct ResetPass : SummaryOptions {
  const bool* skip_update;
};

struct SummaryPass : SummaryOptions {
  const bool* skip_update;
};

PADDLE_EXT_INLINE int64_t Units(const SummaryTensor&, const ResetPass&) { return 0; }
PADDLE_EXT_DEVICE void Process(const SummaryTensor&, const ResetPass&, int64_t) {}
PADDLE_EXT_DEVICE void Finish(const SummaryTensor& t, const ResetPass& pass) {
  if (Lane() == 0) ResetSummary(t.row, pass);
}

template <>
inline constexpr int gpu::kResident<SummaryPass> = 2;

// So many blocks share one round of shuffles and atomics.
constexpr int kSummaryBlocks = 4;

PADDLE_EXT_INLINE int64_t Units(const SummaryTensor& t, const SummaryPass&) {
  return CeilDiv(t.numel, kSummaryBlocks * kBlock);
}

// Doubles with the sign bit clear sort as signed integers, and the others in reverse as unsigned.
PADDLE_EXT_DEVICE void AtomicExtreme(double* target, double x, bool larger) {
  const long long bits = BitCast<long long>(x);
  auto* as_signed = reinterpret_cast<long long*>(target);
  auto* as_unsigned = reinterpret_cast<unsigned long long*>(target);
  if (bits >= 0) {
    larger ? atomicMax(as_signed, bits) : atomicMin(as_signed, bits);
  } else {
    const unsigned long long reversed = bits;
    larger ? atomicMin(as_unsigned, reversed) : atomicMax(as_unsigned, reversed);
  }
}

template <typename T>
PADDLE_EXT_DEVICE void SummariseAs(const SummaryTensor& t, const SummaryPass& pass, int64_t unit) {
  Values<T> x[kSummaryBlocks];
  LoadBlocks(x, t.x, unit * kSummaryBlocks, t.numel);
  const int valid = Min<int64_t>(t.numel - unit * kSummaryBlocks * kBlock, kSummaryBlocks * kBlock);
  const auto for_each = [&](auto visit) {
    PADDLE_EXT_FOR_EACH(part, kSummaryBlocks) {
      PADDLE_EXT_FOR_EACH(i, kPerLane) {
        if (part * kBlock + IndexOf(i) < valid) visit(x[part][i]);
      }
    }
  };
  const auto count = [&](int column, auto matches) {
    int total = 0;
    for_each([&](T v) { total += matches(v); });
    total = WarpSum(total);
    if (Lane() == 0 && total) atomicAdd(t.row + column, static_cast<double>(total));
  };
  const auto higher = [](T a, T b) { return b > a ? b : a; };
  const auto lower = [](T a, T b) { return b < a ? b : a; };
  T high = -INFINITY, low = INFINITY;
  double squares = 0;
  for_each([&](T v) { high = higher(high, v), low = lower(low, v), squares += double{v} * v; });
  high = AcrossLanes(high, higher), low = AcrossLanes(low, lower), squares = WarpSum(squares);
  if (Lane() == 0) {
    AtomicExtreme(t.row + kMax, high, true);
    AtomicExtreme(t.row + kMin, low, false);
    atomicAdd(t.row + kSquares, squares);
  }
  // Any value that is not finite has shown in the squares.
  if (!(squares < INFINITY)) {
    count(kNans, [](T v) { return v != v; });
    count(kInfinities, [](T v) { return v == INFINITY || v == -INFINITY; });
  }
  count(kZeros, [](T v) { return v == 0; });
  for (int i = 0; i < pass.bound_count; ++i) {
    count(kAtMost + i, [bound = T{pass.bounds[i]}](T v) { return v <= bound; });
  }
}

PADDLE_EXT_DEVICE void Process(const SummaryTensor& t, const SummaryPass& pass, int64_t unit) {
  t.x.dtype == DType::kFloat64 ? SummariseAs<double>(t, pass, unit)
                               : SummariseAs<float>(t, pass, unit);
}

void LaunchSummary(Gpu gpu, const std::vector<SummaryTensor>& tensors,
                   const SummaryOptions& options) {
  Launch(gpu, tensors, ResetPass{options, nullptr});
  Launch(gpu, tensors, SummaryPass{options, nullptr});
}

}  // namespace paddle_ext
