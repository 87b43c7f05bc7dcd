#pragma once

#include "phi_kernels/impl/tensors.h"
#include "phi_kernels/infermeta/exchange.h"

namespace paddle_ext {

template <typename Context, typename Args>
void CheckRange(const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.grad.size(), [&](size_t i) {
    return GradientView{ArrayOf(*a.grad[i]), a.grad[i]->numel()};
  });
  LaunchCheck(DeviceOf(dev_ctx), tensors, static_cast<float>(a.limit), Data<bool>(*a.found_out));
}

template <typename Context, typename Args>
void CountStep(const Context& dev_ctx, const Args& a) {
  LaunchCount(DeviceOf(dev_ctx), Data<int64_t>(*a.counters_out), Data<bool>(a.skip_update),
              a.warn_every);
}

// The width of a packet tells whether it is dense.
inline Packets PacketsOf(const phi::DenseTensor& tensor, Codec codec) {
  const phi::DDim& dims = tensor.dims();
  return {Data<uint8_t>(tensor), dims[0], dims[1],
          dims[2] == PacketBytes(codec) ? codec : Codec::kDense};
}

template <typename Args>
Span SpanOf(const Args& a, size_t i, int64_t numel) {
  Span span{numel, a.first_slot[i], Data<int64_t>(*a.step[i]), {}, {}};
  if constexpr (kHasMasks<Args>) {
    if (!a.row_numel.empty()) span.masks = {a.row_numel[i], a.mask_offset[i]};
  }
  if constexpr (kHasUnits<Args>) {
    if (!a.columns.empty() && a.columns[i]) {
      span.units = {Data<uint8_t>(a.side_info) + a.unit_offset[i], a.columns[i]};
    }
  }
  return span;
}

// A tensor's number in a table that may be absent.
template <typename Args>
float* EntryOf(const Args& a, const paddle::optional<phi::DenseTensor>& table, size_t i) {
  return table ? Data<float>(table) + a.index[i] : nullptr;
}

template <typename Args>
Corrections CorrectionsOf(const Args& a, size_t i) {
  Corrections corrections{};
  if constexpr (kHasClipFactor<Args>) corrections.clip_factor = EntryOf(a, a.clip_factor, i);
  if constexpr (kHasNorms<Args>) {
    corrections.true_norm = EntryOf(a, a.true_norm, i);
    corrections.decoded_norm = EntryOf(a, a.decoded_norm, i);
  }
  return corrections;
}

template <typename T, typename Args>
AdamNumbers<T> AdamNumbersOf(const Args& a) {
  return {static_cast<T>(a.beta1), static_cast<T>(a.beta2), static_cast<T>(a.epsilon)};
}

template <typename Context, typename Args>
void Measure(const Context& dev_ctx, const Args& a) {
  float* workspace = Data<float>(a.workspace);
  const auto tensors = Table(a.grad.size(), [&](size_t i) {
    const MeasureTensor t{
        SpanOf(a, i, a.grad[i]->numel()),
        ArrayOf(*a.grad[i]),
        a.up_residual ? Data<float>(*(*a.up_residual)[i]) : nullptr,
        a.down_residual ? Data<float>(*(*a.down_residual)[i]) : nullptr,
        a.index.empty() ? nullptr : Data<uint16_t>(a.side_info) + a.index[i] * kSketchSums,
        workspace};
    workspace += MeasureWorkspace(t.span.numel, t.span.units.columns);
    return t;
  });
  LaunchMeasure(DeviceOf(dev_ctx), tensors,
                {Data<bool>(a.skip_update), a.own_shard, a.node_shards, a.world_size, a.seed,
                 Data<bool>(a.found), static_cast<float>(a.limit)});
}

template <typename Context, typename Args>
void Combine(const Context& dev_ctx, const Args& a) {
  const int64_t size = a.side_info.numel();
  const CombineTensor t{Data<uint16_t>(a.received), Data<uint16_t>(a.side_info), size / 2};
  Launch(DeviceOf(dev_ctx), std::vector{t},
         CombineOptions{nullptr, a.received.numel() / size, a.sketch_bytes / 2});
}

