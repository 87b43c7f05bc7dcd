// Runs an op on a table of tensors. The device is the first argument, for overloads to tell apart.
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

struct Cpu {};

// launch.cc instantiates it for each op.
template <typename Tensor, typename Options>
void Launch(Cpu, const std::vector<Tensor>& tensors, const Options& options);
template <typename T>
void LaunchFold(Cpu, const Tile<T>& tile, const Totals<double>& totals);
template <typename T>
void LaunchWeigh(Cpu, const Tile<T>& tile, const Totals<T>& totals);
void LaunchSummary(Cpu, const std::vector<SummaryTensor>& tensors, const SummaryOptions& options);
void LaunchMeasure(Cpu, const std::vector<MeasureTensor>& tensors, const MeasureOptions& options);
void LaunchDecode(Cpu, const std::vector<DecodeTensor>& tensors, const DecodeOptions& options);
// Each of these does the work of two launches on the same tensors, in one pass over their memory.
void LaunchSketchAndMark(Cpu, const std::vector<MeasureTensor>& sketches,
                         const MeasureOptions& options, const std::vector<MarkTensor>& marks);
void LaunchDecodeAndSketch(Cpu, const std::vector<DecodeTensor>& tensors,
                           const DecodeOptions& options,
                           const std::vector<MeasureTensor>& sketches);
void LaunchCheck(Cpu, const std::vector<GradientView>& tensors, float limit, bool* found);
void LaunchCount(Cpu, int64_t* counters, const bool* skip_update, int64_t warn_every);

}  // namespace paddle_ext
