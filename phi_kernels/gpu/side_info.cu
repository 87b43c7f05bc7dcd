// Units and sketches. No sum uses atomics, since tied weights must get the same bits everywhere.
#include "phi_kernels/gpu/codec.cuh"
#include "phi_kernels/gpu/multi_tensor.cuh"

namespace paddle_ext {

using namespace gpu;

// The squares of up to 256 elements, residuals included. They may lie in two blocks.
PADDLE_EXT_DEVICE Floats Squares(const MeasureTensor& t, const MeasureOptions& options,
                                 Window window) {
  Floats x = window.Load<float>(t.grad);
  const int64_t block = window.offset / kBlock;
  const int start = window.offset % kBlock;
  const bool straddles = start + window.valid > kBlock;
  const float *up = options.Up(t, block), *next_up = straddles ? options.Up(t, block + 1) : nullptr;
  const float *down = options.Down(t, block),
              *next_down = straddles ? options.Down(t, block + 1) : nullptr;
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    const int at = start + IndexOf(i);
    const auto read = [&](const float* first, const float* second) {
      const float* from = at < kBlock ? first : second;
      return from && IndexOf(i) < window.valid ? from[at % kBlock] : 0;
    };
    x[i] = BoundedSquare(x[i] + options.UpGain() * read(up, next_up)) +
           BoundedSquare(options.DownGain() * read(down, next_down));
  }
  return x;
}

PADDLE_EXT_DEVICE Window StripOf(const MeasureTensor& t, int64_t row, int64_t strip) {
  const Window in_row = WindowOf(strip, t.span.units.columns);
  return {row * t.span.units.columns + in_row.offset, in_row.valid};
}

PADDLE_EXT_INLINE int64_t Strips(const MeasureTensor& t) {
  return CeilDiv(t.span.units.columns, kBlock);
}

PADDLE_EXT_DEVICE void SketchChunk(const MeasureTensor& t, uint32_t key, int64_t chunk) {
  float sums[4] = {};
  const int64_t last = Min((chunk + 1) * kChunkBlocks, t.span.Blocks());
  for (int64_t block = chunk * kChunkBlocks; block < last; ++block) {
    const Floats x = Signs(key, block).Apply(WindowOf(block, t.span.numel).Load<float>(t.grad));
    PADDLE_EXT_FOR_EACH(i, kPerLane) sums[i % 4] += x[i];
  }
  PADDLE_EXT_FOR_EACH(i, 4) {
    sums[i] += FromLaneAt(kSketchSums / 4, sums[i]);
    if (Lane() < kSketchSums / 4) t.ChunkSums(chunk)[IndexOf(i)] = sums[i];
  }
}

// A unit is a row, or after the rows a chunk of the sketch.
struct RowPass : MeasureOptions {};

PADDLE_EXT_INLINE int64_t Units(const MeasureTensor& t, const RowPass&) {
  return t.RowPieces().rows + (t.sketch ? Chunks(t.span.numel) : 0);
}

PADDLE_EXT_DEVICE void Process(const MeasureTensor& t, const RowPass& pass, int64_t unit) {
  const int64_t rows = t.RowPieces().rows;
  if (unit >= rows) return SketchChunk(t, SketchKey(pass.seed, *t.span.step), unit - rows);
  float sum = 0;
  for (int64_t strip = 0; strip < Strips(t); ++strip) {
    const Floats x = Squares(t, pass, StripOf(t, unit, strip));
    PADDLE_EXT_FOR_EACH(i, kPerLane) sum += x[i];
  }
  sum = WarpSum(sum);
  if (Lane() == 0) t.span.units.codes[unit] = RowCode(t, sum);
}

// A unit is a strip of 256 columns in one piece.
struct ColumnPass : MeasureOptions {};

PADDLE_EXT_INLINE int64_t Units(const MeasureTensor& t, const ColumnPass&) {
  return t.RowPieces().Count() * Strips(t);
}

PADDLE_EXT_DEVICE void Process(const MeasureTensor& t, const ColumnPass& pass, int64_t unit) {
  const int64_t piece = unit / Strips(t), strip = unit % Strips(t);
  const Pieces pieces = t.RowPieces();
  Floats sums{};
  for (int64_t row = pieces.Begin(piece); row < pieces.Begin(piece + 1); ++row) {
    const float weight = WeightOfRow(t.span.units.codes[row]);
    if (weight == 0) continue;
    const Floats x = Squares(t, pass, StripOf(t, row, strip));
    PADDLE_EXT_FOR_EACH(i, kPerLane) sums[i] += x[i] * weight;
  }
  WindowOf(strip, t.span.units.columns).Store(t.PieceSums(piece), sums);
}

// A lane adds up one column, or after the columns one sum of the sketch.
struct TotalPass : MeasureOptions {};

PADDLE_EXT_INLINE int64_t Units(const MeasureTensor& t, const TotalPass&) {
  return CeilDiv(t.span.units.columns + (t.sketch ? kSketchSums : 0), kWarp);
}

PADDLE_EXT_DEVICE void Process(const MeasureTensor& t, const TotalPass&, int64_t unit) {
  const int64_t column = unit * kWarp + Lane(), sum = column - t.span.units.columns;
  if (sum < 0) EndColumn(t, column);
  if (sum >= 0 && sum < kSketchSums && t.sketch) EndSketchSum(t, sum);
}

void LaunchMeasure(Gpu gpu, const std::vector<MeasureTensor>& tensors,
                   const MeasureOptions& options) {
  Launch(gpu, tensors, RowPass{options});
  Launch(gpu, tensors, ColumnPass{options});
  Launch(gpu, tensors, TotalPass{options});
}

PADDLE_EXT_INLINE int64_t Units(const CombineTensor& t, const CombineOptions&) {
  return CeilDiv(t.words, kWarp);
}

PADDLE_EXT_DEVICE void Process(const CombineTensor& t, const CombineOptions& options,
                               int64_t unit) {
  if (const int64_t i = unit * kWarp + Lane(); i < t.words) CombineWord(t, options, i);
}

PADDLE_EXT_INLINE int64_t Units(const SketchTensor& t, const SketchOptions&) {
  return CeilDiv(t.count, kWarp);
}

PADDLE_EXT_DEVICE void Process(const SketchTensor& t, const SketchOptions& options, int64_t unit) {
  if (const int64_t i = unit * kWarp + Lane(); i < t.count) NormOfSketch(t, options, i);
}

template void Launch(Gpu, const std::vector<CombineTensor>&, const CombineOptions&);
template void Launch(Gpu, const std::vector<SketchTensor>&, const SketchOptions&);

}  // namespace paddle_ext
