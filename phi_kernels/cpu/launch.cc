#include "phi_kernels/cpu/launch.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <numeric>

#include "phi_kernels/cpu/runtime.h"

namespace paddle_ext {
namespace {

template <typename Options>
bool Skips(const Options& options) {
  return options.skip_update && *options.skip_update;
}

template <typename Tensor, typename Measure>
auto ForEach(const std::vector<Tensor>& tensors, Measure measure) {
  std::vector<decltype(measure(tensors[0]))> results;
  results.reserve(tensors.size());
  for (const Tensor& t : tensors) results.push_back(measure(t));
  return results;
}

// Runs a stage of the exchange, whose unit of work is `blocks_per_unit` blocks.
template <typename Tensor, typename Options>
void RunStage(cpu::Loop<Tensor, Options> loop, const std::vector<Tensor>& tensors,
              const Options& options, int64_t blocks_per_unit = 1) {
  if (Skips(options)) return;
  cpu::ParallelFor(
      ForEach(tensors, [&](const Tensor& t) { return CeilDiv(t.span.Blocks(), blocks_per_unit); }),
      kBlock * blocks_per_unit,
      [&](size_t i, int64_t begin, int64_t end) { loop(tensors[i], options, begin, end); });
}

template <typename Tensor, typename Options>
void RunApply(cpu::Loop<Tensor, Options> loop, const std::vector<Tensor>& tensors,
              const Options& options) {
  RunStage(loop, tensors, options);
  for (const Tensor& t : tensors) *t.span.step += !Skips(options);
}

template <typename Tensor, typename Options>
void RunInChunks(cpu::Loop<Tensor, Options> loop, const std::vector<Tensor>& tensors,
                 const Options& options) {
  cpu::ParallelFor(
      ForEach(tensors, [](const auto& t) { return CeilDiv(t.numel, cpu::kAdamChunk); }),
      cpu::kAdamChunk,
      [&](size_t i, int64_t begin, int64_t end) { loop(tensors[i], options, begin, end); });
}

// Adds up a vocabulary matrix's pieces.
template <typename Tensor>
void EndTokens(const Tensor& t) {
  if (!t.HasTokens()) return;
  const Vocabulary matrix(t.span);
  const int64_t width = matrix.TokensPerPiece();
  std::vector<float> totals(matrix.Tokens() + width);
  for (int64_t piece = 0; piece < matrix.Pieces(); ++piece) {
    float* own = &totals[matrix.FirstToken(piece)];
    for (int64_t i = 0; i < width; ++i) own[i] += t.token_sums[piece * width + i];
  }
  for (int64_t token = 0; token < matrix.Tokens(); ++token) t.EndToken(token, totals[token]);
}

// Runs two loops on these tensors' chunks in turns, so that the second finds them in the cache.
template <typename First, typename Second>
void RunInTurns(const std::vector<MeasureTensor>& sketches, First first, Second second) {
  constexpr int64_t kChunksInTurn = 4;
  cpu::ParallelFor(ForEach(sketches, cpu::MeasureUnits), kChunkBlocks * kBlock,
                   [&](size_t i, int64_t begin, int64_t end) {
                     for (int64_t from = begin; from < end; from += kChunksInTurn) {
                       const int64_t to = Min(from + kChunksInTurn, end);
                       first(i, from, to);
                       second(i, from, to);
                     }
                   });
}

void EndMeasure(const MeasureTensor& t) {
  for (int sum = 0; sum < t.Sums(); ++sum) EndSketchSum(t, sum);
  EndColumns(t);
  EndTokens(t);
}

void EndChunks(const DecodeTensor& t) {
  EndDecode(t, t.norm ? std::accumulate(t.squares, t.squares + Chunks(t.span.numel), 0.0) : 0);
  EndTokens(t);
}

template <typename T>
const cpu::TypedLoops<T>& TypedLoops() {
  return cpu::ActiveLoops();
}

}  // namespace

template <typename T>
static void Run(const std::vector<AsgdTensor<T>>& tensors, const AsgdOptions<T>& options) {
  if (Skips(options)) return;
  const auto steps = ForEach(tensors, [&](const auto& t) { return PlanAsgdStep(t, options); });
  cpu::ParallelFor(ForEach(tensors, [](const auto& t) { return CeilDiv(t.numel, kAsgdChunk); }),
                   kAsgdChunk, [&](size_t i, int64_t begin, int64_t end) {
                     TypedLoops<T>().AsgdChunks(tensors[i], steps[i], begin, end);
                   });
  for (size_t i = 0; i < tensors.size(); ++i) EndAsgdStep(tensors[i], steps[i].slot);
}

template <typename T>
static void Run(const std::vector<MomentumTensor<T>>& tensors, const MomentumOptions<T>& options) {
  RunApply(TypedLoops<T>().MomentumBlocks, tensors, options);
}

template <typename T>
static void Run(const std::vector<AdamwTensor<T>>& tensors, const AdamwOptions<T>& options) {
  if (Skips(options)) return;
  RunApply(TypedLoops<T>().AdamwBlocks, tensors, options);
  for (const auto& t : tensors) EndAdamw(t, options);
}

template <typename T>
static void Run(const std::vector<DescentTensor>& tensors, const DescentOptions<T>& options) {
  RunApply(TypedLoops<T>().DescendBlocks, tensors, options);
}

template <typename T>
static void Run(const std::vector<AdamTensor<T>>& tensors, const AdamOptions<T>& options) {
  if (Skips(options)) return;
  RunInChunks(TypedLoops<T>().AdamChunks, tensors, options);
  for (const auto& t : tensors) EndAdamStep(t, options);
}

template <typename T>
static void Run(const std::vector<PlainMomentumTensor<T>>& tensors,
                const PlainMomentumOptions<T>& options) {
  if (!Skips(options)) RunInChunks(TypedLoops<T>().MomentumChunks, tensors, options);
}

template <typename T>
void LaunchFold(Cpu, const Tile<T>& tile, const Totals<double>& totals) {
  cpu::ParallelFor({tile.rows}, tile.columns, [&](size_t, int64_t begin, int64_t end) {
    TypedLoops<T>().FoldRows(tile, totals, begin, end);
  });
  cpu::ParallelFor({CeilDiv(tile.columns, cpu::kTileStrip)}, tile.rows * cpu::kTileStrip,
                   [&](size_t, int64_t begin, int64_t end) {
                     TypedLoops<T>().FoldColumns(tile, totals, begin, end);
                   });
}

template <typename T>
void LaunchWeigh(Cpu, const Tile<T>& tile, const Totals<T>& totals) {
  cpu::ParallelFor({tile.rows}, tile.columns, [&](size_t, int64_t begin, int64_t end) {
    TypedLoops<T>().WeighRows(tile, totals, begin, end);
  });
}

static void Run(const std::vector<MomentsTensor>& tensors, const MomentsOptions& options) {
  RunStage(cpu::ActiveLoops().MomentsBlocks, tensors, options, options.world_size);
}

static void Run(const std::vector<EncodeTensor>& tensors, const EncodeOptions& options) {
  RunStage(cpu::ActiveLoops().EncodeBlocks, tensors, options);
}

static void Run(const std::vector<ReduceTensor>& tensors, const ReduceOptions& options) {
  RunStage(cpu::ActiveLoops().ReduceBlocks, tensors, options, options.world_size);
}

void LaunchDecode(Cpu, const std::vector<DecodeTensor>& tensors, const DecodeOptions& options) {
  if (Skips(options)) return;
  RunStage(cpu::ActiveLoops().DecodeChunks, tensors, options, kChunkBlocks);
  for (const DecodeTensor& t : tensors) EndChunks(t);
}

void LaunchDecodeAndSketch(Cpu, const std::vector<DecodeTensor>& tensors,
                           const DecodeOptions& options,
                           const std::vector<MeasureTensor>& sketches) {
  const cpu::Loops& loops = cpu::ActiveLoops();
  RunInTurns(
      sketches,
      [&](size_t i, int64_t from, int64_t to) {
        loops.DecodeChunks(tensors[i], options, from, to);
      },
      [&](size_t i, int64_t from, int64_t to) { loops.MeasurePieces(sketches[i], {}, from, to); });
  for (const DecodeTensor& t : tensors) EndChunks(t);
  for (const MeasureTensor& t : sketches) EndMeasure(t);
}

static void Run(const std::vector<TokenRhoTensor>& tensors, const TokenRhoOptions& options) {
  if (Skips(options)) return;
  for (const TokenRhoTensor& t : tensors) {
    double total = 0;
    for (int64_t token = 0; token < t.tokens; ++token) total += OwnSquare(t, token);
    for (int64_t token = 0; token < t.tokens; ++token) SetTokenRoot(t, token, total);
  }
}

static void Run(const std::vector<RescaleTensor>& tensors, const RescaleOptions& options) {
  RunInChunks(cpu::ActiveLoops().RescaleChunks, tensors, options);
}

static void Run(const std::vector<DifferenceTensor>& tensors, const DifferenceOptions& options) {
  RunInChunks(cpu::ActiveLoops().DifferenceChunks, tensors, options);
}

template <typename Options>
static void RunOnMarks(cpu::Loop<MarkTensor, Options> loop,
                       const std::vector<MarkTensor>& tensors) {
  cpu::ParallelFor(ForEach(tensors, [](const auto& t) { return t.Units(); }), kBlock,
                   [&](size_t i, int64_t begin, int64_t end) { loop(tensors[i], {}, begin, end); });
}

static void Run(const std::vector<MarkTensor>& tensors, const MarkOptions& options) {
  if (!Skips(options)) RunOnMarks(cpu::ActiveLoops().MarkBlocks, tensors);
}

static void Run(const std::vector<MarkTensor>& tensors, const KeepOptions&) {
  RunOnMarks(cpu::ActiveLoops().KeepBlocks, tensors);
}

void LaunchMeasure(Cpu, const std::vector<MeasureTensor>& tensors, const MeasureOptions& options) {
  if (Skips(options)) return;
  cpu::ParallelFor(ForEach(tensors, cpu::MeasureUnits), kChunkBlocks * kBlock,
                   [&](size_t i, int64_t begin, int64_t end) {
                     cpu::ActiveLoops().MeasurePieces(tensors[i], options, begin, end);
                   });
  for (const MeasureTensor& t : tensors) EndMeasure(t);
}

void LaunchSketchAndMark(Cpu, const std::vector<MeasureTensor>& sketches,
                         const MeasureOptions& options, const std::vector<MarkTensor>& marks) {
  const cpu::Loops& loops = cpu::ActiveLoops();
  RunInTurns(
      sketches,
      [&](size_t i, int64_t from, int64_t to) {
        loops.MeasurePieces(sketches[i], options, from, to);
      },
      [&](size_t i, int64_t from, int64_t to) {
        loops.MarkBlocks(marks[i], {}, from * kChunkBlocks,
                         Min(to * kChunkBlocks, marks[i].Units()));
      });
  for (const MeasureTensor& t : sketches) EndMeasure(t);
}

static void Run(const std::vector<CombineTensor>& tensors, const CombineOptions& options) {
  for (const CombineTensor& t : tensors) {
    for (int64_t i = 0; i < t.words; ++i) CombineWord(t, options, i);
  }
}

static void Run(const std::vector<SketchTensor>& tensors, const SketchOptions& options) {
  for (const SketchTensor& t : tensors) NormOfSketch(t, options);
}

// Each piece gets a row of its own, and these are merged in order, whatever the threads.
void LaunchSummary(Cpu, const std::vector<SummaryTensor>& tensors, const SummaryOptions& options) {
  constexpr int64_t kPiece = 1 << 16;
  const int64_t columns = options.Columns();
  const auto pieces = ForEach(tensors, [](const auto& t) { return CeilDiv(t.numel, kPiece); });
  std::vector<std::vector<double>> rows;
  for (int64_t count : pieces) rows.emplace_back(count * columns);
  cpu::ParallelFor(pieces, kBlock, [&](size_t i, int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const SummaryTensor t{tensors[i].x, tensors[i].numel, &rows[i][piece * columns]};
      ResetSummary(t.row, options);
      cpu::ActiveLoops().Summarise(t, options, piece * kPiece, Min((piece + 1) * kPiece, t.numel));
    }
  });
  for (size_t i = 0; i < tensors.size(); ++i) {
    double* row = tensors[i].row;
    ResetSummary(row, options);
    for (size_t at = 0; at < rows[i].size(); ++at) {
      const double part = rows[i][at];
      double& total = row[at % columns];
      total = at % columns == kMax   ? std::max(total, part)
              : at % columns == kMin ? std::min(total, part)
                                     : total + part;
    }
  }
}

