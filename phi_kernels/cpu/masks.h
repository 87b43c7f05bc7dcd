// Finds and clears the silent rows of one block, for the ops of format 1.
#pragma once

#include "phi_kernels/cpu/codec_block.h"
#include "phi_kernels/funcs/exchange.h"

namespace paddle_ext::cpu {
namespace {

class BlockRows {
 public:
  BlockRows(const Span& span, int64_t block) : span_(span), block_(block) {}

  // `mask` is null for a tensor that has none. Returns whether any row is silent.
  bool Mark(const float* x, uint8_t* mask) const {
    if (!mask) return false;
    __builtin_memset(mask, 0, span_.masks.BytesPerBlock());
    ForEach([&](int row, int begin, int end) {
      while (begin < end && x[begin] == 0) ++begin;
      mask[row / 8] |= (begin == end) << row % 8;
    });
    return AnySilent(mask);
  }

  bool AnySilent(const uint8_t* mask) const {
    for (int i = mask ? span_.masks.BytesPerBlock() : 0; i-- > 0;) {
      if (mask[i]) return true;
    }
    return false;
  }

  void Copy(const uint8_t* mask, const float* from, float* to) const {
    ForEach([&](int row, int begin, int end) {
      if (IsSilent(mask, row)) __builtin_memcpy(to + begin, from + begin, (end - begin) * 4);
    });
  }

  void Clear(const uint8_t* mask, float* x) const {
    static constexpr float kZeros[kBlock] = {};
    if (AnySilent(mask)) Copy(mask, kZeros, x);
  }

 private:
  template <typename Body>
  void ForEach(Body body) const {
    const int valid = span_.Valid(block_);
    int64_t end = span_.masks.row_numel - span_.masks.Phase(block_);
    for (int row = 0, begin = 0; begin < valid; ++row, end += span_.masks.row_numel) {
      const int stop = Min<int64_t>(end, valid);
      body(row, begin, stop);
      begin = stop;
    }
  }

  const Span& span_;
  int64_t block_;
};

// EncodeWithFeedback, except that a silent row's residual waits for its next gradient.
template <int kPlanes, typename Tick>
PADDLE_EXT_INLINE void EncodeLiveRows(const float* x, float* residual, const Signs& signs,
                                      const BlockRows& rows, Packet to, EncodeHalves halves,
                                      Tick tick) {
  Block waiting;
  const bool any_silent = rows.Mark(x, to.mask);
  if (any_silent) {
    rows.Copy(to.mask, residual, waiting.Data());
    rows.Clear(to.mask, residual);
  }
  EncodeWithFeedback<kPlanes>(
      [&](int row, int strip) PADDLE_EXT_LAMBDA {
        return Load<Floats>(x + IndexOf(row, strip)) + Load<Floats>(residual + IndexOf(row, strip));
      },
      [&](Floats error, int row, int strip)
          PADDLE_EXT_LAMBDA { Store(residual + IndexOf(row, strip), error); },
      signs, to.bytes, halves, tick);
  if (any_silent) rows.Copy(to.mask, waiting.Data(), residual);
}

// DecodeMean, where each source counts as zero on its own silent rows.
template <int kPlanes>
PADDLE_EXT_INLINE void DecodeLiveMean(Packet first, int64_t stride, int64_t count,
                                      const Signs& signs, const BlockRows& rows, Block& mean) {
  bool any_silent = false;
  for (int64_t source = 0; first.mask && source < count; ++source) {
    any_silent |= rows.AnySilent(first.mask + source * stride);
  }
  if (!any_silent) return DecodeMean<kPlanes>(first.bytes, stride, count, signs, mean);
  mean = {};
  Block one;
  const float share = 1.0f / static_cast<float>(count);
  for (int64_t source = 0; source < count; ++source) {
    const uint8_t* packet = first.bytes + source * stride;
    if (DecodeFactor(packet, kPlanes) == 0) continue;
    Decode<kPlanes>(packet, signs, [&](Floats v, int row, int strip) PADDLE_EXT_LAMBDA {
      one.rows[row][strip] = v;
    });
    rows.Clear(first.mask + source * stride, one.Data());
    for (int i = 0; i < kBlock; i += kLanes) {
      Store(mean.Data() + i, Load<Floats>(mean.Data() + i) + Load<Floats>(one.Data() + i) * share);
    }
  }
}

}  // namespace
}  // namespace paddle_ext::cpu
