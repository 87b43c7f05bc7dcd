// A tile of a contrastive loss's logits. A row's or column's total is the log-sum-exp of its
// logits.
#pragma once

#include "phi_kernels/funcs/types.h"

namespace paddle_ext {

template <typename T>
struct Tile {
  T* logits;
  int64_t rows;
  int64_t columns;
  // Row i has its matching pair in column i + diagonal, if there is one. Both ops leave it out.
  int64_t diagonal;
};

template <typename T>
struct Totals {
  T* of_rows;
  T* of_columns;
};

// Adds up exponentials that would overflow: their sum is sum * exp(peak). V is T, or lanes of T.
template <typename V, typename T = V>
struct ExpSum {
  // Finite, so that a logit of -inf adds zero and not a NaN.
  V peak = V{} - T{3e38f};
  V sum = V{};

  template <int kCount, typename Exp>
  PADDLE_EXT_INLINE void Add(const V (&logits)[kCount], Exp exp) {
    V highest = peak;
    for (const V& logit : logits) highest = logit > highest ? logit : highest;
    V added = V{};
    for (const V& logit : logits) added += exp(logit - highest);
    sum = sum * exp(peak - highest) + added;
    peak = highest;
  }
};

PADDLE_EXT_INLINE double WithExpSum(double total, double peak, double sum) {
  if (sum == 0) return total;
  const double highest = peak > total ? peak : total;
  return highest + log(exp(total - highest) + sum * exp(peak - highest));
}

// The sum of a logit's two probabilities, which is the loss's slope by it up to a constant.
template <typename V, typename Exp>
PADDLE_EXT_INLINE V PairWeight(V logit, V row_total, V column_total, Exp exp) {
  return exp(logit - row_total) + exp(logit - column_total);
}

}  // namespace paddle_ext
