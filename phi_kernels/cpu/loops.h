// The vectorised loops of one instruction set. Each works on units [begin, end) of one tensor.
#pragma once

#include "phi_kernels/funcs/asgd.h"
#include "phi_kernels/funcs/momentum.h"

namespace paddle_ext::cpu {

template <typename Tensor, typename Options>
using Loop = void (*)(const Tensor&, const Options&, int64_t begin, int64_t end);

template <typename T>
struct UpdateLoops {
  Loop<AsgdTensor<T>, AsgdStep<T>> asgd;
  Loop<MomentumTensor<T>, MomentumOptions<T>> momentum;
};

struct Loops : UpdateLoops<float>, UpdateLoops<double> {
  bool (*has_unfit_value)(const GradientView&, int64_t begin, int64_t end);
  Loop<EncodeTensor, EncodeOptions> encode;
  Loop<ReduceTensor, ReduceOptions> reduce;
};

extern const Loops kBaselineLoops, kAvx2Loops, kAvx512Loops;

}  // namespace paddle_ext::cpu
