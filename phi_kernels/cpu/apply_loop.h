// The last stage: decodes a range of one tensor's blocks into its gradient, or moves its weights.
#pragma once

#include "phi_kernels/cpu/exchange_loop.h"
#include "phi_kernels/cpu/loops.h"
#include "phi_kernels/cpu/marks_loop.h"
#include "phi_kernels/cpu/vocabulary.h"
#include "phi_kernels/funcs/momentum.h"

namespace paddle_ext::cpu {
namespace {

// Decodes the blocks of one tensor.
class Decoder {
 public:
  Decoder(const Span& span, const Arrival& arrival)
      : span_(span),
        arrival_(arrival),
        key_(RotationKey(arrival.seed, *span.step, arrival.leg)),
        units_(span) {}

  // The result lasts until the next call. `upcoming` is an array to prefetch meanwhile.
  Block& Mean(int64_t shard, const SlotCursor& slot, int64_t block, Array upcoming) {
    const uint8_t* from = arrival_.At(shard, slot.position);
    units_.MoveTo(block);
    WithPlanes(arrival_.packets.codec,
               [&](auto planes) { MeanWith<planes()>(from, block, upcoming); });
    return mean_;
  }

 private:
  template <int kPlanes>
  void MeanWith(const uint8_t* from, int64_t block, Array upcoming) {
    if constexpr (kPlanes == 0) {
      DenseMean(from, arrival_.SourceStride(), arrival_.sources, mean_.Data());
    } else {
      units_.Decode<kPlanes>(from, arrival_.SourceStride(), arrival_.sources, Signs(key_, block),
                             arrival_.is_direction, mean_, Upcoming(upcoming, block * kBlock));
    }
  }

  const Span& span_;
  const Arrival arrival_;
  uint32_t key_;
  BlockUnits units_;
  Block mean_;
};

double SumOfSquares(Block& x) {
  BlockSum sum;
  ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
    sum.Add(x.rows[row][strip] * x.rows[row][strip], row, strip);
  });
  if (const float total = sum.Total(); total < INFINITY) return total;
  double total = 0;
  for (int i = 0; i < kBlock; ++i) total += double{x.Data()[i]} * x.Data()[i];
  return total;
}

// `tokens` may be null.
void DecodeRange(const DecodeTensor& t, const DecodeOptions& options, int64_t begin, int64_t end,
                 TokenSums* tokens) {
  const int64_t shards = options.Shards();
  Decoder decoder(t.span, options);
  Block scratch;
  SlotCursor slot(t.span.first_slot + begin * kChunkBlocks, options.world_size);
  for (int64_t chunk = begin; chunk < end; ++chunk) {
    const int64_t last = Min((chunk + 1) * kChunkBlocks, t.span.Blocks());
    double squares = 0;
    for (int64_t block = chunk * kChunkBlocks; block < last; ++block, slot.Advance()) {
      const int64_t shard = slot.shard - options.first_shard;
      if (shard < 0 || shard >= shards) continue;
      Block& mean = decoder.Mean(shard, slot, block, t.grad);
      const int valid = t.span.Valid(block);
      ZeroPadding(mean.Data(), valid);
      if (options.keep != 0) {
        const float* old = WholeBlock(t.grad, block * kBlock, valid, scratch);
        ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
          mean.rows[row][strip] += options.keep * Load<Floats>(old + IndexOf(row, strip));
        });
      }
      if (tokens) tokens->Add(mean.Data(), block, valid);
      if (t.marks) {
        KeepWhole(reinterpret_cast<uint32_t*>(mean.Data()),
                  reinterpret_cast<const uint8_t*>(t.marks + block * kMarkWords));
      }
      if (t.norm) squares += SumOfSquares(mean);
      if (!t.grad.data) continue;
      if (t.grad.dtype == DType::kFloat16) {
        ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
          mean.rows[row][strip] = FittedTo(DType::kFloat16, mean.rows[row][strip]);
        });
      }
      NarrowInto(mean.Data(), valid, t.grad, block * kBlock);
    }
    if (t.norm) t.squares[chunk] = squares;
  }
}

