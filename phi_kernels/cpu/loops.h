// The vectorised loops of one instruction set. Each works on units [begin, end) of one tensor.
#pragma once

#include "phi_kernels/funcs/asgd.h"
#include "phi_kernels/funcs/compressed_adam.h"
#include "phi_kernels/funcs/momentum.h"
#include "phi_kernels/funcs/side_info.h"
#include "phi_kernels/funcs/summary.h"
#include "phi_kernels/funcs/tile.h"

namespace paddle_ext::cpu {

inline constexpr int64_t kAdamChunk = 1024;
// Columns of a tile that are folded together.
inline constexpr int64_t kTileStrip = 512;

// One unit of work measures a piece of a matrix's rows, and sketches about the same elements.
PADDLE_EXT_INLINE int64_t MeasureUnits(const MeasureTensor& t) {
  return t.span.units.codes ? t.RowPieces().Count() : Chunks(t.span.numel);
}

template <typename Tensor, typename Options>
using Loop = void (*)(const Tensor&, const Options&, int64_t begin, int64_t end);

template <typename T>
struct TypedLoops {
  Loop<AsgdTensor<T>, AsgdStep<T>> asgd;
  Loop<AdamTensor<T>, AdamOptions<T>> adam;
  Loop<MomentumTensor<T>, MomentumOptions<T>> momentum;
  Loop<AdamwTensor<T>, AdamwOptions<T>> adamw;
  Loop<DescentTensor, DescentOptions<T>> descend;
  Loop<Tile<T>, Totals<double>> fold_rows, fold_columns;
  Loop<Tile<T>, Totals<T>> weigh_rows;
};

struct Loops : TypedLoops<float>, TypedLoops<double> {
  float (*largest_magnitude)(const GradientView&, int64_t begin, int64_t end);
  Loop<MeasureTensor, MeasureOptions> measure;
  Loop<EncodeTensor, EncodeOptions> encode;
  Loop<ReduceTensor, ReduceOptions> reduce;
  Loop<MomentsTensor, MomentsOptions> moments;
  Loop<DecodeTensor, DecodeOptions> decode;
  Loop<RescaleTensor, RescaleOptions> rescale;
  Loop<SummaryTensor, SummaryOptions> summarise;
};

extern const Loops kBaselineLoops, kAvx2Loops, kAvx512Loops;

}  // namespace paddle_ext::cpu
