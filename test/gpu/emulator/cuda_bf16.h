#pragma once

#include "phi_kernels/funcs/types.h"

struct __nv_bfloat16_raw {
  uint16_t x;
};

// A GPU has one NaN, whatever it is given.
inline __nv_bfloat16_raw __float2bfloat16_rn(float x) {
  const uint32_t rounded = paddle_ext::RoundToBfloat16(paddle_ext::BitCast<uint32_t>(x));
  return {static_cast<uint16_t>(x == x ? rounded >> 16 : 0x7FFF)};
}
