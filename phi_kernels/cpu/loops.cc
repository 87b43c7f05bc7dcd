// Compiled once for each instruction set, with PADDLE_EXT_LOOPS and PADDLE_EXT_LANES set.
#include "phi_kernels/cpu/loops.h"

#include "phi_kernels/cpu/adam_loop.h"
#include "phi_kernels/cpu/apply_loop.h"
#include "phi_kernels/cpu/asgd_loop.h"
#include "phi_kernels/cpu/exchange_loop.h"
#include "phi_kernels/cpu/measure_loop.h"
#include "phi_kernels/cpu/moments_loop.h"
#include "phi_kernels/cpu/rescale_loop.h"
#include "phi_kernels/cpu/summary_loop.h"
#include "phi_kernels/cpu/tile_loop.h"

namespace paddle_ext::cpu {

template <typename T>
static constexpr TypedLoops<T> kTyped{AsgdChunks<T>,  AdamChunks<T>,    MomentumBlocks<T>,
                                      AdamwBlocks<T>, DescendBlocks<T>, FoldRows<T>,
                                      FoldColumns<T>, WeighRows<T>};

extern constexpr Loops PADDLE_EXT_LOOPS{
    kTyped<float>, kTyped<double>, LargestMagnitude, MeasurePieces, EncodeBlocks,
    ReduceBlocks,  MomentsBlocks,  DecodeChunks,     RescaleChunks, Summarise};

}  // namespace paddle_ext::cpu
