// The stages of format 1's exchange, one block at a time, in plain code that serves every device.
// Each sum keeps the order that the release had, so a saved program gives the same bits.
#pragma once

#include "phi_kernels/format1/codec.h"
#include "phi_kernels/format1/storage.h"
#include "phi_kernels/funcs/compressed_adam.h"
#include "phi_kernels/funcs/momentum.h"

namespace paddle_ext::format1 {

enum class Stage : uint8_t { kEncode, kReduce, kMoments, kSgd, kAdamw };

// What a stage has no use for is zero.
struct Tensor {
  int64_t numel;
  int64_t first_slot;
  int64_t* step;
  RowMasks masks;
  Array grad;
  Weights weights;
  float* residual;
  void* velocity;
  float* moment1;
  float* moment2;
};

struct Options {
  Stage stage;
  Packets received;
  Packets sent;
  const bool* skip_update;
  int64_t first_shard;
  int64_t world_size;
  int64_t seed;
  Leg received_leg;
  const void* learning_rate;
  double lr_scale;
  MomentumRule<double> rule;  // AdamW takes only its weight_decay
  AdamNumbers<float> adam;

  PADDLE_EXT_INLINE bool Updates() const { return stage == Stage::kSgd || stage == Stage::kAdamw; }
};

PADDLE_EXT_INLINE Place PlaceOf(const Tensor& t, const Options& options, int64_t block, Leg leg) {
  return {RotationKey(options.seed, *t.step, leg), block,
          static_cast<int>(Min<int64_t>(t.numel - block * kBlock, kBlock)), t.masks};
}

// A shard's masks lie after its last packet. Dense packets keep their zeros, and need none.
PADDLE_EXT_INLINE Packet PacketOf(const Tensor& t, const Options& options, const Packets& packets,
                                  int64_t block) {
  const int64_t slot = t.first_slot + block, world = options.world_size;
  uint8_t* shard = packets.At(slot % world - options.first_shard, 0);
  const bool is_masked = t.masks.row_numel && packets.codec != Codec::kDense;
  return {shard + slot / world * PacketBytes(packets.codec),
          is_masked ? shard + t.masks.offset + block / world * t.masks.BytesPerBlock() : nullptr,
          Planes(packets.codec)};
}

// Turns the mean gradient into Adam's direction. With a codec, v follows m and not the gradient.
PADDLE_EXT_INLINE void AdvanceMoments(const Tensor& t, const Options& options, int64_t offset,
                                      Block& x) {
  const auto [beta1, beta2, epsilon] = options.adam;
  const double power1 = Power(beta1, *t.step + 1), power2 = Power(beta2, *t.step + 1);
  const float deviation_per_m = Sqrt((1 + beta1) / (1 - beta1) / (1 - power1 * power1));
  AdamCorrection<float> bias(1 - power1, 1 - power2, epsilon);
  if (bias.epsilon < 0x1p-63f) bias.epsilon = 0x1p-63f;
  for (int i = 0; i < kBlock; ++i) {
    float &m = t.moment1[offset + i], &v = t.moment2[offset + i];
    m = FirstMoment(m, x[i], beta1);
    const float sample = options.sent.codec == Codec::kDense ? x[i] : m * deviation_per_m;
    v = Min(MovingAverage(v, sample * sample, beta2), 0x1.fffffep127f);
    x[i] = bias.Direction(m, v);
  }
}

PADDLE_EXT_INLINE void Encode(const Tensor& t, const Options& options, int64_t block) {
  const Place place = PlaceOf(t, options, block, Leg::kUp);
  Block x = {};
  for (int i = 0; i < place.valid; ++i) x[i] = Read<float>(t.grad, block * kBlock + i);
  Send(x, t.residual ? t.residual + block * kBlock : nullptr, place,
       PacketOf(t, options, options.sent, block));
}

PADDLE_EXT_INLINE void Reduce(const Tensor& t, const Options& options, int64_t block) {
  const int64_t world = options.world_size, shards = options.sent.shards;
  const int64_t shard = (t.first_slot + block) % world - options.first_shard;
  if (shard < 0 || shard >= shards) return;
  const int64_t per_shard = CeilDiv(CeilDiv(t.numel, kBlock), world);
  const int64_t offset = (shard * per_shard + block / world) * kBlock;
  Block mean;
  ReceiveMean(PacketOf(t, options, options.received, block), shards * options.received.ShardBytes(),
              options.received.shards / shards, PlaceOf(t, options, block, Leg::kUp), mean);
  if (options.stage == Stage::kMoments) AdvanceMoments(t, options, offset, mean);
  const Leg leg = options.received.codec == Codec::kDense ? Leg::kUp : Leg::kDown;
  Send(mean, t.residual ? t.residual + offset : nullptr, PlaceOf(t, options, block, leg),
       PacketOf(t, options, options.sent, block));
}

template <typename T>
PADDLE_EXT_INLINE void Update(const Tensor& t, const Options& options, int64_t block) {
  const Place place = PlaceOf(t, options, block, options.received_leg);
  const T rate = *static_cast<const T*>(options.learning_rate) * static_cast<T>(options.lr_scale);
  const MomentumRule<T> rule{static_cast<T>(options.rule.mu),
                             static_cast<T>(options.rule.weight_decay),
                             static_cast<T>(options.rule.rescale_grad), options.rule.use_nesterov};
  Block x;
  ReceiveMean(PacketOf(t, options, options.received, block), 0, 1, place, x);
  for (int i = 0; i < place.valid; ++i) {
    const int64_t at = block * kBlock + i;
    T weight = Read<T>(t.weights, at);
    if (options.stage == Stage::kSgd) {
      rule.template Apply<T>(x[i], rate, weight, static_cast<T*>(t.velocity)[at]);
    } else {
      weight = DecayAndDescend<T>(weight, x[i], rate, rule.weight_decay);
    }
    Write(t.weights, at, weight);
  }
}

PADDLE_EXT_INLINE void RunBlock(const Tensor& t, const Options& options, int64_t block) {
  if (options.stage == Stage::kEncode) return Encode(t, options, block);
  if (!options.Updates()) return Reduce(t, options, block);
  t.weights.param.dtype == DType::kFloat64 ? Update<double>(t, options, block)
                                           : Update<float>(t, options, block);
}

}  // namespace paddle_ext::format1
