// A warp works on a block of 256 elements. Each lane holds four in a row from each half of it, so
// that a float32 half is one 16-byte load a lane.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "phi_kernels/funcs/codec.h"

#define PADDLE_EXT_DEVICE __device__ __forceinline__
// A register array needs constant indices.
#define PADDLE_EXT_FOR_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace paddle_ext::gpu {

inline constexpr int kWarp = 32, kPerLane = kBlock / kWarp;
inline constexpr int kThreads = 256, kWarps = kThreads / kWarp;

template <typename T>
struct Values {
  T at[kPerLane];

  PADDLE_EXT_DEVICE T& operator[](int i) { return at[i]; }
  PADDLE_EXT_DEVICE T operator[](int i) const { return at[i]; }
};

PADDLE_EXT_DEVICE int Lane() { return threadIdx.x % kWarp; }

// Where a lane's i-th value lies in the block.
PADDLE_EXT_DEVICE int IndexOf(int i) { return i / 4 * (kBlock / 2) + 4 * Lane() + i % 4; }

template <typename T>
PADDLE_EXT_DEVICE T FromLaneAt(int distance, T x) {
  return __shfl_xor_sync(0xFFFFFFFFu, x, distance);
}

template <typename T>
PADDLE_EXT_DEVICE T FromLane(int lane, T x) {
  return __shfl_sync(0xFFFFFFFFu, x, lane);
}

// The shuffle tells the compiler that all lanes agree, so what follows from it is computed once.
PADDLE_EXT_DEVICE int Warp() { return FromLane(0, static_cast<int>(threadIdx.x / kWarp)); }

// Every lane gets the same bits.
template <typename T, typename Combine>
PADDLE_EXT_DEVICE T AcrossLanes(T x, Combine combine) {
  PADDLE_EXT_FOR_EACH(stage, 5) x = combine(x, FromLaneAt(1 << stage, x));
  return x;
}

template <typename T>
PADDLE_EXT_DEVICE T WarpSum(T x) {
  return AcrossLanes(x, [](T a, T b) { return a + b; });
}

// Every thread of a thread block gives an x. The first `width` threads get, in a fixed order, the
// sum over the threads that are a multiple of `width` from them. Only whole groups of `width`
// count. A kernel may call it once.
template <typename T>
PADDLE_EXT_DEVICE T SumOverThreads(T x, int width) {
  __shared__ T parts[kThreads];
  parts[threadIdx.x] = x;
  __syncthreads();
  if (static_cast<int>(threadIdx.x) < width) {
    for (int first = width; first + width <= kThreads; first += width)
      x += parts[first + threadIdx.x];
  }
  return x;
}

// data[first] + data[first + stride] + ..., before `end`, with several loads in flight.
template <typename T>
PADDLE_EXT_DEVICE T StridedSum(const T* data, int64_t first, int64_t stride, int64_t end) {
  T sum = 0;
  for (int64_t at = first; at < end; at += kPerLane * stride) {
    Values<T> x;
    PADDLE_EXT_FOR_EACH(i, kPerLane) x[i] = at + i * stride < end ? data[at + i * stride] : 0;
    PADDLE_EXT_FOR_EACH(i, kPerLane) sum += x[i];
  }
  return sum;
}

// Magnitudes are compared as integers, so that a NaN is the largest and is never lost.
template <typename T>
PADDLE_EXT_DEVICE float LargestMagnitude(const Values<T>& x) {
  const auto larger = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
  uint32_t bits = 0;
  PADDLE_EXT_FOR_EACH(i, kPerLane) {
    bits = larger(bits, BitCast<uint32_t>(static_cast<float>(x[i])) & 0x7FFFFFFFu);
  }
  return BitCast<float>(AcrossLanes(bits, larger));
}

// The first `valid` elements from `offset` on, in any array. Values past them read as zero.
struct Window {
  int64_t offset;
  int valid;

  template <typename T>
  PADDLE_EXT_DEVICE Values<T> Load(const T* data) const {
    return Read<T, T>(data, [](T x) { return x; });
  }

  template <typename T>
  PADDLE_EXT_DEVICE void Store(T* data, const Values<T>& x) const {
    Write<T>(data, x, [](T y) { return y; });
  }

  template <typename T>
  PADDLE_EXT_DEVICE Values<T> Load(Array array) const {
    const auto cast = [](auto x) { return static_cast<T>(x); };
    switch (array.dtype) {
      case DType::kFloat32:
        return Read<T, float>(array.data, cast);
      case DType::kFloat64:
        return Read<T, double>(array.data, cast);
      case DType::kFloat16:
        return Read<T, uint16_t>(array.data,
                                 [](uint16_t x) { return __half2float(__ushort_as_half(x)); });
      case DType::kBfloat16:
        return Read<T, uint16_t>(array.data, [](uint32_t x) { return BitCast<float>(x << 16); });
      default:
        return Read<T, int8_t>(array.data, cast);
    }
  }

