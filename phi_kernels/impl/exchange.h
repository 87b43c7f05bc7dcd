#pragma once

#include <utility>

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
  Span span{numel, a.first_slot[i], Data<int64_t>(*a.step[i]), {}};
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
float* TokensOf(const Args& a, const paddle::optional<phi::DenseTensor>& table, size_t i) {
  return HasTokens(a, i) ? Data<float>(table) + a.first_token[i] : nullptr;
}

inline uint8_t* TokenCodes(const Span& span) {
  return span.units.codes + Vocabulary(span).rows + span.units.columns;
}

template <typename Args>
Corrections CorrectionsOf(const Args& a, size_t i) {
  return {EntryOf(a, a.clip_factor, i), EntryOf(a, a.true_norm, i), EntryOf(a, a.decoded_norm, i),
          TokensOf(a, a.token_roots, i), a.uncorrected_steps};
}

template <typename T, typename Args>
AdamNumbers<T> AdamNumbersOf(const Args& a) {
  return {static_cast<T>(a.beta1), static_cast<T>(a.beta2), static_cast<T>(a.epsilon)};
}

template <typename Context, typename Args>
void Measure(const Context& dev_ctx, const Args& a) {
  float* workspace = Data<float>(a.workspace);
  const auto tensors = Table(a.grad.size(), [&](size_t i) {
    MeasureTensor t{SpanOf(a, i, a.grad[i]->numel()),
                    ArrayOf(*a.grad[i]),
                    a.up_residual ? ArrayOf(*(*a.up_residual)[i]) : Array{},
                    a.down_residual ? Data<float>(*(*a.down_residual)[i]) : nullptr,
                    nullptr,
                    workspace};
    if (!a.index.empty()) {
      const auto [first, sums] = SketchAt(a, a.index[i]);
      t.sketch = Data<uint16_t>(a.side_info) + first;
      t.folds = __builtin_ctzll(kSketchSums / sums);
    }
    workspace += MeasureWorkspace(t.span.numel, t.span.units.columns);
    if (HasTokens(a, i)) {
      t.token_codes = TokenCodes(t.span), t.token_sums = workspace;
      workspace += Vocabulary(t.span).Workspace();
    }
    return t;
  });
  LaunchMeasure(DeviceOf(dev_ctx), tensors,
                {Data<bool>(a.skip_update), a.own_shard, a.node_shards, a.world_size, a.seed,
                 Data<bool>(a.found), static_cast<float>(a.limit)});
}

// It takes its room from the workspace.
inline MeasureTensor FingerprintOf(const phi::DenseTensor& x, float* sums, float*& workspace) {
  MeasureTensor t{{x.numel()}, ArrayOf(x)};
  t.sketch = sums, t.is_fingerprint = true;
  t.workspace = std::exchange(workspace, workspace + MeasureWorkspace(x.numel(), 0));
  return t;
}

template <typename Context, typename Args>
void Fingerprint(const Context& dev_ctx, const Args& a) {
  float* workspace = Data<float>(a.workspace);
  const auto sketches = Table(a.x.size(), [&](size_t i) {
    return FingerprintOf(*a.x[i], Data<float>(a.sums) + i * kSketchSums, workspace);
  });
  const MeasureOptions options{
      nullptr, 0, 0, 1, 0, Data<bool>(a.found), static_cast<float>(a.limit)};
  if (!a.marks) return LaunchMeasure(DeviceOf(dev_ctx), sketches, options);
  const auto marks = Table(a.x.size(), [&](size_t i) {
    uint32_t* words = Data<uint32_t>(a.marks_out, i);
    return MarkTensor{ArrayOf(*a.x[i]), words ? a.x[i]->numel() : 0, words,
                      Data<unsigned long long>(a.counts) + 2 * i};
  });
  LaunchSketchAndMark(DeviceOf(dev_ctx), sketches, options, marks);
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
  const auto tensors = Table(a.true_norm.numel(), [&](size_t i) {
    const auto [first, sums] = SketchAt(a, i);
    return SketchTensor{Data<uint16_t>(a.side_info) + first, Data<float>(a.true_norm) + i, sums};
  });
  Launch(DeviceOf(dev_ctx), tensors, SketchOptions{nullptr, a.ranks});
}

