// Launches an op on many tensors at once, with their table passed by value. An op says, by
// overloads on its tensor and options types:
//   Units(tensor, options)          how many warps the tensor needs
//   Process(tensor, options, unit)  one warp's work
//   Finish(tensor, options)         optional: one warp's, after all of those
#pragma once

#include <stdexcept>
#include <string>

#include "phi_kernels/gpu/launch.h"
#include "phi_kernels/gpu/warp.cuh"

namespace paddle_ext::gpu {

// Kernel arguments may take 32 KB from CUDA 12.1 and Volta on. The list of targets is ascending.
inline constexpr int kTargets[] = {__CUDA_ARCH_LIST__};
inline constexpr int kSmallArguments = 4096, kLargeArgumentsSince = 12010;
inline constexpr int kLargeArguments =
    CUDART_VERSION >= kLargeArgumentsSince && kTargets[0] >= 700 ? 32764 : kSmallArguments;

// How many thread blocks a multiprocessor must have registers for. An op may specialise it.
template <typename Options>
inline constexpr int kResident = 3;
template <template <typename> typename Options>
inline constexpr int kResident<Options<double>> = 2;

template <typename Tensor, typename Options, int kBytes>
struct Table {
  static constexpr int kCapacity =
      (kBytes - sizeof(Options) - 32) / (sizeof(Tensor) + sizeof(uint32_t));

  Options options;
  int size;
  // Where each tensor's thread blocks start in the grid, and then where the last ends.
  uint32_t starts[kCapacity + 1];
  Tensor tensors[kCapacity];
};

template <typename Options>
PADDLE_EXT_DEVICE bool Skips(const Options& options) {
  return options.skip_update && *options.skip_update;
}

template <typename Tensor, typename Options, int kBytes>
__global__ void __launch_bounds__(kThreads, kResident<Options>)
    ProcessAll(const __grid_constant__ Table<Tensor, Options, kBytes> table) {
  if (Skips(table.options)) return;
  // The last tensor that starts here or before, which is never an empty one.
  int index = 0;
  for (int end = table.size; end - index > 1;) {
    const int middle = (index + end) / 2;
    (table.starts[middle] <= blockIdx.x ? index : end) = middle;
  }
  const Tensor& tensor = table.tensors[index];
  const int64_t unit = int64_t{blockIdx.x - table.starts[index]} * kWarps + Warp();
  if (unit < Units(tensor, table.options)) Process(tensor, table.options, unit);
}

template <typename Tensor, typename Options, int kBytes>
__global__ void FinishAll(const __grid_constant__ Table<Tensor, Options, kBytes> table) {
  if (!Skips(table.options)) Finish(table.tensors[blockIdx.x], table.options);
}

template <typename Tensor, typename Options, typename = void>
inline constexpr bool kHasFinish = false;
template <typename Tensor, typename Options>
inline constexpr bool
    kHasFinish<Tensor, Options, decltype(Finish(std::declval<Tensor>(), std::declval<Options>()))> =
        true;

inline void Check(cudaError_t error) {
  if (error != cudaSuccess)
    throw std::runtime_error(std::string("paddle-ext: CUDA: ") + cudaGetErrorString(error));
}

// A stream takes launches only while its own device is the current one.
template <typename Argument>
void Start(Gpu gpu, void (*kernel)(Argument), int64_t blocks, int threads, Argument& argument) {
  if (blocks == 0) return;
  int current = 0;
  Check(cudaGetDevice(&current));
  if (current != gpu.device) Check(cudaSetDevice(gpu.device));
  void* arguments[] = {&argument};
  const cudaError_t error = cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, 0,
                                             static_cast<cudaStream_t>(gpu.stream));
  if (current != gpu.device) Check(cudaSetDevice(current));
  Check(error);
}

template <int kBytes, typename Tensor, typename Options>
void LaunchInTables(Gpu gpu, const std::vector<Tensor>& tensors, const Options& options) {
  Table<Tensor, Options, kBytes> table{};
  static_assert(sizeof(table) <= kBytes);
  table.options = options;
  for (size_t first = 0; first < tensors.size(); first += table.size) {
    table.size = Min<size_t>(tensors.size() - first, table.kCapacity);
    // A grid holds 2^31 thread blocks, which is 4e12 elements.
    for (int i = 0; i < table.size; ++i) {
      table.tensors[i] = tensors[first + i];
      table.starts[i + 1] = table.starts[i] + CeilDiv(Units(table.tensors[i], options), kWarps);
    }
    Start(gpu, ProcessAll<Tensor, Options, kBytes>, table.starts[table.size], kThreads, table);
    if constexpr (kHasFinish<Tensor, Options>) {
      Start(gpu, FinishAll<Tensor, Options, kBytes>, table.size, kWarp, table);
    }
  }
}

}  // namespace paddle_ext::gpu

namespace paddle_ext {

template <typename Tensor, typename Options>
void Launch(Gpu gpu, const std::vector<Tensor>& tensors, const Options& options) {
  // A driver older than r530 runs the code of any CUDA 12 toolkit, but not with large arguments.
  int driver = 0;
  gpu::Check(cudaDriverGetVersion(&driver));
  driver >= gpu::kLargeArgumentsSince
      ? gpu::LaunchInTables<gpu::kLargeArguments>(gpu, tensors, options)
      : gpu::LaunchInTables<gpu::kSmallArguments>(gpu, tensors, options);
}

}  // namespace paddle_ext