PADDLE_EXT_LOOP void DecodeChunks(const DecodeTensor& t, const DecodeOptions& options,
                                  int64_t begin, int64_t end) {
  if (!t.HasTokens()) return DecodeRange(t, options, begin, end, nullptr);
  // A piece is the work of the thread that has its first chunk.
  const Vocabulary matrix(t.span);
  for (int64_t piece = 0; matrix.FirstChunk(piece) < end; ++piece) {
    if (matrix.FirstChunk(piece) < begin) continue;
    TokenSums tokens(matrix, t.token_sums, piece);
    DecodeRange(t, options, matrix.FirstChunk(piece), matrix.FirstChunk(piece + 1), &tokens);
  }
}

// update_of(block) gives update(decoded, rate, weight, index, count), which moves one register of
// that block's weights.
template <typename T, typename Tensor, typename UpdateOf>
void ApplyBlocks(const Tensor t, const ApplyOptions<T>& options, int64_t begin, int64_t end,
                 UpdateOf update_of) {
  using V = Register<T>;
  const T rate = *options.learning_rate * options.lr_scale;
  Decoder decoder(t.span, options);
  SlotCursor slot(t.span.first_slot + begin, options.Shards());
  alignas(64) T arrived_scratch[kBlock], weight_scratch[kBlock];
  for (int64_t block = begin; block < end; ++block, slot.Advance()) {
    const int64_t offset = block * kBlock;
    const int valid = t.span.Valid(block);
    const Array mean{&decoder.Mean(slot.shard, slot, block, t.weights.exact), DType::kFloat32};
    const T* arrived = Widen(mean, 0, valid, arrived_scratch);
    T* weight = Widen(t.weights, offset, valid, weight_scratch);
    const auto update = update_of(block);
    ForEachRegister<T>(valid, [&](int i, int count) PADDLE_EXT_LAMBDA {
      V w = Load<V>(weight + i, count);
      update(Load<V>(arrived + i, count), rate, w, offset + i, count);
      Store(weight + i, w, count);
    });
    WriteBack(weight, valid, t.weights.param, offset);
  }
}

template <typename T>
PADDLE_EXT_LOOP void MomentumBlocks(const MomentumTensor<T>& t, const MomentumOptions<T>& options,
                                    int64_t begin, int64_t end) {
  using V = Register<T>;
  const auto update = [rule = options.RuleOf(t), velocity = t.velocity](
                          V grad, T rate, V& weight, int64_t i, int count) PADDLE_EXT_LAMBDA {
    Prefetch(velocity + i, kPrefetchAhead * sizeof(T));
    V v = Load<V>(velocity + i, count);
    rule.Apply(grad, rate, weight, v);
    Store(velocity + i, v, count);
  };
  ApplyBlocks<T>(t, options, begin, end, [=](int64_t) { return update; });
}

template <typename T>
PADDLE_EXT_LOOP void AdamwBlocks(const AdamwTensor<T>& t, const AdamwOptions<T>& options,
                                 int64_t begin, int64_t end) {
  using V = Register<T>;
  BlockRoots<T> roots(t.span, t.corrections);
  const CorrectedAdam<T> step = options.StepOf(t);
  ApplyBlocks<T>(t, options, begin, end, [&](int64_t block) PADDLE_EXT_LAMBDA {
    return [step, decay = options.weight_decay, first = t.moment1, second = t.moment2,
            root = roots.Of(block), offset = block * kBlock](V grad, T rate, V& weight, int64_t i,
                                                             int count) PADDLE_EXT_LAMBDA {
      Prefetch(first + i, kPrefetchAhead * sizeof(T));
      Prefetch(second + i, kPrefetchAhead * sizeof(T));
      V m = Load<V>(first + i, count), v = Load<V>(second + i, count);
      const V direction = step.Advance(grad, Load<V>(root + (i - offset)), m, v);
      weight = DecayAndDescend(weight, direction, rate, decay);
      Store(first + i, m, count);
      Store(second + i, v, count);
    };
  });
}

template <typename T>
PADDLE_EXT_LOOP void DescendBlocks(const DescentTensor& t, const DescentOptions<T>& options,
                                   int64_t begin, int64_t end) {
  using V = Register<T>;
  const auto update =
      [decay = options.weight_decay](V direction, T rate, V& weight, int64_t, int)
          PADDLE_EXT_LAMBDA { weight = DecayAndDescend(weight, direction, rate, decay); };
  ApplyBlocks<T>(t, options, begin, end, [=](int64_t) { return update; });
}

}  // namespace
}  // namespace paddle_ext::cpu
