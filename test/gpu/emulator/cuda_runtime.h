// Just enough of CUDA to run the kernels' own source on a CPU, where there is no GPU. A thread
// block's threads are coroutines, and each runs until its next shuffle or barrier. This checks the
// logic, not the hardware. It traps misaligned loads, and divergent shuffles and barriers.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define CUDART_VERSION 12010
#define __CUDA_ARCH_LIST__ 700

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
inline const char* cudaGetErrorString(cudaError_t) { return ""; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) {
  return *version = std::atoi(std::getenv("EMULATED_DRIVER")), cudaSuccess;
}

namespace emulator {

constexpr unsigned kLanes = 32, kMostThreads = 256;
inline ucontext_t host, threads[kMostThreads];
inline unsigned thread_count, shuffles[kMostThreads], barriers[kMostThreads];
inline std::function<void()> kernel;

inline void Require(bool condition, const char* fault) {
  if (!condition) std::fprintf(stderr, "emulator: %s\n", fault), std::abort();
}

inline void SwitchTo(unsigned next) {
  swapcontext(&threads[std::exchange(threadIdx.x, next)], &threads[next]);
}

inline bool FollowsFirstLane() {
  return shuffles[threadIdx.x] == shuffles[threadIdx.x / kLanes * kLanes];
}

// Lets the other lanes run up to the same point.
inline void Meet() {
  ++shuffles[threadIdx.x];
  Require(thread_count >= kLanes && FollowsFirstLane(), "a warp diverged at a shuffle");
  SwitchTo(threadIdx.x / kLanes * kLanes + (threadIdx.x + 1) % kLanes);
}

inline void RunThread() {
  kernel();
  Require(FollowsFirstLane(), "a lane left before a shuffle");
  Require(barriers[threadIdx.x] == barriers[0], "a thread left before a barrier");
  ++threadIdx.x;
}

inline void RunThreadBlock(unsigned count) {
  alignas(64) static char stacks[kMostThreads][1 << 16];
  thread_count = count, threadIdx.x = 0;
  for (unsigned thread = 0; thread < count; ++thread) {
    shuffles[thread] = barriers[thread] = 0;
    getcontext(&threads[thread]);
    threads[thread].uc_stack = {stacks[thread], 0, sizeof(stacks[thread])};
    threads[thread].uc_link = thread + 1 < count ? &threads[thread + 1] : &host;
    makecontext(&threads[thread], RunThread, 0);
  }
  swapcontext(&host, &threads[0]);
}

}  // namespace emulator

// Lanes take turns, so these need no lock.
template <typename T>
void atomicAdd(T* target, T x) {
  *target += x;
}
template <typename T>
void atomicMax(T* target, T x) {
  *target = std::max(*target, x);
}
template <typename T>
void atomicMin(T* target, T x) {
  *target = std::min(*target, x);
}

template <typename T>
T atomicCAS(T* target, T expected, T x) {
  const T old = *target;
  if (old == expected) *target = x;
  return old;
}

inline void __syncwarp() { emulator::Meet(); }

inline void __syncthreads() {
  using namespace emulator;
  Require(FollowsFirstLane() && ++barriers[threadIdx.x] == barriers[0],
          "threads diverged at a barrier");
  SwitchTo((threadIdx.x + 1) % thread_count);
}

template <typename T>
T __shfl_sync(unsigned, T x, int source) {
  // A lane reads one round's values only after earlier lanes have written the next one's.
  static T values[2][emulator::kLanes];
  const unsigned round = emulator::shuffles[threadIdx.x] % 2;
  values[round][threadIdx.x % emulator::kLanes] = x;
  emulator::Meet();
  return values[round][source];
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T x, int distance) {
  return __shfl_sync(mask, x, threadIdx.x % emulator::kLanes ^ distance);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return picked;
}

// The last thread block goes first, since a kernel may rely on no order.
template <typename Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 blocks, dim3 threads, void** arguments,
                             size_t, cudaStream_t) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  emulator::Require(blocks.x > 0, "the grid is empty");
  emulator::Require(sizeof(Argument) <= (driver >= 12010 ? 32764 : 4096),
                    "the argument is too large for this driver");
  emulator::kernel = [&] { kernel(*static_cast<Argument*>(arguments[0])); };
  for (blockIdx.x = blocks.x; blockIdx.x-- > 0;) emulator::RunThreadBlock(threads.x);
  return cudaSuccess;
}
