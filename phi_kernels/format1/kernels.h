// The checks and the kernel bodies of format 1's ops, which have their codec in their names.
#pragma once

#include "phi_kernels/cpu/runtime.h"
#include "phi_kernels/format1/stages.h"
#include "phi_kernels/impl/exchange.h"

namespace paddle_ext {
namespace format1 {

// The masks must lie within a shard of the packets, after the last slot that is used here.
template <typename Args, typename Numel>
void CheckMasks(const Args& a, const phi::DDim& dims, int64_t world_size, Numel numel_of) {
  if (a.row_numel.empty()) return;
  a.step.Counts("row_numel", a.row_numel.size());
  a.step.Counts("mask_offset", a.mask_offset.size());
  if (dims[2] == PacketBytes(Codec::kDense)) return;
  const size_t last = a.step.size() - 1;
  int64_t free_byte =
      CeilDiv(a.first_slot[last] + CeilDiv(numel_of(last), kBlock), world_size) * dims[2];
  for (size_t i = 0; i <= last; ++i) {
    const RowMasks masks{a.row_numel[i], a.mask_offset[i]};
    PADDLE_EXT_REQUIRE(masks.row_numel >= 0, "%s: row_numel[%d] must not be negative, but is %d.",
                       a.step.op, i, masks.row_numel);
    const int64_t bytes = CeilDiv(CeilDiv(numel_of(i), kBlock), world_size) * masks.BytesPerBlock();
    if (bytes == 0) continue;
    PADDLE_EXT_REQUIRE(masks.offset >= free_byte && masks.offset <= dims[1] * dims[2] - bytes,
                       "%s: mask_offset[%d] is %d, but its %d bytes must lie in [%d, %d).",
                       a.step.op, i, masks.offset, bytes, free_byte, dims[1] * dims[2]);
    free_byte = masks.offset + bytes;
  }
}

template <Stage kStage, typename Args>
void Check(const Args& a, Codec codec) {
  if constexpr (kStage == Stage::kEncode) {
    CheckResidualIsGiven(a.residual, codec);
    for (const Meta& residual : a.residual.items) residual.Is({DataType::FLOAT32});
    CheckEncode(a, codec);
    CheckMasks(a, a.packets.dims(), a.packets.dims()[0],
               [&](size_t i) { return a.grad[i].numel(); });
  } else if constexpr (kStage == Stage::kReduce || kStage == Stage::kMoments) {
    if constexpr (kStage == Stage::kReduce) CheckReduce(a, codec, a.first_row);
    if constexpr (kStage == Stage::kMoments) CheckMoments(a, codec, a.first_row);
    for (const Meta* packets : {&a.received, &a.packets}) {
      CheckMasks(a, packets->dims(), a.world_size, [&](size_t i) { return a.numel[i]; });
    }
  } else {
    if constexpr (kStage == Stage::kSgd) CheckApply(a, codec, 1, {&a.velocity});
    if constexpr (kStage == Stage::kAdamw) CheckApply(a, codec, 1, {});
    CheckMasks(a, a.packets.dims(), a.packets.dims()[0],
               [&](size_t i) { return a.param[i].numel(); });
  }
}

inline void Launch(Cpu, const std::vector<Tensor>& tensors, const Options& options) {
  if (options.skip_update && *options.skip_update) return;
  const auto blocks =
      Table(tensors.size(), [&](size_t i) { return CeilDiv(tensors[i].numel, kBlock); });
  cpu::ParallelFor(blocks, kBlock, [&](size_t i, int64_t block, int64_t end) {
    while (block < end) RunBlock(tensors[i], options, block++);
  });
  for (const Tensor& t : tensors) *t.step += options.Updates();
}

template <Stage kStage, typename Args>
Tensor TensorOf(const Args& a, size_t i) {
  Tensor t{0, a.first_slot[i], Data<int64_t>(*a.step[i])};
  if (!a.row_numel.empty()) t.masks = {a.row_numel[i], a.mask_offset[i]};
  if constexpr (kStage == Stage::kEncode) {
    t.numel = a.grad[i]->numel(), t.grad = ArrayOf(*a.grad[i]);
    t.residual = Data<float>(a.residual_out, i);
  } else if constexpr (kStage == Stage::kReduce || kStage == Stage::kMoments) {
    t.numel = a.numel[i], t.residual = Data<float>(a.residual_out, i);
  } else {
    t.numel = a.param[i]->numel(), t.weights = WeightsOf(a, i);
  }
  if constexpr (kStage == Stage::kSgd) t.velocity = Data<void>(a.velocity_out, i);
  if constexpr (kStage == Stage::kMoments) {
    t.moment1 = Data<float>(a.moment1_out, i), t.moment2 = Data<float>(a.moment2_out, i);
  }
  return t;
}

template <Stage kStage, typename Param, typename Context, typename Args>
void Run(const Context& dev_ctx, const Args& a, Codec codec) {
  const Packets packets = PacketsOf(a.packets, codec);
  Options options{kStage, packets, packets, Data<bool>(a.skip_update), 0, packets.shards, a.seed};
  if constexpr (kStage == Stage::kReduce || kStage == Stage::kMoments) {
    options.received = PacketsOf(a.received, codec);
    options.first_shard = a.first_row, options.world_size = a.world_size;
  } else if constexpr (kStage != Stage::kEncode) {
    options.learning_rate = LearningRate<Math<Param>>(dev_ctx, a);
    options.lr_scale = a.lr_scale, options.rule.weight_decay = a.weight_decay;
    options.received_leg = Leg::kDown;
  }
  if constexpr (kStage == Stage::kMoments) options.adam = AdamNumbersOf<float>(a);
  if constexpr (kStage == Stage::kSgd) {
    options.rule = {a.mu, a.weight_decay, a.rescale_grad, a.use_nesterov};
    options.received_leg = a.reduced ? Leg::kDown : Leg::kUp;
  }
  Launch(DeviceOf(dev_ctx), Table(a.step.size(), [&](size_t i) { return TensorOf<kStage>(a, i); }),
         options);
}

}  // namespace format1

// A kernel with no data_type gets no Param.
#define PADDLE_EXT_FORMAT1_OP(Name, Verb)                                     \
  template <typename Args>                                                    \
  void Format1##Name##Verb##InferMeta(const Args& a) {                        \
    format1::Check<format1::Stage::k##Verb>(a, Codec::k##Name);               \
  }                                                                           \
  template <typename Param = void, typename Context, typename Args>           \
  void Format1##Name##Verb(const Context& dev_ctx, const Args& a) {           \
    format1::Run<format1::Stage::k##Verb, Param>(dev_ctx, a, Codec::k##Name); \
  }
#define PADDLE_EXT_FORMAT1_OPS(Name)   \
  PADDLE_EXT_FORMAT1_OP(Name, Encode)  \
  PADDLE_EXT_FORMAT1_OP(Name, Reduce)  \
  PADDLE_EXT_FORMAT1_OP(Name, Moments) \
  PADDLE_EXT_FORMAT1_OP(Name, Sgd)     \
  PADDLE_EXT_FORMAT1_OP(Name, Adamw)
PADDLE_EXT_FORMAT1_OPS(Dense)
PADDLE_EXT_FORMAT1_OPS(Binary)
PADDLE_EXT_FORMAT1_OPS(Ternary)

}  // namespace paddle_ext
