// The sums behind one tensor's units and sketch. Each is taken in 16 lanes, whatever the width.
#pragma once

#include <optional>

#include "phi_kernels/cpu/exchange_loop.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/cpu/vocabulary.h"

namespace paddle_ext::cpu {
namespace {

// Returns the largest magnitude. `tokens` may be null.
float SketchChunk(const MeasureTensor& t, uint32_t key, int64_t chunk, TokenSums* tokens) {
  constexpr int kRows = kSketchSums / 16;
  // Twice as many, so that a shifted block needs no wrapping around.
  alignas(64) float totals[2 * kSketchSums] = {};
  Ints largest[4] = {};
  Block scratch;
  const int64_t last = Min((chunk + 1) * kChunkBlocks, t.span.Blocks());
  for (int64_t block = chunk * kChunkBlocks; block < last; ++block) {
    const float* grad = WholeBlock(t.grad, block * kBlock, t.span.Valid(block), scratch);
    const Signs signs(key, block);
    const Upcoming prefetch(t.grad, block * kBlock);
    Floats sums[kRows][kStrips] = {};
    ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
      prefetch.Spread(row, strip);
      const Floats x = Load<Floats>(grad + IndexOf(row, strip));
      largest[row % 4] = LargerMagnitude(largest[row % 4], x);
      sums[row % kRows][strip] += signs.Apply(x, row, strip);
    });
    if (tokens) tokens->Add(grad, block, t.span.Valid(block));
    float* shifted = totals + SketchShift(key, block);
    PADDLE_EXT_UNROLL
    for (int i = 0; i < kRows * kStrips; ++i) {
      Store(shifted + i * kLanes,
            Load<Floats>(shifted + i * kLanes) + sums[i / kStrips][i % kStrips]);
    }
  }
  for (int i = 0; i < kSketchSums; ++i) t.ChunkSums(chunk)[i] = totals[i] + totals[kSketchSums + i];
  for (const Ints& one : largest) largest[0] = LargerMagnitude(largest[0], BitCast<Floats>(one));
  return LargestLane(largest[0]);
}

// The squares of a matrix's elements, residuals included, read in order and held in the L1 cache.
class Squares {
 public:
  static constexpr int kCapacity = 4096;

  Squares(const MeasureTensor& t, const MeasureOptions& options) : t_(t), options_(options) {}

  // At most kCapacity of them. The result lasts until the next call.
  const float* Of(int64_t offset, int size) {
    if (offset < begin_ || offset + size > end_) {
      begin_ = offset / kBlock * kBlock;
      // No more than is needed, so that the prefetches go on while a row is summed.
      end_ = Min(CeilDiv(offset + size, kBlock) * kBlock, t_.span.numel);
      for (int64_t at = begin_; at < end_; at += kBlock) Fill(at / kBlock, &held_[at - begin_]);
    }
    return &held_[offset - begin_];
  }

