#pragma once

#include "phi_kernels/funcs/types.h"

using __half = _Float16;

inline float __half2float(__half x) { return x; }
inline __half __float2half_rn(float x) { return static_cast<__half>(x); }
inline __half __ushort_as_half(uint16_t bits) { return paddle_ext::BitCast<__half>(bits); }
inline uint16_t __half_as_ushort(__half x) { return paddle_ext::BitCast<uint16_t>(x); }
