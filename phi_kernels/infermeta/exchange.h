#pragma once

#include "phi_kernels/funcs/exchange.h"
#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext {

template <typename Args>
void CheckRangeInferMeta(const Args& a) {
  for (const Meta& grad : a.grad.items) grad.IsFloating();
  a.found.IsScalar(DataType::BOOL);
}

template <typename Args>
void CountStepInferMeta(const Args& a) {
  a.counters.Is({DataType::INT64}).Holds(3);
  a.skip_update.IsScalar(DataType::BOOL);
}

// Returns the shape of the packets, once it is known to be [rows, columns, bytes].
inline phi::DDim CheckPackets(const Meta& packets, Codec codec) {
  const phi::DDim dims = packets.Is({DataType::UINT8}).dims();
  PADDLE_EXT_REQUIRE(dims.size() == 3 && dims[0] > 0 && dims[2] == PacketBytes(codec),
                     "%s must have the shape [rows, columns, %d], but has [%s].", packets.Label(),
                     PacketBytes(codec), dims);
  return dims;
}

// `row_numel` is empty where no tensor has masks.
template <typename Args>
RowMasks MasksOf(const Args& a, size_t i) {
  return a.row_numel.empty() ? RowMasks{} : RowMasks{a.row_numel[i], a.mask_offset[i]};
}

// The masks must lie within a row of the packets, after the last slot that is used here.
template <typename Args, typename Numel>
void CheckMasks(const Args& a, const phi::DDim& dims, int64_t world_size, Numel numel_of) {
  if (a.row_numel.empty() || dims[2] == PacketBytes(Codec::kDense)) return;
  const size_t last = a.step.size() - 1;
  int64_t free_byte =
      CeilDiv(a.first_slot[last] + CeilDiv(numel_of(last), kBlock), world_size) * dims[2];
  for (size_t i = 0; i <= last; ++i) {
    const RowMasks masks = MasksOf(a, i);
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

// The tensors' slots must rise without overlap, and end within the bucket's.
template <typename Args, typename Numel>
void CheckSpans(const Args& a, const phi::DDim& dims, int64_t world_size, Numel numel_of) {
  a.step.Counts("first_slot", a.first_slot.size());
  if (!a.row_numel.empty()) {
    a.step.Counts("row_numel", a.row_numel.size());
    a.step.Counts("mask_offset", a.mask_offset.size());
  }
  a.skip_update.IsScalar(DataType::BOOL);
  const int64_t slots = world_size * dims[1];
  int64_t free_slot = 0;
  for (size_t i = 0; i < a.step.size(); ++i) {
    a.step[i].IsScalar(DataType::INT64);
    const int64_t blocks = CeilDiv(numel_of(i), kBlock), first = a.first_slot[i];
    PADDLE_EXT_REQUIRE(numel_of(i) >= 0 && first >= free_slot && first <= slots - blocks,
                       "%s: first_slot[%d] is %d, but its %d blocks must lie in [%d, %d).",
                       a.step.op, i, first, blocks, free_slot, slots);
    free_slot = first + blocks;
  }
  CheckMasks(a, dims, world_size, numel_of);
}

inline void CheckResidualIsGiven(const MetaList& residual, Codec codec) {
  const bool wanted = codec != Codec::kDense;
  PADDLE_EXT_REQUIRE(static_cast<bool>(residual) == wanted, "%s: residual %s.", residual.op,
                     wanted ? "is required" : "has no use");
}

template <typename Args>
void EncodeInferMeta(Codec codec, const Args& a) {
  a.grad.Leads({&a.residual, &a.step});
  CheckResidualIsGiven(a.residual, codec);
  const phi::DDim dims = CheckPackets(a.packets, codec);
  CheckSpans(a, dims, dims[0], [&](size_t i) { return a.grad[i].numel(); });
  for (size_t i = 0; i < a.grad.size(); ++i) {
    a.grad[i].IsFloating();
    if (a.residual) a.residual[i].Is({DataType::FLOAT32}).Holds(a.grad[i].numel());
  }
}

// State that an owner keeps for the blocks in its rows.
template <typename Args>
void CheckShares(const Args& a, const MetaList& shares) {
  a.step.Leads({&shares});
  for (size_t i = 0; i < shares.size(); ++i) {
    const int64_t turns = CeilDiv(CeilDiv(a.numel[i], kBlock), a.world_size);
    shares[i].Is({DataType::FLOAT32}).Holds(a.packets.dims()[0] * turns * kBlock);
  }
}

template <typename Args>
void ReduceInferMeta(Codec codec, const Args& a) {
  a.step.Counts("numel", a.numel.size());
  CheckResidualIsGiven(a.residual, codec);
  const phi::DDim out = CheckPackets(a.packets, codec), given = a.received.dims();
  const bool dense = given.size() == 3 && given[2] == PacketBytes(Codec::kDense);
  const phi::DDim in = CheckPackets(a.received, dense ? Codec::kDense : codec);
  PADDLE_EXT_REQUIRE(in[0] % out[0] == 0,
                     "%s has the shape [%s], which is not whole copies of packets, [%s].",
                     a.received.Label(), in, out);
  PADDLE_EXT_REQUIRE(a.first_row >= 0 && a.first_row + out[0] <= a.world_size,
                     "%s: first_row is %d, but its %d rows must lie within world_size, %d.",
                     a.step.op, a.first_row, out[0], a.world_size);
  for (const phi::DDim& dims : {in, out}) {
    CheckSpans(a, dims, a.world_size, [&](size_t i) { return a.numel[i]; });
  }
  CheckShares(a, a.residual);
}

template <typename Args>
void MomentsInferMeta(Codec codec, const Args& a) {
  CheckPackets(a.received, codec);
  ReduceInferMeta(codec, a);
  CheckShares(a, a.moment1);
  CheckShares(a, a.moment2);
  CheckAdamOptions(a);
}

template <typename Args>
void ApplyInferMeta(Codec codec, const Args& a) {
  CheckUpdate(a);
  a.param.Leads({&a.step});
  const phi::DDim dims = CheckPackets(a.packets, codec);
  CheckSpans(a, dims, dims[0], [&](size_t i) { return a.param[i].numel(); });
}

template <typename Args>
void AdamwInferMeta(Codec codec, const Args& a) {
  ApplyInferMeta(codec, a);
}

template <typename Args>
void SgdInferMeta(Codec codec, const Args& a) {
  ApplyInferMeta(codec, a);
  a.param.Leads({&a.velocity});
  const DataType math_type = MathType(a.param[0].dtype());
  for (size_t i = 0; i < a.param.size(); ++i) {
    a.velocity[i].Is({math_type}).Holds(a.param[i].numel());
  }
}

#define PADDLE_EXT_INFER_META(Name, Stage)        \
  template <typename Args>                        \
  void Name##Stage##InferMeta(const Args& args) { \
    Stage##InferMeta(Codec::k##Name, args);       \
  }
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_INFER_META, Encode)
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_INFER_META, Reduce)
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_INFER_META, Sgd)
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_INFER_META, Moments)
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_INFER_META, Adamw)

}  // namespace paddle_ext
