// The units of one block's elements.
#pragma once

#include "phi_kernels/cpu/codec_block.h"

namespace paddle_ext::cpu {
namespace {

PADDLE_EXT_INLINE void ZeroPadding(float* block, int valid) {
  if (valid < kBlock) __builtin_memset(block + valid, 0, (kBlock - valid) * sizeof(float));
}

// With no units, this does nothing.
class BlockUnits {
 public:
  explicit BlockUnits(const Span& span)
      : span_(span), rows_(*this ? span.numel / span.units.columns : 0) {}

  explicit operator bool() const { return span_.units.codes; }

  void MoveTo(int64_t block) {
    if (!*this) return;
    const auto [codes, columns] = span_.units;
    const int valid = span_.Valid(block);
    int64_t row = block * kBlock / columns, column = block * kBlock % columns;
    if (columns - column >= kBlock) {
      const float row_unit = UnitOfCode<float>(uint32_t{codes[row]});
      const uint8_t* own = codes + rows_ + column;
      return ForEachInBlock([&](int i, int strip) PADDLE_EXT_LAMBDA {
        const Ints wide = Extend<uint8_t>(Load<Vector<uint8_t>>(own + IndexOf(i, strip)));
        units_.rows[i][strip] = row_unit * UnitOfCode<Floats>(BitCast<Bits>(wide));
      });
    }
    for (int done = 0; done < valid; ++row, column = 0) {
      const int size = Min<int64_t>(columns - column, valid - done);
      const float row_unit = UnitOfCode<float>(uint32_t{codes[row]});
      ForEachVector<kLanes>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
        const Ints wide = Extend<uint8_t>(Load<Vector<uint8_t>>(codes + rows_ + column + i, count));
        Store(units_.Data() + done + i, row_unit * UnitOfCode<Floats>(BitCast<Bits>(wide)), count);
      });
      done += size;
    }
    ZeroPadding(units_.Data(), valid);
  }

  void Multiply(Block& x, bool is_direction) const {
    if (!*this) return;
    ForEachInBlock([&](int row, int strip)
                       PADDLE_EXT_LAMBDA { x.rows[row][strip] *= At(row, strip, is_direction); });
  }

  // Fills a packet from x + residual, and leaves in the residual what the packet lost. Both arrays
  // hold a whole block.
  template <int kPlanes, bool kIsDirection, typename Tick>
  PADDLE_EXT_INLINE void Encode(const float* x, float* residual, const Signs& signs, uint8_t* to,
                                EncodeHalves halves, Tick tick) const {
    const auto owed = [&](int row, int strip) PADDLE_EXT_LAMBDA {
      return Load<Floats>(x + IndexOf(row, strip)) + Load<Floats>(residual + IndexOf(row, strip));
    };
    if (!*this) {
      const auto keep = [&](Floats error, int row, int strip)
                            PADDLE_EXT_LAMBDA { Store(residual + IndexOf(row, strip), error); };
      return EncodeWithFeedback<kPlanes>(owed, keep, signs, to, halves, tick);
    }
    EncodeWithFeedback<kPlanes>(
        [&](int row, int strip)
            PADDLE_EXT_LAMBDA { return InUnits(owed(row, strip), At(row, strip, kIsDirection)); },
        [&](Floats error, int row, int strip) PADDLE_EXT_LAMBDA {
          Store(residual + IndexOf(row, strip),
                ResidualFromUnits(error, units_.rows[row][strip], owed(row, strip), kIsDirection));
        },
        signs, to, halves, tick);
  }

 private:
  PADDLE_EXT_INLINE Floats At(int row, int strip, bool is_direction) const {
    return is_direction ? DirectionUnit(units_.rows[row][strip]) : units_.rows[row][strip];
  }

  const Span& span_;
  int64_t rows_;
  Block units_;
};

}  // namespace
}  // namespace paddle_ext::cpu
