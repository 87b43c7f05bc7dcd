// The sums of a vocabulary matrix's squares by token, and its rho. They have launches of their own,
// so that other tensors pay no registers for them.
#include "phi_kernels/gpu/multi_tensor.cuh"
#include "phi_kernels/gpu/packet.cuh"

namespace paddle_ext {

using namespace gpu;

template <typename Options>
struct TokenPass : Options {};

// A warp takes a token's row, or a thread block a strip of 256 tokens' columns.
template <typename Tensor, typename Options>
PADDLE_EXT_INLINE int64_t Units(const Tensor& t, const TokenPass<Options>&) {
  const Vocabulary matrix(t.span);
  return matrix.ByRows() ? matrix.rows : CeilDiv(matrix.columns, kBlock) * kWarps;
}

PADDLE_EXT_DEVICE Floats ValuesOf(const MeasureTensor& t, const MeasureOptions&, int64_t block) {
  return WindowOf(block, t.span.numel).Load<float>(t.grad);
}

// From the packets, which are smaller than the gradient, and there even if that is not written.
PADDLE_EXT_DEVICE Floats ValuesOf(const DecodeTensor& t, const DecodeOptions& options,
                                  int64_t block) {
  const SlotCursor slot(t.span.first_slot + block, options.world_size);
  const int64_t shard = slot.shard - options.first_shard;
  if (shard < 0 || shard >= options.Shards()) return {};
  return ArrivedAt(t.span, options, KeyOf(t.span, options), block, UnitsOf(t.span, block),
                   options.At(shard, slot.position));
}

// Calls add(its place, its square) on each of `size` elements, block by block.
template <typename Tensor, typename Options, typename Add>
PADDLE_EXT_DEVICE void ForEachSquare(const Tensor& t, const Options& options, int64_t offset,
                                     int64_t size, Add add) {
#pragma unroll 1
  for (int64_t block = offset / kBlock; block * kBlock < offset + size; ++block) {
    const Floats x = ValuesOf(t, options, block);
    PADDLE_EXT_FOR_EACH(i, kPerLane) {
      const int64_t place = block * kBlock + IndexOf(i) - offset;
      if (place >= 0 && place < size) add(place, BoundedSquare(x[i]));
    }
  }
}

template <typename Tensor, typename Options>
PADDLE_EXT_DEVICE void Process(const Tensor& t, const TokenPass<Options>& pass, int64_t unit) {
  const Vocabulary matrix(t.span);
  float sum = 0;
  if (matrix.ByRows()) {
    ForEachSquare(t, pass, unit * matrix.columns, matrix.columns,
                  [&](int64_t, float square) { sum += square; });
    sum = WarpSum(sum);
    if (Lane() == 0) t.EndToken(unit, sum);
    return;
  }
  __shared__ float sums[kWarps][kBlock];
  float* own = sums[unit % kWarps];
  PADDLE_EXT_FOR_EACH(i, kPerLane) own[IndexOf(i)] = 0;
  const Window strip = WindowOf(unit / kWarps, matrix.columns);
#pragma unroll 1
  for (int64_t row = unit % kWarps; row < matrix.rows; row += kWarps) {
    // In each row, other lanes hold a column.
    __syncwarp();
    ForEachSquare(t, pass, row * matrix.columns + strip.offset, strip.valid,
                  [&](int64_t place, float square) { own[place] += square; });
  }
  __syncthreads();
  PADDLE_EXT_FOR_EACH(warp, kWarps) sum += sums[warp][threadIdx.x];
  if (static_cast<int>(threadIdx.x) < strip.valid) t.EndToken(strip.offset + threadIdx.x, sum);
}

template <typename Tensor, typename Options>
void LaunchTokens(Gpu gpu, const std::vector<Tensor>& tensors, const Options& options) {
  std::vector<Tensor> matrices;
  for (const Tensor& t : tensors) {
    if (t.HasTokens()) matrices.push_back(t);
  }
  if (!matrices.empty()) Launch(gpu, matrices, TokenPass<Options>{options});
}

// Each warp adds up all of the codes itself, which saves a launch.
constexpr int kTokensPerWarp = 32 * kWarp;

PADDLE_EXT_INLINE int64_t Units(const TokenRhoTensor& t, const TokenRhoOptions&) {
  return CeilDiv(t.tokens, kTokensPerWarp);
}

PADDLE_EXT_DEVICE void Process(const TokenRhoTensor& t, const TokenRhoOptions&, int64_t unit) {
  double total = 0;
  for (int64_t token = Lane(); token < t.tokens; token += kWarp) total += OwnSquare(t, token);
  total = WarpSum(total);
  const int64_t end = Min((unit + 1) * kTokensPerWarp, t.tokens);
  for (int64_t token = unit * kTokensPerWarp + Lane(); token < end; token += kWarp) {
    SetTokenRoot(t, token, total);
  }
}

template void LaunchTokens(Gpu, const std::vector<MeasureTensor>&, const MeasureOptions&);
template void LaunchTokens(Gpu, const std::vector<DecodeTensor>&, const DecodeOptions&);
template void Launch(Gpu, const std::vector<TokenRhoTensor>&, const TokenRhoOptions&);

}  // namespace paddle_ext
