#include "phi_kernels/gpu/marks.cuh"
#include "phi_kernels/gpu/multi_tensor.cuh"

namespace paddle_ext {

using namespace gpu;

// So many blocks share one round of shuffles and atomics.
constexpr int kMarkedBlocks = 8;

PADDLE_EXT_INLINE int64_t Units(const MarkTensor& t, const MarkOptions&) {
  return CeilDiv(t.Units(), kMarkedBlocks);
}

PADDLE_EXT_DEVICE void Process(const MarkTensor& t, const MarkOptions&, int64_t group) {
  int added = 0, unmarked = 0;
  const int64_t end = Min((group + 1) * kMarkedBlocks, t.Units());
  for (int64_t unit = group * kMarkedBlocks; unit < end; ++unit) {
    const int64_t block = t.BlockOf(unit), word = block * kMarkWords + Lane() % kMarkWords;
    const Window window = WindowOf(block, t.numel);
    const Values<float> x = window.Load<float>(t.x);
    const uint32_t before = t.marks ? t.marks[word] : 0;
    uint32_t after = before;
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      if (before & MarkOf(i) || IndexOf(i) >= window.valid) continue;
      if (x[i] != 0) after |= MarkOf(i);
      added += x[i] != 0, unmarked += x[i] == 0;
    }
    after |= FromLaneAt(8, after);
    after |= FromLaneAt(16, after);
    if (t.marks && Lane() < kMarkWords && after != before) t.marks[word] = after;
  }
  const unsigned long long totals[] = {static_cast<unsigned long long>(WarpSum(added)),
                                       static_cast<unsigned long long>(WarpSum(unmarked))};
  PADDLE_EXT_FOR_EACH(i, 2) {
    if (Lane() == 0 && totals[i]) atomicAdd(t.counts + i, totals[i]);
  }
}

PADDLE_EXT_INLINE int64_t Units(const MarkTensor& t, const KeepOptions&) { return t.Units(); }

template <typename T>
PADDLE_EXT_DEVICE void KeepAs(const MarkTensor& t, Window window, uint32_t marks) {
  Values<T> x = window.Load<T>(t.x);
  PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] = marks & MarkOf(i) ? x[i] : 0;
  window.Store(t.x, x);
}

PADDLE_EXT_DEVICE void Process(const MarkTensor& t, const KeepOptions&, int64_t block) {
  const uint32_t marks = OwnMarks(t.marks, block);
  if (marks == ~0u) return;
  const Window window = WindowOf(block, t.numel);
  t.x.dtype == DType::kFloat64 ? KeepAs<double>(t, window, marks) : KeepAs<float>(t, window, marks);
}

template void Launch(Gpu, const std::vector<MarkTensor>&, const MarkOptions&);
template void Launch(Gpu, const std::vector<MarkTensor>&, const KeepOptions&);

void LaunchSketchAndMark(Gpu gpu, const std::vector<MeasureTensor>& sketches,
                         const MeasureOptions& options, const std::vector<MarkTensor>& marks) {
  LaunchMeasure(gpu, sketches, options);
  Launch(gpu, marks, MarkOptions{});
}

}  // namespace paddle_ext