template <typename Context, typename Args>
void Encode(const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.grad.size(), [&](size_t i) {
    return EncodeTensor{SpanOf(a, i, a.grad[i]->numel()), ArrayOf(*a.grad[i]),
                        a.residual ? ArrayOf(*a.residual_out[i]) : Array{}};
  });
  const EncodeHalves halves{!a.writes_packets, !(a.writes_residual && a.residual)};
  const Packets packets = PacketsOf(*a.packets_out, CodecOf(a.bits));
  Launch(DeviceOf(dev_ctx), tensors,
         EncodeOptions{packets, Data<bool>(a.skip_update), a.seed, halves});
}

template <typename Args>
ReduceTensor ReduceTensorOf(const Args& a, size_t i) {
  return {SpanOf(a, i, a.numel[i]), Data<float>(a.residual_out, i)};
}

template <typename Args>
ReduceOptions ReduceOptionsOf(const Args& a) {
  const Codec codec = CodecOf(a.bits);
  const Packets received = PacketsOf(a.received, codec), packets = PacketsOf(*a.packets_out, codec);
  const int64_t sources = received.shards / packets.shards;
  const bool* skip_update = Data<bool>(a.skip_update);
  return {received, packets, skip_update, sources, a.first_shard, a.world_size, a.seed};
}

template <typename Context, typename Args>
void Reduce(const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.step.size(), [&](size_t i) { return ReduceTensorOf(a, i); });
  Launch(DeviceOf(dev_ctx), tensors, ReduceOptionsOf(a));
}

template <typename Context, typename Args>
void ReduceAdam(const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.step.size(), [&](size_t i) {
    return MomentsTensor{ReduceTensorOf(a, i), CorrectionsOf(a, i), Data<float>(a.moment1_out, i),
                         Data<float>(a.moment2_out, i)};
  });
  Launch(DeviceOf(dev_ctx), tensors, MomentsOptions{ReduceOptionsOf(a), AdamNumbersOf<float>(a)});
}

template <typename Args>
Arrival ArrivalOf(const Args& a, Codec codec) {
  const Leg leg = a.reduced ? Leg::kDown : Leg::kUp;
  return {PacketsOf(a.packets, codec), Data<bool>(a.skip_update), a.sources, a.seed, leg, false};
}

template <typename Context, typename Args>
void Decode(const Context& dev_ctx, const Args& a) {
  double* workspace = Data<double>(a.workspace);
  auto tensors = Table(a.step.size(), [&](size_t i) {
    DecodeTensor t{SpanOf(a, i, a.numel[i]), a.grad ? ArrayOf(*a.grad_out[i]) : Array{},
                   EntryOf(a, a.decoded_norm, i), workspace, TokensOf(a, a.token_squares, i)};
    if (a.marks) t.marks = Data<uint32_t>(*(*a.marks)[i]);
    if (t.norm) workspace += Chunks(a.numel[i]);
    return t;
  });
  float* rest = reinterpret_cast<float*>(workspace);
  for (DecodeTensor& t : tensors) {
    if (t.HasTokens()) t.token_sums = std::exchange(rest, rest + Vocabulary(t.span).Workspace());
  }
  const DecodeOptions options{ArrivalOf(a, CodecOf(a.bits)), a.first_shard, a.world_size,
                              static_cast<float>(a.keep)};
  if (!a.sums) return LaunchDecode(DeviceOf(dev_ctx), tensors, options);
  const auto sketches = Table(a.step.size(), [&](size_t i) {
    return FingerprintOf(*a.grad_out[i], Data<float>(a.sums) + a.index[i] * kSketchSums, rest);
  });
  LaunchDecodeAndSketch(DeviceOf(dev_ctx), tensors, options, sketches);
}

