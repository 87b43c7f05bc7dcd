// Units and sketches. No sum uses atomics, since tied weights must get the same bits everywhere.
#include "phi_kernels/gpu/codec.cuh"
#include "phi_kernels/gpu/multi_tensor.cuh"

namespace paddle_ext {

using namespace gpu;

// Of a residual that is held block by block. The window may lie in two blocks.
template <typename BlockAt>
PADDLE_EXT_DEVICE Floats LoadHeld(Window window, BlockAt block_at) {
  const int64_t block = window.offset / kBlock;
  const int start = window.offset % kBlock, in_first = Min(window.valid, kBlock - start);
  const float* first = block_at(block);
  Floats x = first ? Window{start, in_first}.Load(first) : Floats{};
  if (const float* second = in_first < window.valid ? block_at(block + 1) : nullptr) {
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      if (IndexOf(i) >= in_first && IndexOf(i) < window.valid) x[i] = second[IndexOf(i) - in_first];
    }
  }
  return x;
}

// The gains are constant, but take a division and a root.
struct MeasurePass : MeasureOptions {
  float up_gain = UpGain(), down_gain = DownGain();
};

// The squares of up to 256 elements, residuals included.
PADDLE_EXT_DEVICE Floats Squares(const MeasureTensor& t, const MeasurePass& pass, Window window) {
  const Floats up = pass.HasWholeUp(t)
                        ? window.Load<float>(t.up_residual)
                        : LoadHeld(window, [&](int64_t block) { return pass.Up(t, block); });
  const Floats down = LoadHeld(window, [&](int64_t block) { return pass.Down(t, block); });
  Floats x = window.Load<float>(t.grad);
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    x[i] = BoundedSquare(x[i] + pass.up_gain * up[i]) + BoundedSquare(pass.down_gain * down[i]);
  }
  return x;
}

// A warp reads as many whole rows at once as fit in a block, or else a strip of 256 columns of one.
PADDLE_EXT_INLINE int RowsAtOnce(const MeasureTensor& t) {
  const int64_t columns = t.span.units.columns;
  return columns && columns < kBlock ? kBlock / static_cast<int>(columns) : 1;
}

PADDLE_EXT_INLINE int64_t Strips(const MeasureTensor& t) {
  return CeilDiv(t.span.units.columns, kBlock);
}

// The rows from `row` on, but before `end`.
PADDLE_EXT_DEVICE Window StripOf(const MeasureTensor& t, int64_t row, int64_t end, int64_t strip) {
  const Window in_row = WindowOf(strip, t.span.units.columns);
  const int rows = Min<int64_t>(end - row, RowsAtOnce(t));
  return {row * t.span.units.columns + in_row.offset, rows * in_row.valid};
}

// Where the warps of a thread block leave their values for other lanes to add up.
PADDLE_EXT_DEVICE const float* Share(const Floats& x) {
  alignas(16) __shared__ float blocks[kWarps * kBlock];
  Window{threadIdx.x / kWarp * kBlock, kBlock}.Store(blocks, x);
  return blocks;
}

// A thread block takes a chunk.
PADDLE_EXT_DEVICE void SketchChunk(const MeasureTensor& t, const MeasurePass& pass, int64_t unit) {
  constexpr int kBlocks = kChunkBlocks / kWarps;
  Floats grads[kBlocks], sums{};
  LoadBlocks(grads, t.grad, unit * kBlocks, t.span.numel);
  if (pass.found && !AllWithin(grads, pass.limit)) *pass.found = true;
  const uint32_t key = t.Key(pass.seed);
  PADDLE_EXT_FOR_EACH(part, kBlocks) {
    Floats x = Signs(key, unit * kBlocks + part).Apply(grads[part]);
    // The warp then holds 128 consecutive values, four to a lane, and rotates them.
    PADDLE_EXT_FOR_EACH(i, 4) x[i] += x[i + 4];
    const int shift = SketchShift(key, unit * kBlocks + part);
    PADDLE_EXT_FOR_EACH(i, 4) {
      const int from = (4 * Lane() + i - shift) & (4 * kWarp - 1);
      // Every lane asks for the same one of the four. An index would move them to memory.
      const float asked = from & 2 ? (from & 1 ? x[3] : x[2]) : (from & 1 ? x[1] : x[0]);
      sums[i] += FromLane(from / 4, asked);
    }
  }
  const float* shared = Share(sums);
  __syncthreads();
  if (threadIdx.x >= kSketchSums) return;
  float sum = 0;
  for (int at = threadIdx.x; at < kWarps * kBlock; at += kSketchSums) sum += shared[at];
  t.ChunkSums(unit / kWarps)[threadIdx.x] = sum;
}

PADDLE_EXT_DEVICE void MeasureRows(const MeasureTensor& t, const MeasurePass& pass, int64_t unit) {
  const int64_t first = unit * RowsAtOnce(t), rows = t.RowPieces().rows;
  if (first >= rows) return;
  Floats sums{};
#pragma unroll 1
  for (int64_t strip = 0; strip < Strips(t); ++strip) {
    const Floats x = Squares(t, pass, StripOf(t, first, rows, strip));
    PADDLE_EXT_FOR_EACH(i, kPerLane) sums[i] += x[i];
  }
  float sum = 0;
  if (RowsAtOnce(t) == 1) {
    PADDLE_EXT_FOR_EACH(i, kPerLane) sum += sums[i];
    sum = WarpSum(sum);
    if (Lane() == 0) t.span.units.codes[first] = RowCode(t, sum);
    return;
  }
  const float* own = Share(sums) + threadIdx.x / kWarp * kBlock;
  __syncwarp();
  const int columns = t.span.units.columns, count = Min<int64_t>(rows - first, RowsAtOnce(t));
  for (int row = Lane(); row < count; row += kWarp, sum = 0) {
    for (int column = 0; column < columns; ++column) sum += own[row * columns + column];
    t.span.units.codes[first + row] = RowCode(t, sum);
  }
}