 private:
  void Fill(int64_t block, float* to) {
    const int valid = t_.span.Valid(block);
    Block grad_scratch, up_scratch;
    const float* grad = WholeBlock(t_.grad, block * kBlock, valid, grad_scratch);
    // A residual that is held in shards has whole blocks.
    const float *up = options_.Up(t_, block), *down = options_.Down(t_, block);
    if (options_.HasWholeUp(t_)) up = WholeBlock(t_.up_residual, block * kBlock, valid, up_scratch);
    const Upcoming next_grad(t_.grad, block * kBlock);
    const auto fill = [&](auto owed) PADDLE_EXT_LAMBDA {
      ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
        next_grad.Spread(row, strip);
        Store(to + IndexOf(row, strip), BoundedSquare(owed(row, strip)));
      });
    };
    const auto at = [](const float* x, int row, int strip)
                        PADDLE_EXT_LAMBDA { return Load<Floats>(x + IndexOf(row, strip)); };
    if (up) {
      const Upcoming next_up = options_.HasWholeUp(t_)
                                   ? Upcoming(t_.up_residual, block * kBlock)
                                   : Upcoming({const_cast<float*>(up), DType::kFloat32}, 0);
      fill([&, gain = options_.UpGain()](int row, int strip) PADDLE_EXT_LAMBDA {
        next_up.Spread(row, strip);
        return at(grad, row, strip) + gain * at(up, row, strip);
      });
    } else {
      fill([&](int row, int strip) PADDLE_EXT_LAMBDA { return at(grad, row, strip); });
    }
    if (!down) return;
    ForEachInBlock([&, gain = options_.DownGain()](int row, int strip) PADDLE_EXT_LAMBDA {
      Store(to + IndexOf(row, strip),
            at(to, row, strip) + BoundedSquare(gain * at(down, row, strip)));
    });
  }

  const MeasureTensor& t_;
  const MeasureOptions& options_;
  int64_t begin_ = 0, end_ = 0;
  alignas(64) float held_[kCapacity + kBlock];
};

void MeasurePiece(const MeasureTensor& t, Squares& squares, int64_t piece) {
  const int64_t columns = t.span.units.columns;
  const Pieces pieces = t.RowPieces();
  float* column_sums = t.PieceSums(piece);
  __builtin_memset(column_sums, 0, columns * sizeof(float));
  for (int64_t row = pieces.Begin(piece); row < pieces.Begin(piece + 1); ++row) {
    // Calls body(squares, strip, column, count) on each vector of the row.
    const auto for_each = [&](auto body) PADDLE_EXT_LAMBDA {
      for (int64_t start = 0; start < columns; start += Squares::kCapacity) {
        const int size = Min<int64_t>(columns - start, Squares::kCapacity);
        const float* x = squares.Of(row * columns + start, size);
        ForEachVector<16>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
          PADDLE_EXT_UNROLL
          for (int strip = 0; strip < kStrips; ++strip) {
            const int at = i + strip * kLanes, left = Min(count - strip * kLanes, kLanes);
            if (left > 0) body(Load<Floats>(x + at, left), strip, start + at, left);
          }
        });
      }
    };
    Floats sums[kStrips] = {};
    for_each([&](Floats x, int strip, int64_t, int) PADDLE_EXT_LAMBDA { sums[strip] += x; });
    const uint8_t code = t.span.units.codes[row] = RowCode(t, SumOfSixteen(sums));
    if (code == 0) continue;
    for_each(
        [&, weight = WeightOfRow(code)](Floats x, int, int64_t at, int count) PADDLE_EXT_LAMBDA {
          Store(column_sums + at, Load<Floats>(column_sums + at, count) + x * weight, count);
        });
  }
}

PADDLE_EXT_LOOP void MeasurePieces(const MeasureTensor& t, const MeasureOptions& options,
                                   int64_t begin, int64_t end) {
  const int64_t units = MeasureUnits(t), chunks = t.sketch ? Chunks(t.span.numel) : 0;
  const uint32_t key = t.Key(options.seed);
  Squares squares(t, options);
  for (int64_t unit = begin; unit < end; ++unit) {
    // A vocabulary's pieces are these very chunks.
    std::optional<TokenSums> tokens;
    if (t.HasTokens()) tokens.emplace(Vocabulary(t.span), t.token_sums, unit);
    for (int64_t chunk = unit * chunks / units; chunk < (unit + 1) * chunks / units; ++chunk) {
      if (!(SketchChunk(t, key, chunk, tokens ? &*tokens : nullptr) <= options.limit) &&
          options.found) {
        __atomic_store_n(options.found, true, __ATOMIC_RELAXED);
      }
    }
    // In this order the sketch waits for the gradient's memory, and the squares for the residual's.
    if (t.span.units.codes) MeasurePiece(t, squares, unit);
  }
}

}  // namespace
}  // namespace paddle_ext::cpu