  // The weights that an update starts from.
  template <typename T>
  PADDLE_EXT_DEVICE Values<T> Load(Weights weights) const {
    if (sizeof(T) == 8 || !weights.HasMaster()) return Load<T>(weights.param);
    Values<T> master = Load(static_cast<const T*>(weights.exact.data));
    const Values<T> weight = Load<T>(weights.param);
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      const float x = master[i];
      const float rounded =
          weights.param.dtype == DType::kFloat16
              ? __half2float(__float2half_rn(x))
              : BitCast<float>(RoundToBfloat16(BitCast<uint32_t>(x)) & 0xFFFF0000u);
      master[i] = FreshMaster<T>(x, rounded, weight[i]);
    }
    return master;
  }

  // Rounds to the nearest stored value. For int8, the values must already be in its range.
  template <typename T>
  PADDLE_EXT_DEVICE void Store(Array array, const Values<T>& x) const {
    switch (array.dtype) {
      case DType::kFloat32:
        return Write<float>(array.data, x, [](float y) { return y; });
      case DType::kFloat64:
        return Write<double>(array.data, x, [](double y) { return y; });
      case DType::kFloat16:
        return Write<uint16_t>(array.data, x,
                               [](float y) { return __half_as_ushort(__float2half_rn(y)); });
      case DType::kBfloat16:
        return Write<uint16_t>(array.data, x,
                               [](float y) { return __nv_bfloat16_raw(__float2bfloat16_rn(y)).x; });
      default:
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        return Write<int8_t>(array.data, x,
                             [](float y) { return BitCast<int32_t>(y + 0x1.8p23f); });
    }
  }

  template <typename T>
  PADDLE_EXT_DEVICE void Store(Weights weights, const Values<T>& x) const {
    if (weights.HasMaster()) Store(static_cast<T*>(weights.exact.data), x);
    Store(weights.param, x);
  }

 private:
  template <typename Stored>
  struct alignas(sizeof(Stored) < 4 ? 4 * sizeof(Stored) : 16) Four {
    Stored at[4];
  };

  template <typename Stored>
  PADDLE_EXT_DEVICE bool IsWide(const Stored* start) const {
    return valid % 4 == 0 && reinterpret_cast<uintptr_t>(start) % alignof(Four<Stored>) == 0;
  }

  template <typename T, typename Stored, typename Convert>
  PADDLE_EXT_DEVICE Values<T> Read(const void* data, Convert convert) const {
    const Stored* start = static_cast<const Stored*>(data) + offset;
    Values<T> x;
    if (IsWide(start)) {
      PADDLE_EXT_FOR_EACH(half, 2) {
        const int at = IndexOf(4 * half);
        Four<Stored> four{};
        if (at < valid) four = *reinterpret_cast<const Four<Stored>*>(start + at);
        PADDLE_EXT_FOR_EACH(i, 4) x[4 * half + i] = convert(four.at[i]);
      }
    } else {
      PADDLE_EXT_FOR_EACH(i, kPerLane)
      x[i] = convert(IndexOf(i) < valid ? start[IndexOf(i)] : Stored{});
    }
    return x;
  }

  template <typename Stored, typename T, typename Convert>
  PADDLE_EXT_DEVICE void Write(void* data, const Values<T>& x, Convert convert) const {
    Stored* start = static_cast<Stored*>(data) + offset;
    if (IsWide(start)) {
      PADDLE_EXT_FOR_EACH(half, 2) {
        Four<Stored> four;
        PADDLE_EXT_FOR_EACH(i, 4) four.at[i] = static_cast<Stored>(convert(x[4 * half + i]));
        const int at = IndexOf(4 * half);
        if (at < valid) *reinterpret_cast<Four<Stored>*>(start + at) = four;
      }
    } else {
      PADDLE_EXT_FOR_EACH(i, kPerLane) {
        if (IndexOf(i) < valid) start[IndexOf(i)] = static_cast<Stored>(convert(x[i]));
      }
    }
  }
};

PADDLE_EXT_DEVICE Window WindowOf(int64_t block, int64_t numel) {
  return {block * kBlock, static_cast<int>(Min<int64_t>(numel - block * kBlock, kBlock))};
}

// Consecutive blocks, with zeros past the tensor's end. One block would leave a warp that only
// reads too little in flight.
template <typename T, int kCount>
PADDLE_EXT_DEVICE void LoadBlocks(Values<T> (&blocks)[kCount], Array array, int64_t first,
                                  int64_t numel) {
  const auto load = [&](auto data) {
    PADDLE_EXT_FOR_EACH(part, kCount) {
      const int64_t offset = (first + part) * kBlock;
      const Window window{offset, static_cast<int>(Clamped<int64_t>(numel - offset, 0, kBlock))};
      blocks[part] = window.template Load<T>(data);
    }
  };
  array.dtype == kDTypeOf<T> ? load(static_cast<const T*>(array.data)) : load(array);
}

// Of a lane's own values. A NaN is not.
template <int kCount>
PADDLE_EXT_DEVICE bool AllWithin(const Values<float> (&blocks)[kCount], float limit) {
  bool fits = true;
  PADDLE_EXT_FOR_EACH(part, kCount) {
    PADDLE_EXT_FOR_EACH(i, kPerLane) fits &= fabsf(blocks[part][i]) <= limit;
  }
  return fits;
}

}  // namespace paddle_ext::gpu