void LaunchCheck(Cpu, const std::vector<GradientView>& tensors, float limit, bool* found) {
  std::atomic<bool> unfit{*found};
  cpu::ParallelFor(ForEach(tensors, [](const auto& t) { return CeilDiv(t.numel, kBlock); }), kBlock,
                   [&](size_t i, int64_t begin, int64_t end) {
                     const float largest =
                         cpu::ActiveLoops().LargestMagnitude(tensors[i], begin, end);
                     if (!(largest <= limit)) unfit = true;
                   });
  *found = unfit;
}

void LaunchCount(Cpu, int64_t* counters, const bool* skip_update, int64_t warn_every) {
  if (const long long run = CountStep(counters, *skip_update, warn_every)) {
    std::fprintf(stderr, PADDLE_EXT_SKIP_WARNING, run);
  }
}

template <typename Tensor, typename Options>
void Launch(Cpu, const std::vector<Tensor>& tensors, const Options& options) {
  Run(tensors, options);
}

#define PADDLE_EXT_INSTANTIATE(Tensor, Options) \
  template void Launch(Cpu, const std::vector<Tensor>&, const Options&);
#define PADDLE_EXT_INSTANTIATE_TYPED(T)                                   \
  template void LaunchFold(Cpu, const Tile<T>&, const Totals<double>&);   \
  template void LaunchWeigh(Cpu, const Tile<T>&, const Totals<T>&);       \
  PADDLE_EXT_INSTANTIATE(AsgdTensor<T>, AsgdOptions<T>)                   \
  PADDLE_EXT_INSTANTIATE(AdamTensor<T>, AdamOptions<T>)                   \
  PADDLE_EXT_INSTANTIATE(PlainMomentumTensor<T>, PlainMomentumOptions<T>) \
  PADDLE_EXT_INSTANTIATE(MomentumTensor<T>, MomentumOptions<T>)           \
  PADDLE_EXT_INSTANTIATE(AdamwTensor<T>, AdamwOptions<T>)                 \
  PADDLE_EXT_INSTANTIATE(DescentTensor, DescentOptions<T>)
PADDLE_EXT_INSTANTIATE_TYPED(float)
PADDLE_EXT_INSTANTIATE_TYPED(double)
PADDLE_EXT_INSTANTIATE(MomentsTensor, MomentsOptions)
PADDLE_EXT_INSTANTIATE(EncodeTensor, EncodeOptions)
PADDLE_EXT_INSTANTIATE(ReduceTensor, ReduceOptions)
PADDLE_EXT_INSTANTIATE(TokenRhoTensor, TokenRhoOptions)
PADDLE_EXT_INSTANTIATE(RescaleTensor, RescaleOptions)
PADDLE_EXT_INSTANTIATE(DifferenceTensor, DifferenceOptions)
PADDLE_EXT_INSTANTIATE(MarkTensor, MarkOptions)
PADDLE_EXT_INSTANTIATE(MarkTensor, KeepOptions)
PADDLE_EXT_INSTANTIATE(CombineTensor, CombineOptions)
PADDLE_EXT_INSTANTIATE(SketchTensor, SketchOptions)

}  // namespace paddle_ext
