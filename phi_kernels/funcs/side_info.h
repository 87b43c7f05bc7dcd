// What the ranks tell each other before they encode: each tensor's sketch, and each matrix's units.
// A sketch is 64 sums of the gradient under random signs that all ranks share. Sketches add across
// the ranks, and the norm of their mean estimates the norm of the mean gradient.
// Both lie in one uint8 tensor: the sketches in the order of their `index`, then each matrix's
// one-byte codes at its `unit_offset`, which a vocabulary matrix's token codes follow.
#pragma once

#include "phi_kernels/funcs/vocabulary.h"

namespace paddle_ext {

// Each sum travels as bfloat16. A small tensor's are folded into fewer, which is a sketch too.
inline constexpr int kSketchSums = 64, kFewestSums = 16;

PADDLE_EXT_INLINE uint32_t SketchKey(int64_t seed, int64_t step) {
  return RotationKey(~seed, step, Leg::kUp);
}

// A block's element i goes into the sum (i + shift) % 64. Without the shift, a matrix's column
// could fall into one sum, and a pretrained model has most of its gradient in a few columns.
PADDLE_EXT_INLINE int SketchShift(uint32_t key, int64_t block) {
  // The signs don't use these bits.
  return ColumnSigns<uint32_t>(key, block, 0) % kSketchSums;
}

PADDLE_EXT_INLINE uint16_t ToSketch(float x) { return RoundToBfloat16(BitCast<uint32_t>(x)) >> 16; }
PADDLE_EXT_INLINE float FromSketch(uint32_t bits) { return BitCast<float>(bits << 16); }

// A matrix's column sums are taken in pieces of whole rows, and the pieces are added in order.
struct Pieces {
  int64_t rows;
  int64_t rows_each;

  PADDLE_EXT_INLINE Pieces(int64_t numel, int64_t columns)
      : rows(columns ? numel / columns : 0),
        rows_each(columns && columns < kBlock ? CeilDiv(64 * kBlock, columns) : 64) {}

  PADDLE_EXT_INLINE int64_t Count() const { return CeilDiv(rows, rows_each); }
  PADDLE_EXT_INLINE int64_t Begin(int64_t piece) const { return Min(piece * rows_each, rows); }
};

PADDLE_EXT_INLINE int64_t MeasureWorkspace(int64_t numel, int64_t columns) {
  return Chunks(numel) * kSketchSums + Pieces(numel, columns).Count() * columns;
}

struct MeasureTensor {
  Span span;
  Array grad;
  Array up_residual;           // may be null; float32 unless it is whole
  const float* down_residual;  // may be null
  void* sketch;                // may be null
  float* workspace;
  // Of a vocabulary matrix, or else null: the codes of the gradient alone, and room for its pieces.
  uint8_t* token_codes;
  float* token_sums;
  // A fingerprint is a sketch that stays in float32, and has the same signs in every step.
  bool is_fingerprint;
  // How often its sums are folded in half.
  uint8_t folds;

  PADDLE_EXT_INLINE uint32_t Key(int64_t seed) const {
    return SketchKey(seed, is_fingerprint ? 0 : *span.step);
  }
  PADDLE_EXT_INLINE int Sums() const { return sketch ? kSketchSums >> folds : 0; }
  PADDLE_EXT_INLINE void SetSum(int sum, float total) const {
    if (is_fingerprint) {
      static_cast<float*>(sketch)[sum] = total;
    } else {
      static_cast<uint16_t*>(sketch)[sum] = ToSketch(total);
    }
  }
  PADDLE_EXT_INLINE bool HasTokens() const { return token_codes; }
  PADDLE_EXT_INLINE void EndToken(int64_t token, float sum) const {
    token_codes[token] = Vocabulary(span).Code(sum);
  }
  PADDLE_EXT_INLINE Pieces RowPieces() const { return {span.numel, span.units.columns}; }
  PADDLE_EXT_INLINE float* ChunkSums(int64_t chunk) const {
    return workspace + chunk * kSketchSums;
  }
  PADDLE_EXT_INLINE float* PieceSums(int64_t piece) const {
    return ChunkSums(Chunks(span.numel)) + piece * span.units.columns;
  }
};

struct MeasureOptions {
  const bool* skip_update;
  int64_t own_shard;    // the down residual's
  int64_t node_shards;  // how many the up residual has, around that one; 0 if it is whole
  int64_t world_size;
  int64_t seed;
  // May be null. The sketch's pass sets it where a gradient is above `limit`, or not finite.
  bool* found;
  float limit;

