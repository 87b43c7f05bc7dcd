// Runs an op on a table of tensors, in a stream. Nothing here waits for the device.
#pragma once

#include <vector>

#include "phi_kernels/funcs/asgd.h"
#include "phi_kernels/funcs/compressed_adam.h"
#include "phi_kernels/funcs/marks.h"
#include "phi_kernels/funcs/momentum.h"
#include "phi_kernels/funcs/side_info.h"
#include "phi_kernels/funcs/summary.h"
#include "phi_kernels/funcs/tile.h"

namespace paddle_ext {

struct Gpu {
  int device;
  void* stream;  // a cudaStream_t
};

// Each op's .cu file instantiates it.
template <typename Tensor, typename Options>
void Launch(Gpu gpu, const std::vector<Tensor>& tensors, const Options& options);
template <typename T>
void LaunchFold(Gpu gpu, const Tile<T>& tile, const Totals<double>& totals);
template <typename T>
void LaunchWeigh(Gpu gpu, const Tile<T>& tile, const Totals<T>& totals);
void LaunchSummary(Gpu gpu, const std::vector<SummaryTensor>& tensors,
                   const SummaryOptions& options);
void LaunchMeasure(Gpu gpu, const std::vector<MeasureTensor>& tensors,
                   const MeasureOptions& options);
void LaunchDecode(Gpu gpu, const std::vector<DecodeTensor>& tensors, const DecodeOptions& options);
void LaunchCheck(Gpu gpu, const std::vector<GradientView>& tensors, float limit, bool* found);
void LaunchCount(Gpu gpu, int64_t* counters, const bool* skip_update, int64_t warn_every);

// Each of these is two launches here, and one pass on the CPU.
void LaunchSketchAndMark(Gpu gpu, const std::vector<MeasureTensor>& sketches,
                         const MeasureOptions& options, const std::vector<MarkTensor>& marks);
void LaunchDecodeAndSketch(Gpu gpu, const std::vector<DecodeTensor>& tensors,
                           const DecodeOptions& options,
                           const std::vector<MeasureTensor>& sketches);

// A part of measuring and of decoding: sums the vocabulary matrices' squares by token.
template <typename Tensor, typename Options>
void LaunchTokens(Gpu gpu, const std::vector<Tensor>& tensors, const Options& options);

}  // namespace paddle_ext
