// What every kernel's math stands on. Nothing in funcs/ includes a Paddle header.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

// Forced, so that no out-of-line copy built for one instruction set is linked into another.
#ifdef __CUDACC__
#define PADDLE_EXT_INLINE __host__ __device__ __forceinline__
#else
#define PADDLE_EXT_INLINE inline __attribute__((always_inline))
#endif

namespace paddle_ext {

enum class DType : uint8_t { kFloat32, kFloat64, kFloat16, kBfloat16, kInt8 };

// A tensor's storage. The math runs in float or double, whatever is stored.
struct Array {
  void* data;
  DType dtype;
};

PADDLE_EXT_INLINE constexpr int SizeOf(DType dtype) {
  return dtype == DType::kFloat64   ? 8
         : dtype == DType::kFloat32 ? 4
         : dtype == DType::kInt8    ? 1
                                    : 2;
}

template <typename T>
inline constexpr DType kDTypeOf = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;

// A parameter, and the copy that the update reads: its master weight, or else itself.
struct Weights {
  Array param;
  Array exact;

  PADDLE_EXT_INLINE bool HasMaster() const { return exact.data != param.data; }
};

// The model's weight is the truth. A master weight that no longer rounds to it is stale: the weight
// has been loaded or changed since the last update.
template <typename V>
PADDLE_EXT_INLINE V FreshMaster(V master, V rounded_master, V weight) {
  return rounded_master == weight ? master : weight;
}

PADDLE_EXT_INLINE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename T>
PADDLE_EXT_INLINE constexpr T Min(T a, T b) {
  return a < b ? a : b;
}

// These keep a NaN. For AVX2, GCC would make a comparison and a blend of what is one instruction.
template <typename V, typename T>
PADDLE_EXT_INLINE V AtLeast(V x, T low) {
#if defined(__AVX2__) && !defined(__CUDACC__)
  if constexpr (sizeof(V) == 32 && std::is_same_v<T, float>) {
    return __builtin_ia32_maxps256(low - V{}, x);
  }
#endif
  return x < low ? low : x;
}

template <typename V, typename T>
PADDLE_EXT_INLINE V AtMost(V x, T high) {
#if defined(__AVX2__) && !defined(__CUDACC__)
  if constexpr (sizeof(V) == 32 && std::is_same_v<T, float>) {
    return __builtin_ia32_minps256(high - V{}, x);
  }
#endif
  return x > high ? high : x;
}

template <typename V, typename T>
PADDLE_EXT_INLINE V Clamped(V x, T low, T high) {
  return AtMost(AtLeast(x, low), high);
}

// Of a number, or of each lane of a vector.
template <typename V>
PADDLE_EXT_INLINE V Sqrt(V x) {
  if constexpr (std::is_same_v<V, float>) {
    return sqrtf(x);
  } else if constexpr (std::is_same_v<V, double>) {
    return sqrt(x);
  } else {
    for (unsigned lane = 0; lane < sizeof(x) / sizeof(x[0]); ++lane) x[lane] = Sqrt(+x[lane]);
    return x;
  }
}

template <typename To, typename From>
PADDLE_EXT_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// A float's bits, rounded to the nearest bfloat16 (ties to even) in their upper half.
template <typename Bits>
PADDLE_EXT_INLINE Bits RoundToBfloat16(Bits bits) {
  const Bits rounded = bits + 0x7FFFu + ((bits >> 16) & 1u);
  return (bits & 0x7FFFFFFFu) > 0x7F800000u ? bits | 0x00400000u : rounded;
}

// Adds L2 decay. The test keeps a non-finite weight out of a gradient that has no decay.
template <typename V, typename T>
PADDLE_EXT_INLINE V Decayed(V grad, V weight, T weight_decay) {
  return weight_decay == 0 ? grad : grad + weight_decay * weight;
}

}  // namespace paddle_ext