  // These return a block of a residual that is held in shards, or null where another rank has it.
  PADDLE_EXT_INLINE const float* Up(const MeasureTensor& t, int64_t block) const {
    const auto* held = static_cast<const float*>(t.up_residual.data);
    return node_shards ? Held(held, t.span, block, own_shard - own_shard % node_shards, node_shards)
                       : nullptr;
  }
  PADDLE_EXT_INLINE bool HasWholeUp(const MeasureTensor& t) const {
    return t.up_residual.data && !node_shards;
  }
  PADDLE_EXT_INLINE const float* Down(const MeasureTensor& t, int64_t block) const {
    return Held(t.down_residual, t.span, block, own_shard, 1);
  }

  // The ranks' squares are averaged, so a residual that only some of them hold counts for more.
  PADDLE_EXT_INLINE float UpGain() const {
    return node_shards ? Sqrt(static_cast<float>(world_size / node_shards)) : 1;
  }
  // The down residual travels in the same units, and would swamp its block if they ignored it.
  PADDLE_EXT_INLINE float DownGain() const { return Sqrt(static_cast<float>(world_size)); }

 private:
  PADDLE_EXT_INLINE const float* Held(const float* residual, const Span& span, int64_t block,
                                      int64_t first_shard, int64_t shards) const {
    if (!residual) return nullptr;
    const int64_t shard = (span.first_slot + block) % world_size - first_shard;
    if (shard < 0 || shard >= shards) return nullptr;
    return residual + (shard * span.BlocksPerShard(world_size) + block / world_size) * kBlock;
  }
};

PADDLE_EXT_INLINE uint8_t RowCode(const MeasureTensor& t, float sum_of_squares) {
  return CodeOfMeanSquare(sum_of_squares / static_cast<float>(t.span.units.columns));
}

// Of a row's squares, in the means of the columns.
PADDLE_EXT_INLINE float WeightOfRow(uint32_t code) {
  const float unit = UnitOfCode<float>(code);
  return code ? 1 / (unit * unit) : 0;
}

PADDLE_EXT_INLINE void SetColumnCode(const MeasureTensor& t, int64_t column, float weighted_sum) {
  const int64_t rows = t.RowPieces().rows;
  t.span.units.codes[rows + column] = CodeOfMeanSquare(weighted_sum / static_cast<float>(rows));
}

// It adds the pieces up in the first one's place.
PADDLE_EXT_INLINE void EndColumns(const MeasureTensor& t) {
  const int64_t columns = t.span.units.columns, pieces = t.RowPieces().Count();
  float* totals = t.PieceSums(0);
  for (int64_t piece = 1; piece < pieces; ++piece) {
    for (int64_t i = 0; i < columns; ++i) totals[i] += totals[piece * columns + i];
  }
  // The codes are bytes, which might be `t` itself for all that the compiler knows.
  const MeasureTensor own = t;
  for (int64_t column = 0; column < columns; ++column) SetColumnCode(own, column, totals[column]);
}

PADDLE_EXT_INLINE void EndSketchSum(const MeasureTensor& t, int sum) {
  float total = 0;
  const float* parts = t.ChunkSums(0);
  for (int64_t at = sum; at < Chunks(t.span.numel) * kSketchSums; at += t.Sums())
    total += parts[at];
  t.SetSum(sum, total);
}

// A part of the side information, from several ranks. Its first words are sketches' sums, which
// add. The others are pairs of codes, whose units' squares are averaged.
struct CombineTensor {
  const uint16_t* received;  // [sources, words]
  uint16_t* combined;
  int64_t words;
};

struct CombineOptions {
  const bool* skip_update;
  int64_t sources;
  int64_t sketch_words;
};

PADDLE_EXT_INLINE void CombineWord(const CombineTensor& t, const CombineOptions& options,
                                   int64_t i) {
  const float share = 1 / static_cast<float>(options.sources);
  float sum = 0, low = 0, high = 0;
  for (int64_t source = 0; source < options.sources; ++source) {
    const uint32_t word = t.received[source * t.words + i];
    if (i < options.sketch_words) {
      sum += FromSketch(word);
    } else {
      low += share * BoundedSquare(UnitOfCode<float>(word & 0xFFu));
      high += share * BoundedSquare(UnitOfCode<float>(word >> 8));
    }
  }
  t.combined[i] = i < options.sketch_words ? ToSketch(sum)
                                           : CodeOfMeanSquare(low) | CodeOfMeanSquare(high) << 8;
}

struct SketchTensor {
  const uint16_t* sketch;
  float* norm;
  int64_t sums;
};

struct SketchOptions {
  const bool* skip_update;
  int64_t ranks;
};

PADDLE_EXT_INLINE void NormOfSketch(const SketchTensor& t, const SketchOptions& options) {
  double total = 0;
  for (int sum = 0; sum < t.sums; ++sum) {
    const double x = FromSketch(t.sketch[sum]);
    total += x * x;
  }
  *t.norm = static_cast<float>(Sqrt(total) / static_cast<double>(options.ranks));
}

}  // namespace paddle_ext