template <typename Context, typename Args>
void SketchNorm(const Context& dev_ctx, const Args& a) {
  const SketchTensor t{Data<uint16_t>(a.side_info), Data<float>(a.true_norm), a.true_norm.numel()};
  Launch(DeviceOf(dev_ctx), std::vector{t}, SketchOptions{nullptr, a.ranks});
}

template <typename Context, typename Args>
void RunEncode(const Context& dev_ctx, const Args& a, Codec codec, EncodeHalves halves = {}) {
  const auto tensors = Table(a.grad.size(), [&](size_t i) {
    return EncodeTensor{SpanOf(a, i, a.grad[i]->numel()), ArrayOf(*a.grad[i]),
                        Data<float>(a.residual_out, i)};
  });
  Launch(
      DeviceOf(dev_ctx), tensors,
      EncodeOptions{PacketsOf(*a.packets_out, codec), Data<bool>(a.skip_update), a.seed, halves});
}

template <typename Context, typename Args>
void Encode(const Context& dev_ctx, const Args& a) {
  RunEncode(dev_ctx, a, CodecOf(a.bits), {!a.writes_packets, !a.writes_residual});
}

template <typename Args>
ReduceTensor ReduceTensorOf(const Args& a, size_t i) {
  return {SpanOf(a, i, a.numel[i]), Data<float>(a.residual_out, i)};
}

template <typename Args>
ReduceOptions ReduceOptionsOf(const Args& a, Codec codec, int64_t first_shard) {
  const Packets received = PacketsOf(a.received, codec), packets = PacketsOf(*a.packets_out, codec);
  const int64_t sources = received.shards / packets.shards;
  return {received, packets, Data<bool>(a.skip_update), sources, first_shard, a.world_size, a.seed};
}

template <typename Context, typename Args>
void RunReduce(const Context& dev_ctx, const Args& a, Codec codec, int64_t first_shard) {
  const auto tensors = Table(a.step.size(), [&](size_t i) { return ReduceTensorOf(a, i); });
  Launch(DeviceOf(dev_ctx), tensors, ReduceOptionsOf(a, codec, first_shard));
}

template <typename Context, typename Args>
void Reduce(const Context& dev_ctx, const Args& a) {
  RunReduce(dev_ctx, a, CodecOf(a.bits), a.first_shard);
}

template <typename Context, typename Args>
void RunMoments(const Context& dev_ctx, const Args& a, Codec codec, int64_t first_shard,
                bool v_from_m) {
  const auto tensors = Table(a.step.size(), [&](size_t i) {
    return MomentsTensor{ReduceTensorOf(a, i), CorrectionsOf(a, i), Data<float>(a.moment1_out, i),
                         Data<float>(a.moment2_out, i)};
  });
  Launch(DeviceOf(dev_ctx), tensors,
         MomentsOptions{ReduceOptionsOf(a, codec, first_shard), AdamNumbersOf<float>(a), v_from_m});
}

template <typename Context, typename Args>
void ReduceAdam(const Context& dev_ctx, const Args& a) {
  RunMoments(dev_ctx, a, CodecOf(a.bits), a.first_shard, false);
}

template <typename Args>
Arrival ArrivalOf(const Args& a, Codec codec, int64_t sources, bool reduced) {
  const Leg leg = reduced ? Leg::kDown : Leg::kUp;
  return {PacketsOf(a.packets, codec), Data<bool>(a.skip_update), sources, a.seed, leg, false};
}

template <typename Args>
Arrival ArrivalOf(const Args& a) {
  return ArrivalOf(a, CodecOf(a.bits), a.sources, a.reduced);
}

