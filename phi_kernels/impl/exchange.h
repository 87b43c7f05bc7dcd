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
  return {numel, a.first_slot[i], Data<int64_t>(*a.step[i]), MasksOf(a, i)};
}

template <typename, typename Context, typename Args>
void Encode(Codec codec, const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.grad.size(), [&](size_t i) {
    return EncodeTensor{SpanOf(a, i, a.grad[i]->numel()), ArrayOf(*a.grad[i]),
                        Data<float>(a.residual_out, i)};
  });
  Launch(DeviceOf(dev_ctx), tensors,
         EncodeOptions{PacketsOf(*a.packets_out, codec), Data<bool>(a.skip_update), a.seed});
}

template <typename Args>
ReduceTensor ReduceTensorOf(const Args& a, size_t i) {
  return {SpanOf(a, i, a.numel[i]), Data<float>(a.residual_out, i)};
}

template <typename Args>
ReduceOptions ReduceOptionsOf(Codec codec, const Args& a) {
  const Packets received = PacketsOf(a.received, codec), packets = PacketsOf(*a.packets_out, codec);
  return {
      received,     packets, Data<bool>(a.skip_update), received.rows / packets.rows, a.first_row,
      a.world_size, a.seed};
}

template <typename, typename Context, typename Args>
void Reduce(Codec codec, const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.step.size(), [&](size_t i) { return ReduceTensorOf(a, i); });
  Launch(DeviceOf(dev_ctx), tensors, ReduceOptionsOf(codec, a));
}

template <typename, typename Context, typename Args>
void Moments(Codec codec, const Context& dev_ctx, const Args& a) {
  const auto tensors = Table(a.step.size(), [&](size_t i) {
    return MomentsTensor{ReduceTensorOf(a, i), Data<float>(a.moment1_out, i),
                         Data<float>(a.moment2_out, i)};
  });
  Launch(DeviceOf(dev_ctx), tensors,
         MomentsOptions{ReduceOptionsOf(codec, a), static_cast<float>(a.beta1),
                        static_cast<float>(a.beta2), static_cast<float>(a.epsilon)});
}

template <typename T, typename Context, typename Args>
ApplyOptions<T> ApplyOptionsOf(Codec codec, Leg leg, const Context& dev_ctx, const Args& a) {
  return {PacketsOf(a.packets, codec),
          LearningRate<T>(dev_ctx, a),
          Data<bool>(a.skip_update),
          static_cast<T>(a.lr_scale),
          a.seed,
          leg};
}

template <typename Param, typename Context, typename Args>
void Adamw(Codec codec, const Context& dev_ctx, const Args& a) {
  using T = Math<Param>;
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return DescentTensor{SpanOf(a, i, a.param[i]->numel()), WeightsOf(a, i)};
  });
  Launch(DeviceOf(dev_ctx), tensors,
         DescentOptions<T>{ApplyOptionsOf<T>(codec, Leg::kDown, dev_ctx, a),
                           static_cast<T>(a.weight_decay)});
}

template <typename Param, typename Context, typename Args>
void Sgd(Codec codec, const Context& dev_ctx, const Args& a) {
  using T = Math<Param>;
  const auto tensors = Table(a.param.size(), [&](size_t i) {
    return MomentumTensor<T>{SpanOf(a, i, a.param[i]->numel()), WeightsOf(a, i),
                             Data<T>(a.velocity_out, i)};
  });
  const MomentumRule<T> rule{static_cast<T>(a.mu), static_cast<T>(a.weight_decay),
                             static_cast<T>(a.rescale_grad), a.use_nesterov};
  const Leg leg = a.reduced ? Leg::kDown : Leg::kUp;
  Launch(DeviceOf(dev_ctx), tensors,
         MomentumOptions<T>{ApplyOptionsOf<T>(codec, leg, dev_ctx, a), rule});
}

// A kernel with no data_type in ops.yaml gets no T.
#define PADDLE_EXT_KERNEL(Name, Stage)                          \
  template <typename T = void, typename Context, typename Args> \
  void Name##Stage(const Context& dev_ctx, const Args& args) {  \
    Stage<T>(Codec::k##Name, dev_ctx, args);                    \
  }
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_KERNEL, Encode)
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_KERNEL, Reduce)
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_KERNEL, Sgd)
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_KERNEL, Moments)
PADDLE_EXT_FOR_EACH_CODEC(PADDLE_EXT_KERNEL, Adamw)

}  // namespace paddle_ext
