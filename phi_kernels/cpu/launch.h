// Runs an op on a table of tensors. The device is the first argument, for overloads to tell apart.
#pragma once

#include <vector>

#include "phi_kernels/funcs/asgd.h"
#include "phi_kernels/funcs/compressed_adam.h"
#include "phi_kernels/funcs/momentum.h"
#include "phi_kernels/funcs/side_info.h"
#include "phi_kernels/funcs/summary.h"
#include "phi_kernels/funcs/tile.h"

namespace paddle_ext {

struct Cpu {};

template <typename T>
void Launch(Cpu, const std::vector<AdamTensor<T>>& tensors, const AdamOptions<T>& options);
template <typename T>
void Launch(Cpu, const std::vector<AsgdTensor<T>>& tensors, const AsgdOptions<T>& options);
template <typename T>
void Launch(Cpu, const std::vector<MomentumTensor<T>>& tensors, const MomentumOptions<T>& options);
template <typename T>
void Launch(Cpu, const std::vector<DescentTensor>& tensors, const DescentOptions<T>& options);
template <typename T>
void Launch(Cpu, const std::vector<AdamwTensor<T>>& tensors, const AdamwOptions<T>& options);
void Launch(Cpu, const std::vector<DecodeTensor>& tensors, const DecodeOptions& options);
void Launch(Cpu, const std::vector<RescaleTensor>& tensors, const RescaleOptions& options);
void Launch(Cpu, const std::vector<CombineTensor>& tensors, const CombineOptions& options);
void Launch(Cpu, const std::vector<SketchTensor>& tensors, const SketchOptions& options);
void Launch(Cpu, const std::vector<MomentsTensor>& tensors, const MomentsOptions& options);
void Launch(Cpu, const std::vector<EncodeTensor>& tensors, const EncodeOptions& options);
void Launch(Cpu, const std::vector<ReduceTensor>& tensors, const ReduceOptions& options);
template <typename T>
void LaunchFold(Cpu, const Tile<T>& tile, const Totals<double>& totals);
template <typename T>
void LaunchWeigh(Cpu, const Tile<T>& tile, const Totals<T>& totals);
void LaunchSummary(Cpu, const std::vector<SummaryTensor>& tensors, const SummaryOptions& options);
void LaunchMeasure(Cpu, const std::vector<MeasureTensor>& tensors, const MeasureOptions& options);
void LaunchCheck(Cpu, const std::vector<GradientView>& tensors, float limit, bool* found);
void LaunchCount(Cpu, int64_t* counters, const bool* skip_update, int64_t warn_every);

}  // namespace paddle_ext
