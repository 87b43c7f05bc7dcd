// Decodes each block into its gradient, and finds the norms.
#include "phi_kernels/gpu/marks.cuh"
#include "phi_kernels/gpu/multi_tensor.cuh"
#include "phi_kernels/gpu/packet.cuh"

namespace paddle_ext {

using namespace gpu;

template <>
inline constexpr int gpu::kResident<DecodeOptions> = 4;

// Decoding moves so few bytes that a warp needs several blocks to pay for finding its place.
constexpr int kWarpsInChunk = 4, kWarpsBlocks = kChunkBlocks / kWarpsInChunk;

// Whole thread blocks, since their warps add up their sums together.
PADDLE_EXT_INLINE int64_t Units(const DecodeTensor& t, const DecodeOptions&) {
  return CeilDiv(Chunks(t.span.numel) * kWarpsInChunk, kWarps) * kWarps;
}

// One warp's blocks.
class Decoder {
 public:
  PADDLE_EXT_DEVICE Decoder(const DecodeTensor& t, const DecodeOptions& options, int64_t first)
      : t_(t),
        options_(options),
        first_(first),
        key_(KeyOf(t.span, options)),
        slot_(t.span.first_slot + first, options.world_size),
        units_(t.span, first) {}

  // Returns the lane's sum of squares.
  PADDLE_EXT_DEVICE double Run() {
    const Codec codec = options_.packets.codec;
    if (!IsUsual()) return Any();
    if (codec == Codec::kBinary) return Usual<1>();
    return codec == Codec::kTernary ? Usual<2>() : Usual<4>();
  }

 private:
  PADDLE_EXT_DEVICE bool IsUsual() const {
    const bool is_whole = (first_ + kWarpsBlocks) * kBlock <= t_.span.numel;
    const bool has_all = options_.packets.shards == options_.world_size * options_.sources;
    const bool is_stored_simply =
        !t_.grad.data || (reinterpret_cast<uintptr_t>(t_.grad.data) % 16 == 0 &&
                          (t_.grad.dtype == DType::kFloat32 || t_.grad.dtype == DType::kBfloat16));
    return is_whole && has_all && is_stored_simply && units_.IsRegular() && options_.sources <= 2 &&
           options_.packets.codec != Codec::kDense && !t_.marks;
  }

