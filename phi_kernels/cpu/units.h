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
  explicit BlockUnits(const Span& span) : span_(span) {
    if (!*this) return;
    const auto [codes, columns] = span.units;
    const uint8_t* own = codes + span.numel / columns;
    columns_ = new float[columns];
    for (int64_t i = 0; i < columns; ++i) columns_[i] = UnitOfCode<float>(uint32_t{own[i]});
  }
  BlockUnits(const BlockUnits&) = delete;
  ~BlockUnits() { delete[] columns_; }

  explicit operator bool() const { return span_.units.codes; }

  void MoveTo(int64_t block) {
    if (!*this) return;
    const auto [codes, columns] = span_.units;
    int64_t row = block * kBlock / columns, column = block * kBlock % columns;
    if (columns - column >= kBlock) {
      current_ = {UnitOfCode<float>(uint32_t{codes[row]}), columns_ + column};
      return;
    }
    current_ = {1, of_several_rows_.Data()};
    const int valid = span_.Valid(block);
    for (int done = 0; done < valid; ++row, column = 0) {
      const int size = Min<int64_t>(columns - column, valid - done);
      const float row_unit = UnitOfCode<float>(uint32_t{codes[row]});
      ForEachVector<kLanes>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
        Store(of_several_rows_.Data() + done + i,
              row_unit * Load<Floats>(columns_ + column + i, count), count);
      });
      done += size;
    }
    ZeroPadding(of_several_rows_.Data(), valid);
  }

  // The mean of `count` packets, `stride` bytes apart. tick(n) is called for n below 16.
  template <int kPlanes, typename Tick>
  PADDLE_EXT_INLINE void Decode(const uint8_t* packets, int64_t stride, int64_t count,
                                const Signs& signs, bool is_direction, Block& mean,
                                Tick tick) const {
    const Product units = current_;
    const auto decode = [&](auto convert) PADDLE_EXT_LAMBDA {
      DecodeMean<kPlanes>(packets, stride, count, signs,
                          [&](Floats x, int row, int strip) PADDLE_EXT_LAMBDA {
                            if (row < kLanes) tick(strip * kLanes + row);
                            mean.rows[row][strip] = convert(x, row, strip);
                          });
    };
    if (*this && !is_direction) {
      return decode([&](Floats x, int row, int strip)
                        PADDLE_EXT_LAMBDA { return x * units.At(row, strip); });
    }
    decode([](Floats x, int, int) PADDLE_EXT_LAMBDA { return x; });
    if (!*this) return;
    ForEachInBlock([&](int row, int strip) PADDLE_EXT_LAMBDA {
      mean.rows[row][strip] *= DirectionUnit(units.At(row, strip));
    });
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
    const Product units = current_;
    EncodeWithFeedback<kPlanes>(
        [&](int row, int strip) PADDLE_EXT_LAMBDA {
          const Floats unit = units.At(row, strip);
          return InUnits(owed(row, strip), kIsDirection ? DirectionUnit(unit) : unit);
        },
        [&](Floats error, int row, int strip) PADDLE_EXT_LAMBDA {
          Store(residual + IndexOf(row, strip),
                ResidualFromUnits(error, units.At(row, strip), owed(row, strip), kIsDirection));
        },
        signs, to, halves, tick);
  }

 private:
  struct Product {
    float factor;
    const float* values;

    PADDLE_EXT_INLINE Floats At(int row, int strip) const {
      return factor * Load<Floats>(values + IndexOf(row, strip));
    }
  };

  const Span& span_;
  float* columns_ = nullptr;
  Product current_{};
  Block of_several_rows_;
};

}  // namespace
}  // namespace paddle_ext::cpu
