// A vocabulary matrix has a row for each token, or a column if it has more of those. A token gets a
// large gradient now and then, and its residual is sent over the following steps. One rho for the
// whole matrix would give Adam's v too little at first, and too much afterwards.
#pragma once

#include "phi_kernels/funcs/exchange.h"

namespace paddle_ext {

inline constexpr float kSmallestRho = 0.05f;

PADDLE_EXT_INLINE float RootOfRho(float true_norm, float decoded_norm) {
  if (!(true_norm < decoded_norm)) return 1;
  return Clamped(true_norm / decoded_norm, Sqrt(kSmallestRho), 1.0f);
}

// A row has at least a block's elements, so a block lies in at most two rows.
struct Vocabulary {
  int64_t rows;
  int64_t columns;

  PADDLE_EXT_INLINE Vocabulary(int64_t numel, int64_t width)
      : rows(numel / width), columns(width) {}
  PADDLE_EXT_INLINE explicit Vocabulary(const Span& span)
      : Vocabulary(span.numel, span.units.columns) {}

  PADDLE_EXT_INLINE bool ByRows() const { return rows >= columns; }
  PADDLE_EXT_INLINE int64_t Tokens() const { return ByRows() ? rows : columns; }

  // The code of a token's root mean square.
  PADDLE_EXT_INLINE uint8_t Code(float sum_of_squares) const {
    return CodeOfMeanSquare(sum_of_squares / static_cast<float>(Min(rows, columns)));
  }

  // The CPU sums the tokens' squares in pieces of whole chunks, and adds the pieces in order.
  PADDLE_EXT_INLINE int64_t Pieces() const { return CeilDiv(rows, 64); }
  PADDLE_EXT_INLINE int64_t FirstChunk(int64_t piece) const {
    return piece * Chunks(rows * columns) / Pieces();
  }
  PADDLE_EXT_INLINE int64_t FirstToken(int64_t piece) const {
    return ByRows() ? FirstChunk(piece) * kChunkBlocks * kBlock / columns : 0;
  }
  PADDLE_EXT_INLINE int64_t TokensPerPiece() const {
    const int64_t numel = CeilDiv(Chunks(rows * columns), Pieces()) * kChunkBlocks * kBlock;
    return ByRows() ? numel / columns + 2 : columns;
  }
  PADDLE_EXT_INLINE int64_t Workspace() const { return Pieces() * TokensPerPiece(); }
};

// Turns each token's decoded squared norm into the root of its rho. The matrix's true squared norm
// is divided among the tokens as the ranks' own squares are.
struct TokenRhoTensor {
  const uint8_t* codes;
  const float* true_norm;
  float* values;
  int64_t tokens;
};

struct TokenRhoOptions {
  const bool* skip_update;
};

PADDLE_EXT_INLINE double OwnSquare(const TokenRhoTensor& t, int64_t token) {
  const double unit = UnitOfCode<float>(uint32_t{t.codes[token]});
  return unit * unit;
}

PADDLE_EXT_INLINE void SetTokenRoot(const TokenRhoTensor& t, int64_t token, double own_total) {
  const float share = own_total > 0 ? Sqrt(OwnSquare(t, token) / own_total) : NAN;
  t.values[token] = RootOfRho(*t.true_norm * share, Sqrt(t.values[token]));
}

}  // namespace paddle_ext