  // Nearly all blocks of a model come here, where no block has to ask what it is.
  template <int kPlanes>
  PADDLE_EXT_DEVICE double Usual() {
    const int64_t stride = options_.SourceStride(), shard_bytes = options_.packets.ShardBytes();
    const uint32_t world = options_.world_size, doubled = options_.sources == 2 ? ~1u : 0;
    const uint8_t* in_first_shard = options_.packets.At(0, slot_.position);
    const bool is_float = t_.grad.dtype == DType::kFloat32;
    char* to = static_cast<char*>(t_.grad.data);
    if (to) to += first_ * kBlock * SizeOf(t_.grad.dtype);
    uint32_t shard = slot_.shard;
    double squares = 0;
#pragma unroll 1
    for (int done = 0; done < kWarpsBlocks; ++done, units_.Advance<true>()) {
      // As Arrival::At finds it.
      const uint8_t* from = in_first_shard + (shard + (shard & doubled)) * shard_bytes;
      if (++shard == world) shard = 0, in_first_shard += PacketBytes(CodecOf(kPlanes));
      const Signs signs(key_, first_ + done);
      Floats mean = Unpack<kPlanes>(from).Decode(signs);
      if (doubled) {
        const Floats second = Unpack<kPlanes>(from + stride).Decode(signs);
        PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] = (mean[i] + second[i]) * 0.5f;
      }
      if (t_.span.units.columns) {
        const Floats units = units_.Load<true>(kBlock);
        PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] *= units[i];
      }
      void* aligned = __builtin_assume_aligned(to, 16);
      if (is_float) {
        Deliver(mean, {aligned, DType::kFloat32}, WholePacket(), squares);
      } else {
        Deliver(mean, {aligned, DType::kBfloat16}, WholePacket(), squares);
      }
      if (to) to += is_float ? 4 * kBlock : 2 * kBlock;
    }
    return squares;
  }

  PADDLE_EXT_DEVICE double Any() {
    const int64_t last = Min(first_ + kWarpsBlocks, t_.span.Blocks()), shards = options_.Shards();
    double squares = 0;
#pragma unroll 1
    for (int64_t block = first_; block < last; ++block, slot_.Advance(), units_.Advance()) {
      const int64_t shard = slot_.shard - options_.first_shard;
      if (shard < 0 || shard >= shards) continue;
      const Window window = WindowOf(block, t_.span.numel);
      const Floats mean = ArrivedAt(t_.span, options_, key_, block, units_.Load(window.valid),
                                    options_.At(shard, slot_.position));
      Deliver(mean, t_.grad, window, squares, t_.marks ? OwnMarks(t_.marks, block) : ~0u);
    }
    return squares;
  }

  PADDLE_EXT_DEVICE void Deliver(Floats mean, Array grad, Window window, double& squares,
                                 uint32_t marks = ~0u) const {
    if (options_.keep != 0) {
      const Floats old = window.Load<float>(grad);
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] += options_.keep * old[i];
    }
    if (marks != ~0u) {
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] = marks & MarkOf(i) ? mean[i] : 0;
    }
    if (t_.norm) {
      PADDLE_EXT_FOR_EACH(i, kPerLane) squares = fma(double{mean[i]}, double{mean[i]}, squares);
    }
    if (grad.dtype == DType::kFloat16) {
      PADDLE_EXT_FOR_EACH(i, kPerLane) mean[i] = FittedTo(DType::kFloat16, mean[i]);
    }
    if (grad.data) window.Store(grad, mean);
  }

  const DecodeTensor& t_;
  const DecodeOptions& options_;
  int64_t first_;
  uint32_t key_;
  SlotCursor slot_;
  UnitCursor units_;
};

PADDLE_EXT_DEVICE void Process(const DecodeTensor& t, const DecodeOptions& options, int64_t unit) {
  const int64_t first = unit * kWarpsBlocks, chunk = unit / kWarpsInChunk;
  double squares = first < t.span.Blocks() ? Decoder(t, options, first).Run() : 0;
  if (!t.norm) return;
  __shared__ double by_warp[kWarps];
  squares = WarpSum(squares);
  if (Lane() == 0) by_warp[unit % kWarps] = squares;
  __syncthreads();
  if (Lane() != 0 || unit % kWarpsInChunk != 0 || chunk >= Chunks(t.span.numel)) return;
  PADDLE_EXT_FOR_EACH(i, kWarpsInChunk - 1) squares += by_warp[unit % kWarps + 1 + i];
  t.squares[chunk] = squares;
}

PADDLE_EXT_DEVICE void Finish(const DecodeTensor& t, const DecodeOptions&) {
  const int64_t chunks = t.norm ? Chunks(t.span.numel) : 0;
  const double total = WarpSum(StridedSum(t.squares, Lane(), kWarp, chunks));
  if (Lane() == 0) EndDecode(t, total);
}

void LaunchDecode(Gpu gpu, const std::vector<DecodeTensor>& tensors, const DecodeOptions& options) {
  // First, since decoding into the gradients counts the step, and so changes the rotation.
  LaunchTokens(gpu, tensors, options);
  Launch(gpu, tensors, options);
}

void LaunchDecodeAndSketch(Gpu gpu, const std::vector<DecodeTensor>& tensors,
                           const DecodeOptions& options,
                           const std::vector<MeasureTensor>& sketches) {
  LaunchDecode(gpu, tensors, options);
  LaunchMeasure(gpu, sketches, MeasureOptions{nullptr, 0, 0, 1});
}

}  // namespace paddle_ext