template <typename Context, typename Args>
void Decode(const Context& dev_ctx, const Args& a) {
  double* workspace = Data<double>(a.workspace);
  const auto tensors = Table(a.step.size(), [&](size_t i) {
    const DecodeTensor t{SpanOf(a, i, a.numel[i]), a.grad ? ArrayOf(*a.grad_out[i]) : Array{},
                         EntryOf(a, a.decoded_norm, i), workspace};
    if (t.norm) workspace += Chunks(a.numel[i]);
    return t;
  });
  Launch(DeviceOf(dev_ctx), tensors, DecodeOptions{ArrivalOf(a), a.first_shard, a.world_size});
}

template <typename Context, typename Args>
void Rescale(const Context& dev_ctx, const Args& a) {
  const float* excess = a.moment2 ? Data<float>(a.excess) : nullptr;
  const auto tensors = Table(a.x.size(), [&](size_t i) {
    const RescaleTensor t{
        ArrayOf(*a.x_out[i]),      a.moment2 ? ArrayOf(*a.moment2_out[i]) : Array{},
        Data<float>(a.factor) + i, excess,
        a.x[i]->numel(),           a.by_rows ? a.x[i]->dims()[1] : 0};
    if (excess) excess += a.by_rows ? a.x[i]->dims()[0] : 1;
    return t;
  });
  Launch(DeviceOf(dev_ctx), tensors, RescaleOptions{});
}

template <typename T, typename Context, typename Args>
ApplyOptions<T> ApplyOptionsOf(const Context& dev_ctx, const Args& a, const Arrival& arrival) {
  return {arrival, static_cast<T>(a.lr_scale), LearningRate<T>(dev_ctx, a)};
}

template <typename Param, typename Context, typename Args>
void RunMomentum(const Context& dev_ctx, const Args& a, const Arrival& arrival, double mu) {
  using T = Math<Param>;
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return MomentumTensor<T>{SpanOf(a, i, a.param[i]->numel()), WeightsOf(a, i),
                             CorrectionsOf(a, i).clip_factor, Data<T>(a.velocity_out, i)};
  });
  const MomentumRule<T> rule{static_cast<T>(mu), static_cast<T>(a.weight_decay),
                             static_cast<T>(a.rescale_grad), a.use_nesterov};
  Launch(DeviceOf(dev_ctx), tensors,
         MomentumOptions<T>{ApplyOptionsOf<T>(dev_ctx, a, arrival), rule});
}

template <typename Param, typename Context, typename Args>
void DecodeMomentum(const Context& dev_ctx, const Args& a) {
  RunMomentum<Param>(dev_ctx, a, ArrivalOf(a), a.momentum);
}

template <typename Param, typename Context, typename Args>
void DecodeAdamw(const Context& dev_ctx, const Args& a) {
  using T = Math<Param>;
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return AdamwTensor<T>{
        SpanOf(a, i, a.param[i]->numel()), WeightsOf(a, i),           CorrectionsOf(a, i),
        Data<T>(a.moment1_out, i),         Data<T>(a.moment2_out, i), Data<T>(a.beta1_pow_out, i),
        Data<T>(a.beta2_pow_out, i)};
  });
  Launch(DeviceOf(dev_ctx), tensors,
         AdamwOptions<T>{ApplyOptionsOf<T>(dev_ctx, a, ArrivalOf(a)), AdamNumbersOf<T>(a),
                         static_cast<T>(a.weight_decay)});
}

template <typename Param, typename Context, typename Args>
void RunDescend(const Context& dev_ctx, const Args& a, Codec codec) {
  using T = Math<Param>;
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return DescentTensor{SpanOf(a, i, a.param[i]->numel()), WeightsOf(a, i)};
  });
  Arrival arrival = ArrivalOf(a, codec, 1, true);
  arrival.is_direction = true;
  Launch(DeviceOf(dev_ctx), tensors,
         DescentOptions<T>{ApplyOptionsOf<T>(dev_ctx, a, arrival), static_cast<T>(a.weight_decay)});
}

template <typename Param, typename Context, typename Args>
void DecodeDescend(const Context& dev_ctx, const Args& a) {
  RunDescend<Param>(dev_ctx, a, CodecOf(a.bits));
}

}  // namespace paddle_ext
