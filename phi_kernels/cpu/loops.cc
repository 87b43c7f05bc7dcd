// Compiled once for each instruction set, with PADDLE_EXT_LOOPS and PADDLE_EXT_LANES set.
#include "phi_kernels/cpu/loops.h"

#include "phi_kernels/cpu/apply_loop.h"
#include "phi_kernels/cpu/asgd_loop.h"
#include "phi_kernels/cpu/exchange_loop.h"
#include "phi_kernels/cpu/moments_loop.h"

namespace paddle_ext::cpu {

extern constexpr Loops PADDLE_EXT_LOOPS{
    {AsgdChunks<float>, MomentumBlocks<float>, DescendBlocks<float>},
    {AsgdChunks<double>, MomentumBlocks<double>, DescendBlocks<double>},
    LargestMagnitude,
    EncodeBlocks,
    ReduceTurns,
    MomentsTurns};

}  // namespace paddle_ext::cpu
