// Just enough of CUDA to run the kernels' own source on a CPU, where there is no GPU. A warp's
// lanes are coroutines, and each runs until its next shuffle. This checks the logic, not the
// hardware.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(threads)
// An old toolkit, whose small tables make a test cross from one launch to the next sooner.
#define CUDART_VERSION 11080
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

namespace emulator {

constexpr unsigned kLanes = 32;
inline ucontext_t host, lanes[kLanes];
inline unsigned lane_count, shuffles[kLanes];
inline std::function<void()> kernel;

inline void Require(bool condition, const char* fault) {
  if (!condition) std::fprintf(stderr, "emulator: %s\n", fault), std::abort();
}

// Lets the other lanes run up to the same point.
inline void Meet() {
  const unsigned lane = threadIdx.x % kLanes, next = (lane + 1) % kLanes;
  Require(lane_count == kLanes && ++shuffles[lane] == shuffles[0], "a warp diverged at a shuffle");
  threadIdx.x += next - lane;
  swapcontext(&lanes[lane], &lanes[next]);
}

inline void RunLane() {
  kernel();
  Require(shuffles[threadIdx.x % kLanes] == shuffles[0], "a lane left before a shuffle");
  ++threadIdx.x;
}

inline void RunWarp(unsigned first_thread, unsigned count) {
  alignas(64) static char stacks[kLanes][1 << 16];
  lane_count = count, threadIdx.x = first_thread;
  for (unsigned lane = 0; lane < count; ++lane) {
    shuffles[lane] = 0;
    getcontext(&lanes[lane]);
    lanes[lane].uc_stack = {stacks[lane], 0, sizeof(stacks[lane])};
    lanes[lane].uc_link = lane + 1 < count ? &lanes[lane + 1] : &host;
    makecontext(&lanes[lane], RunLane, 0);
  }
  swapcontext(&host, &lanes[0]);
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

template <typename T>
T __shfl_xor_sync(unsigned, T x, int distance) {
  // A lane reads one round's values only after earlier lanes have written the next one's.
  static T values[2][emulator::kLanes];
  const unsigned lane = threadIdx.x % emulator::kLanes, round = emulator::shuffles[lane] % 2;
  values[round][lane] = x;
  emulator::Meet();
  return values[round][lane ^ distance];
}

// The last thread block goes first, since a kernel may rely on no order.
template <typename Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 blocks, dim3 threads, void** arguments,
                             size_t, cudaStream_t) {
  emulator::Require(blocks.x > 0 && sizeof(Argument) <= 4096, "the launch is invalid");
  emulator::kernel = [&] { kernel(*static_cast<Argument*>(arguments[0])); };
  for (blockIdx.x = blocks.x; blockIdx.x-- > 0;) {
    for (unsigned first = 0; first < threads.x; first += emulator::kLanes) {
      emulator::RunWarp(first, std::min(threads.x - first, emulator::kLanes));
    }
  }
  return cudaSuccess;
}
