// Goes from a block's elements to their tokens, and back.
#pragma once

#include "phi_kernels/cpu/codec_block.h"
#include "phi_kernels/funcs/compressed_adam.h"

namespace paddle_ext::cpu {
namespace {

// Calls body(token, index, size) on each of a range's parts that lie in one row. Unless the tokens
// are rows, a part's tokens follow each other from `token` on.
template <typename Body>
PADDLE_EXT_INLINE void ForEachRowPart(const Vocabulary& matrix, int64_t offset, int size,
                                      Body body) {
  int64_t row = offset / matrix.columns, column = offset % matrix.columns;
  for (int done = 0; done < size; ++row, column = 0) {
    const int length = Min<int64_t>(matrix.columns - column, size - done);
    body(matrix.ByRows() ? row : column, done, length);
    done += length;
  }
}

// The sums of one piece's squares, by token.
class TokenSums {
 public:
  TokenSums(const Vocabulary& matrix, float* workspace, int64_t piece)
      : matrix_(matrix),
        first_(matrix.FirstToken(piece)),
        sums_(workspace + piece * matrix.TokensPerPiece()) {
    __builtin_memset(sums_, 0, matrix.TokensPerPiece() * sizeof(float));
  }

  void Add(const float* x, int64_t block, int valid) {
    ForEachRowPart(matrix_, block * kBlock, valid, [&](int64_t token, int at, int size) {
      float* sums = sums_ + (token - first_);
      if (matrix_.ByRows()) return static_cast<void>(*sums += SumOfSquares(x + at, size));
      ForEachVector<kLanes>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
        const Floats square = BoundedSquare(Load<Floats>(x + at + i, count));
        Store(sums + i, Load<Floats>(sums + i, count) + square, count);
      });
    });
  }

 private:
  // In 16 lanes, whatever the width.
  static float SumOfSquares(const float* x, int size) {
    Floats sums[kStrips] = {};
    ForEachVector<16>(size, [&](int i, int count) PADDLE_EXT_LAMBDA {
      PADDLE_EXT_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        const int left = Min(count - strip * kLanes, kLanes);
        if (left > 0) sums[strip] += BoundedSquare(Load<Floats>(x + i + strip * kLanes, left));
      }
    });
    return SumOfSixteen(sums);
  }

  Vocabulary matrix_;
  int64_t first_;
  float* sums_;
};

// Gives each element of a range its token's value.
template <typename T>
void SpreadTokens(const Vocabulary& matrix, const float* values, int64_t offset, int size, T* to) {
  ForEachRowPart(matrix, offset, size, [&](int64_t token, int at, int length) PADDLE_EXT_LAMBDA {
    if (matrix.ByRows()) {
      const T value = values[token];
      for (int i = 0; i < length; ++i) to[at + i] = value;
    } else {
      for (int i = 0; i < length; ++i) to[at + i] = values[token + i];
    }
  });
}

// The root of rho for each element of one block after another.
template <typename T>
class BlockRoots {
 public:
  BlockRoots(const Span& span, const Corrections& corrections)
      : span_(span), by_token_(corrections.TokenRoots(span)) {
    const T root = corrections.TensorRoot(span);
    for (T& one : roots_) one = root;
  }

  const T* Of(int64_t block) {
    if (by_token_) {
      SpreadTokens(Vocabulary(span_), by_token_, block * kBlock, span_.Valid(block), roots_);
    }
    return roots_;
  }

 private:
  const Span& span_;
  const float* by_token_;
  alignas(64) T roots_[kBlock];
};

}  // namespace
}  // namespace paddle_ext::cpu