template <typename Context, typename Args>
void Difference(const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.x.size(), [&](size_t i) {
    return DifferenceTensor{ArrayOf(*a.x[i]), ArrayOf(*a.y[i]), ArrayOf(*a.gap_out[i]),
                            a.x[i]->numel()};
  });
  Launch(DeviceOf(dev_ctx), tensors, DifferenceOptions{});
}

template <typename Context, typename Args>
void TokenRho(const Context& dev_ctx, const Args& a) {
  std::vector<TokenRhoTensor> tensors;
  for (size_t i = 0; i < a.step.size(); ++i) {
    if (!HasTokens(a, i)) continue;
    const Span span = SpanOf(a, i, a.numel[i]);
    tensors.push_back({TokenCodes(span), Data<float>(a.true_norm) + a.index[i],
                       Data<float>(a.token_squares) + a.first_token[i], Vocabulary(span).Tokens()});
  }
  Launch(DeviceOf(dev_ctx), tensors, TokenRhoOptions{Data<bool>(a.skip_update)});
}

template <typename Context, typename Args>
void Rescale(const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.x.size(), [&](size_t i) {
    const int64_t place = a.index.empty() ? i : a.index[i];
    const bool by_tokens = HasTokens(a, i);
    return RescaleTensor{
        ArrayOf(*a.x_out[i]),
        a.moment2 ? ArrayOf(*a.moment2_out[i]) : Array{},
        a.param ? ArrayOf(*(*a.param)[i]) : Array{},
        Data<float>(a.factor) + place,
        a.moment2 ? Data<float>(a.root) + (by_tokens ? a.first_token[i] : place) : nullptr,
        a.x[i]->numel(),
        by_tokens ? a.x[i]->dims()[1] : 0};
  });
  Launch(DeviceOf(dev_ctx), tensors, RescaleOptions{nullptr, a.gain, a.weight_decay});
}

template <typename T, typename Context, typename Args>
ApplyOptions<T> ApplyOptionsOf(const Context& dev_ctx, const Args& a, const Arrival& arrival) {
  return {arrival, static_cast<T>(a.lr_scale), LearningRate<T>(dev_ctx, a)};
}

template <typename Param, typename Context, typename Args>
void RunSgd(const Context& dev_ctx, const Args& a, Codec codec) {
  using T = Math<Param>;
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return MomentumTensor<T>{SpanOf(a, i, a.param[i]->numel()), WeightsOf(a, i),
                             EntryOf(a, a.clip_factor, i), Data<T>(a.velocity_out, i)};
  });
  const MomentumRule<T> rule{static_cast<T>(a.momentum), static_cast<T>(a.weight_decay),
                             static_cast<T>(a.rescale_grad), a.use_nesterov};
  Launch(DeviceOf(dev_ctx), tensors,
         MomentumOptions<T>{ApplyOptionsOf<T>(dev_ctx, a, ArrivalOf(a, codec)), rule});
}

template <typename Param, typename Context, typename Args>
void BinarySgd(const Context& dev_ctx, const Args& a) {
  RunSgd<Param>(dev_ctx, a, Codec::kBinary);
}

template <typename Param, typename Context, typename Args>
void TernarySgd(const Context& dev_ctx, const Args& a) {
  RunSgd<Param>(dev_ctx, a, Codec::kTernary);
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
         AdamwOptions<T>{ApplyOptionsOf<T>(dev_ctx, a, ArrivalOf(a, CodecOf(a.bits))),
                         AdamNumbersOf<T>(a), static_cast<T>(a.weight_decay)});
}

template <typename Param, typename Context, typename Args>
void DecodeDescend(const Context& dev_ctx, const Args& a) {
  using T = Math<Param>;
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return DescentTensor{SpanOf(a, i, a.param[i]->numel()), WeightsOf(a, i)};
  });
  const Packets packets = PacketsOf(a.packets, CodecOf(a.bits));
  const Arrival arrival{packets, Data<bool>(a.skip_update), 1, a.seed, Leg::kDown, true};
  Launch(DeviceOf(dev_ctx), tensors,
         DescentOptions<T>{ApplyOptionsOf<T>(dev_ctx, a, arrival), static_cast<T>(a.weight_decay)});
}

}  // namespace paddle_ext