// The sketch follows the rows in the same launch, while a small tensor is still in the L2 cache.
struct RowPass : MeasurePass {};

PADDLE_EXT_INLINE int64_t RowUnits(const MeasureTensor& t) {
  return CeilDiv(t.RowPieces().rows, RowsAtOnce(t) * kWarps) * kWarps;
}

PADDLE_EXT_INLINE int64_t Units(const MeasureTensor& t, const RowPass&) {
  return RowUnits(t) + (t.sketch ? Chunks(t.span.numel) * kWarps : 0);
}

PADDLE_EXT_DEVICE void Process(const MeasureTensor& t, const RowPass& pass, int64_t unit) {
  const int64_t rows = RowUnits(t);
  unit < rows ? MeasureRows(t, pass, unit) : SketchChunk(t, pass, unit - rows);
}

// A thread block takes a strip of one piece.
struct ColumnPass : MeasurePass {};

template <>
inline constexpr int gpu::kResident<ColumnPass> = 2;

PADDLE_EXT_INLINE int64_t Units(const MeasureTensor& t, const ColumnPass&) {
  return t.RowPieces().Count() * Strips(t) * kWarps;
}

PADDLE_EXT_DEVICE void Process(const MeasureTensor& t, const ColumnPass& pass, int64_t unit) {
  const int64_t piece = unit / kWarps / Strips(t), strip = unit / kWarps % Strips(t);
  const Pieces pieces = t.RowPieces();
  const int64_t end = pieces.Begin(piece + 1);
  const int at_once = RowsAtOnce(t), width = WindowOf(strip, t.span.units.columns).valid;
  Floats sums{};
#pragma unroll 1
  for (int64_t row = pieces.Begin(piece) + unit % kWarps * at_once; row < end;
       row += kWarps * at_once) {
    const uint8_t* codes = t.span.units.codes + row;
    const uint32_t first_code = *codes;
    const Window window = StripOf(t, row, end, strip);
    const Floats x = Squares(t, pass, window);
    if (at_once == 1) {
      const float weight = WeightOfRow(first_code);
      PADDLE_EXT_FOR_EACH(i, kPerLane) sums[i] += x[i] * weight;
    } else {
      PADDLE_EXT_FOR_EACH(i, kPerLane) {
        if (IndexOf(i) < window.valid) sums[i] += x[i] * WeightOfRow(codes[IndexOf(i) / width]);
      }
    }
  }
  const float* shared = Share(sums);
  __syncthreads();
  float sum = 0;
  PADDLE_EXT_FOR_EACH(warp, kWarps) sum += shared[warp * kBlock + threadIdx.x];
  if (at_once > 1) sum = SumOverThreads(sum, width);
  if (static_cast<int>(threadIdx.x) < width) t.PieceSums(piece)[strip * kBlock + threadIdx.x] = sum;
}

// A thread block adds up 8 sums of the sketch, or after those 8 columns: one sector of memory.
struct TotalPass : MeasurePass {};
constexpr int kTotalled = 8;

PADDLE_EXT_INLINE int64_t Units(const MeasureTensor& t, const TotalPass&) {
  return CeilDiv(t.Sums() + t.span.units.columns, kTotalled) * kWarps;
}

PADDLE_EXT_DEVICE void Process(const MeasureTensor& t, const TotalPass&, int64_t unit) {
  const int64_t index = unit / kWarps * kTotalled + threadIdx.x % kTotalled;
  const int64_t column = index - t.Sums(), columns = t.span.units.columns;
  const auto add_up = [](const float* parts, int64_t count, int64_t width) {
    return StridedSum(parts, threadIdx.x / kTotalled * width, kThreads / kTotalled * width,
                      count * width);
  };
  float total = 0;
  if (column < 0) {
    total = add_up(t.ChunkSums(0) + index, Chunks(t.span.numel) << t.folds, t.Sums());
  } else if (column < columns) {
    total = add_up(t.PieceSums(0) + column, t.RowPieces().Count(), columns);
  }
  total = SumOverThreads(total, kTotalled);
  if (threadIdx.x >= kTotalled) return;
  if (column < 0) {
    t.SetSum(index, total);
  } else if (column < columns) {
    SetColumnCode(t, column, total);
  }
}

void LaunchMeasure(Gpu gpu, const std::vector<MeasureTensor>& tensors,
                   const MeasureOptions& options) {
  Launch(gpu, tensors, RowPass{{options}});
  Launch(gpu, tensors, ColumnPass{{options}});
  Launch(gpu, tensors, TotalPass{{options}});
  LaunchTokens(gpu, tensors, options);
}

PADDLE_EXT_INLINE int64_t Units(const CombineTensor& t, const CombineOptions&) {
  return CeilDiv(t.words, kWarp);
}

PADDLE_EXT_DEVICE void Process(const CombineTensor& t, const CombineOptions& options,
                               int64_t unit) {
  if (const int64_t i = unit * kWarp + Lane(); i < t.words) CombineWord(t, options, i);
}

PADDLE_EXT_INLINE int64_t Units(const SketchTensor&, const SketchOptions&) { return 1; }

PADDLE_EXT_DEVICE void Process(const SketchTensor& t, const SketchOptions& options, int64_t) {
  if (Lane() == 0) NormOfSketch(t, options);
}

template void Launch(Gpu, const std::vector<CombineTensor>&, const CombineOptions&);
template void Launch(Gpu, const std::vector<SketchTensor>&, const SketchOptions&);

}  // namespace paddle_ext
