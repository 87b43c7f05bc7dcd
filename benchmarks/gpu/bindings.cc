// The launchers as C functions, on tables that structs.py lays out.
#include <cstring>
#include <exception>
#include <string>

#include "phi_kernels/cpu/apply_loop.h"
#include "phi_kernels/format1/stages.h"
#include "phi_kernels/gpu/launch.h"

using namespace paddle_ext;

namespace {

struct Request {
  const void* tensors;
  int64_t count;
  const void* options;
  int64_t tensor_bytes;
  int64_t options_bytes;
  void* stream;
};

struct CheckArguments {
  float limit;
  bool* found;
};

struct CountArguments {
  int64_t* counters;
  const bool* skip_update;
  int64_t warn_every;
};

template <typename Tensor, typename Options, typename Body>
const char* Serve(const Request& request, Body body) {
  static std::string error;
  if (request.tensor_bytes != sizeof(Tensor) || request.options_bytes != sizeof(Options)) {
    return "structs.py and phi_kernels/funcs disagree on the size of a struct";
  }
  const auto* first = static_cast<const Tensor*>(request.tensors);
  try {
    body(Gpu{0, request.stream}, std::vector<Tensor>(first, first + request.count),
         *static_cast<const Options*>(request.options));
  } catch (const std::exception& thrown) {
    return (error = thrown.what()).c_str();
  }
  return nullptr;
}

}  // namespace

#define BIND(name, Tensor, Options, statement)                                              \
  extern "C" const char* name(const Request* request) {                                     \
    return Serve<Tensor, Options>(                                                          \
        *request, [](Gpu gpu, const auto& tensors, const Options& options) { statement; }); \
  }
#define BIND_LAUNCH(name, Tensor, Options) \
  BIND(name, Tensor, Options, Launch(gpu, tensors, options))
#define BIND_TYPED(T)                                                              \
  BIND(fold_##T, Tile<T>, Totals<double>, LaunchFold(gpu, tensors[0], options))    \
  BIND(weigh_##T, Tile<T>, Totals<T>, LaunchWeigh(gpu, tensors[0], options))       \
  BIND_LAUNCH(asgd_##T, AsgdTensor<T>, AsgdOptions<T>)                             \
  BIND_LAUNCH(adam_##T, AdamTensor<T>, AdamOptions<T>)                             \
  BIND_LAUNCH(plain_momentum_##T, PlainMomentumTensor<T>, PlainMomentumOptions<T>) \
  BIND_LAUNCH(momentum_##T, MomentumTensor<T>, MomentumOptions<T>)                 \
  BIND_LAUNCH(adamw_##T, AdamwTensor<T>, AdamwOptions<T>)                          \
  BIND_LAUNCH(descent_##T, DescentTensor, DescentOptions<T>)

BIND_TYPED(float)
BIND_TYPED(double)
BIND(measure_float, MeasureTensor, MeasureOptions, LaunchMeasure(gpu, tensors, options))
BIND_LAUNCH(combine_float, CombineTensor, CombineOptions)
BIND_LAUNCH(sketch_norm_float, SketchTensor, SketchOptions)
BIND(decode_float, DecodeTensor, DecodeOptions, LaunchDecode(gpu, tensors, options))
BIND_LAUNCH(token_rho_float, TokenRhoTensor, TokenRhoOptions)
BIND_LAUNCH(format1_float, format1::Tensor, format1::Options)
BIND_LAUNCH(rescale_float, RescaleTensor, RescaleOptions)
BIND_LAUNCH(difference_float, DifferenceTensor, DifferenceOptions)
BIND_LAUNCH(mark_float, MarkTensor, MarkOptions)
BIND_LAUNCH(keep_float, MarkTensor, KeepOptions)
BIND_LAUNCH(encode_float, EncodeTensor, EncodeOptions)
BIND_LAUNCH(reduce_float, ReduceTensor, ReduceOptions)
BIND_LAUNCH(moments_float, MomentsTensor, MomentsOptions)
BIND(check_float, GradientView, CheckArguments,
     LaunchCheck(gpu, tensors, options.limit, options.found))
BIND(count_float, GradientView, CountArguments,
     LaunchCount(gpu, options.counters, options.skip_update, options.warn_every))

BIND(summary_float, SummaryTensor, SummaryOptions, LaunchSummary(gpu, tensors, options))

// The CPU's side of the wire, to exchange packets with.
BIND(host_encode_float, EncodeTensor, EncodeOptions,
     for (const auto& t : tensors) cpu::EncodeBlocks(t, options, 0, t.span.Blocks()))
BIND(host_decode_float, DecodeTensor, DecodeOptions,
     for (const auto& t : tensors) cpu::DecodeChunks(t, options, 0, Chunks(t.span.numel)))
