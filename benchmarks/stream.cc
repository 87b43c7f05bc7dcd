// The streaming floor: touch as many arrays as an op must, and compute next to nothing.
#include <cstdint>

namespace {

typedef float Line __attribute__((vector_size(32), aligned(4)));

template <int kRead, int kWritten>
float Stream(float** arrays, int64_t size, int threads) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Line sum{};
#pragma omp for schedule(static)
    for (int64_t i = 0; i < size / 8; ++i) {
      Line x{};
#pragma GCC unroll 5
      for (int a = 0; a < kRead + kWritten; ++a) __builtin_prefetch(arrays[a] + 8 * i + 512);
#pragma GCC unroll 4
      for (int a = 0; a < kRead; ++a) x += reinterpret_cast<const Line*>(arrays[a])[i];
#pragma GCC unroll 4
      for (int a = kRead; a < kRead + kWritten; ++a) reinterpret_cast<Line*>(arrays[a])[i] += x;
      if (kWritten == 0) sum += x;
    }
    for (int lane = 0; lane < 8; ++lane) total += sum[lane];
  }
  return total;
}

}  // namespace

// Reads the gradient and one more model's worth of history; rewrites the weights, d and a slot.
extern "C" float asgd(float** arrays, int64_t size, int threads) {
  return Stream<2, 3>(arrays, size, threads);
}

extern "C" float momentum(float** arrays, int64_t size, int threads) {
  return Stream<1, 2>(arrays, size, threads);
}

// Reads the gradient to check it, then again; rewrites the residual, weights and velocity.
extern "C" float compressed(float** arrays, int64_t size, int threads) {
  return Stream<1, 0>(arrays, size, threads) + Stream<1, 3>(arrays, size, threads);
}

// Reads the gradient; rewrites the weights and two moments.
extern "C" float adam(float** arrays, int64_t size, int threads) {
  return Stream<1, 3>(arrays, size, threads);
}

extern "C" float reading(float** arrays, int64_t size, int threads) {
  return Stream<1, 0>(arrays, size, threads);
}
