// Runs every loop on fixed data with no Paddle, and prints a digest of all that they wrote.
#include <cstdio>
#include <random>
#include <vector>

#include "loop_table.h"
#include "phi_kernels/cpu/loops.h"

namespace paddle_ext::cpu {
extern const Loops kLoops;
}

namespace {

using namespace paddle_ext;

constexpr int64_t kNumel = 5003, kBlocks = CeilDiv(kNumel, kBlock);
std::mt19937 engine;
uint64_t digest = 0;

// Finite values near 1, of any sign.
std::vector<uint8_t> Random(DType dtype, int64_t numel) {
  const int size = dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
  std::vector<uint8_t> bytes(numel * size);
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = (i + 1) % size ? engine() : (engine() & 0x80) | 0x3F;
    if (size == 8 && (i + 2) % size == 0) bytes[i] |= 0xE0;
  }
  return bytes;
}

template <typename... Vectors>
void Absorb(const Vectors&... vectors) {
  const auto one = [](const auto& vector) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(vector.data());
    for (size_t i = 0; i < vector.size() * sizeof(vector[0]); ++i)
      digest = Mix64(digest + bytes[i] + 1);
  };
  (one(vectors), ...);
}

template <typename T>
void RunAsgd(DType dtype, DType history) {
  auto param = Random(dtype, kNumel);
  std::vector<double> y(3 * kNumel);
  std::vector<T> d(kNumel);
  std::vector<float> scales(3 * kBlocks);
  const Array weights{param.data(), dtype};
  for (int64_t step = 0; step < 5; ++step) {
    auto grad = Random(dtype, kNumel);
    const AsgdTensor<T> t{{weights, weights},
                          {grad.data(), dtype},
                          d.data(),
                          {y.data(), history},
                          history == DType::kInt8 ? scales.data() : nullptr,
                          &step,
                          nullptr,
                          kNumel,
                          3};
    static_cast<const cpu::TypedLoops<T>&>(cpu::kLoops)
        .AsgdChunks(t, {step % 3, step % 3, T(0.1), T(0.01)}, 0, CeilDiv(kNumel, kAsgdChunk));
  }
  Absorb(param, y, d, scales);
}

template <typename T>
void RunAdam(DType dtype, bool amsgrad) {
  auto param = Random(dtype, kNumel);
  std::vector<double> m(kNumel), v(kNumel), largest(kNumel);
  const Array weights{param.data(), dtype};
  T rate = 0.1, beta1_pow = 0.9, beta2_pow = 0.99;
  for (int step = 0; step < 3; ++step) {
    auto grad = Random(dtype, kNumel);
    const AdamTensor<T> t{{weights, weights},
                          {grad.data(), dtype},
                          {m.data(), dtype},
                          {v.data(), dtype},
                          {amsgrad ? largest.data() : nullptr, dtype},
                          &beta1_pow,
                          &beta2_pow,
                          kNumel};
    static_cast<const cpu::TypedLoops<T>&>(cpu::kLoops)
        .AdamChunks(t, {&rate, nullptr, 0.9, 0.99, 1e-8, 1, 0.1, 0.01}, 0,
                    CeilDiv(kNumel, cpu::kAdamChunk));
  }
  Absorb(param, m, v, largest);
}

template <typename T>
void RunMomentum(DType dtype) {
  auto param = Random(dtype, kNumel), grad = Random(dtype, kNumel);
  std::vector<T> velocity(kNumel, 1);
  const Array weights{param.data(), dtype};
  const T rate = 0.1;
  static_cast<const cpu::TypedLoops<T>&>(cpu::kLoops)
      .MomentumChunks({{weights, weights}, {grad.data(), dtype}, velocity.data(), kNumel},
                      {&rate, nullptr, 1, {0.9, 0.1, 1, true}}, 0,
                      CeilDiv(kNumel, cpu::kAdamChunk));
  Absorb(param, velocity);
}

enum class Rule { kMomentum, kAdamw, kSharded };

template <typename T>
void RunExchange(DType dtype, Codec codec, int sources, Rule rule) {
  constexpr int64_t kColumns = 41, kMatrix = kNumel - kNumel % kColumns, kLength = kBlocks + 2;
  auto param = Random(dtype, kNumel), decoded = param;
  std::vector<float> up(kNumel), down(kBlocks * kBlock), m = down, v = down, workspace(kNumel);
  std::vector<T> first(kNumel), second(kNumel);
  std::vector<uint8_t> sent(sources * kLength * PacketBytes(codec)), mean(sent.size() / sources);
  std::vector<uint8_t> codes(kColumns + kMatrix / kColumns);
  std::vector<uint16_t> sketch(kSketchSums);
  std::vector<double> squares(Chunks(kMatrix));
  const Packets received{sent.data(), sources, kLength, codec},
      reduced{mean.data(), 1, kLength, codec};
  const Weights weights{{param.data(), dtype}, {param.data(), dtype}};
  const cpu::TypedLoops<T>& loops = cpu::kLoops;
  T rate = 0.1, power = 0.9;
  float norm = 0, half = 0.5;
  for (int64_t step = 0; step < 3; ++step) {
    Span span{kMatrix, 0, &step, {}};
    if (rule == Rule::kAdamw || rule == Rule::kSharded) span.units = {codes.data(), kColumns};
    for (int source = 0; source < sources; ++source) {
      auto grad = Random(dtype, kNumel);
      std::fill_n(&grad[grad.size() / 8 * (step + source)], grad.size() / 8, 0);
      const MeasureTensor t{span,        {grad.data(), dtype}, {up.data()},
                            down.data(), sketch.data(),        workspace.data()};
      if (source == 0) cpu::kLoops.MeasurePieces(t, {nullptr, 0, 0, 1, 7}, 0, cpu::MeasureUnits(t));
      EndColumns(t);
      const Packets own{sent.data() + source * mean.size(), 1, kLength, codec};
      cpu::kLoops.EncodeBlocks({span, {grad.data(), dtype}, {up.data()}}, {own, nullptr, 7}, 0,
                               kBlocks);
      if (step == 1) grad.back() = grad[grad.size() - 2] = 0xFF;
      digest += BitCast<uint32_t>(
          cpu::kLoops.LargestMagnitude({{grad.data(), dtype}, kNumel}, 0, kBlocks));
    }
    const DecodeTensor t{span, {decoded.data(), dtype}, &norm, squares.data()};
    cpu::kLoops.DecodeChunks(t, {{received, nullptr, sources, 7, Leg::kUp, false}, 0, 1}, 0, 1);
    cpu::kLoops.RescaleChunks(
        {t.grad, {workspace.data(), DType::kFloat32}, {param.data(), dtype}, &half, &half, kMatrix},
        {nullptr, 0.01, 0.1}, 0, CeilDiv(kMatrix, cpu::kAdamChunk));
    Absorb(decoded, squares, workspace, codes);
    const ReduceOptions reduce{received, reduced, nullptr, sources, 0, 1, 7};
    const ApplyOptions<T> apply{
        {reduced, nullptr, 1, 7, Leg::kDown, rule == Rule::kSharded}, 1, &rate};
    const Corrections corrections{&half, nullptr, nullptr};
    if (rule == Rule::kSharded) {
      cpu::kLoops.MomentsBlocks({{span, down.data()}, corrections, m.data(), v.data()},
                                {reduce, {0.9, 0.99, 1e-8}}, 0, kBlocks);
      loops.DescendBlocks({span, weights}, {apply, 0.01}, 0, kBlocks);
      continue;
    }
    cpu::kLoops.ReduceBlocks({span, down.data()}, reduce, 0, kBlocks);
    if (rule == Rule::kAdamw) {
      loops.AdamwBlocks({span, weights, corrections, first.data(), second.data(), &power, &power},
                        {apply, {0.9, 0.99, 1e-8}, 0.01}, 0, kBlocks);
    } else {
      loops.MomentumBlocks({span, weights, &half, first.data()}, {apply, {0.9, 0.01, 1, true}}, 0,
                           kBlocks);
    }
  }
  Absorb(param, up, down, m, v, first, second, sent, mean);
}

void RunTokens(DType dtype, int64_t rows, int64_t columns) {
  const int64_t numel = rows * columns, blocks = CeilDiv(numel, kBlock);
  auto grad = Random(dtype, numel);
  std::vector<float> sums(Vocabulary(numel, columns).Workspace()), workspace(numel), up(numel);
  std::vector<uint8_t> codes(rows + columns, 128), sent(blocks * PacketBytes(Codec::kBinary));
  std::vector<uint16_t> sketch(kSketchSums);
  int64_t step = 0;
  const Span span{numel, 0, &step, {codes.data(), columns}};
  const Array values{grad.data(), dtype};
  const MeasureTensor t{span,          values,           {},           nullptr,
                        sketch.data(), workspace.data(), codes.data(), sums.data()};
  cpu::kLoops.MeasurePieces(t, {nullptr, 0, 0, 1, 7}, 0, cpu::MeasureUnits(t));
  Absorb(sums);
  const Packets packets{sent.data(), 1, blocks, Codec::kBinary};
  cpu::kLoops.EncodeBlocks({span, values, {up.data()}}, {packets, nullptr, 7}, 0, blocks);
  cpu::kLoops.DecodeChunks({span, {}, nullptr, nullptr, workspace.data(), sums.data()},
                           {{packets, nullptr, 1, 7, Leg::kUp, false}, 0, 1}, 0, Chunks(numel));
  Absorb(sums);
}

void RunMasks(DType dtype) {
  auto x = Random(dtype, kNumel), y = Random(dtype, kNumel), difference = x;
  std::fill_n(&x[x.size() / kNumel * 777], x.size() / kNumel * 1001, 0);
  std::vector<uint32_t> marks(kBlocks * kBlock / 32);
  std::vector<unsigned long long> counts(2);
  cpu::kLoops.MarkBlocks({{x.data(), dtype}, kNumel, marks.data(), counts.data()}, {}, 0, kBlocks);
  cpu::kLoops.KeepBlocks({{y.data(), dtype}, kNumel, marks.data(), nullptr}, {}, 0, kBlocks);
  cpu::kLoops.DifferenceChunks(
      {{x.data(), dtype}, {y.data(), dtype}, {difference.data(), dtype}, kNumel}, {}, 0,
      CeilDiv(kNumel, cpu::kAdamChunk));
  Absorb(marks, counts, y, difference);
}

template <typename T>
void RunTile() {
  constexpr int64_t kRows = 21, kColumns = 613;
  std::vector<T> logits(kRows * kColumns);
  for (T& logit : logits) logit = static_cast<T>(engine() % 9000) / 100;
  std::vector<double> sums(kRows + kColumns, -INFINITY);
  const Tile<T> tile{logits.data(), kRows, kColumns, 590};
  const cpu::TypedLoops<T>& loops = cpu::kLoops;
  loops.FoldRows(tile, {&sums[0], &sums[kRows]}, 0, kRows);
  loops.FoldColumns(tile, {&sums[0], &sums[kRows]}, 0, CeilDiv(kColumns, cpu::kTileStrip));
  std::vector<T> totals(sums.begin(), sums.end());
  loops.WeighRows(tile, {&totals[0], &totals[kRows]}, 0, kRows);
  Absorb(sums, logits);
}

template <typename T>
void RunAll(DType dtype) {
  auto values = Random(dtype, kNumel);
  const float bounds[] = {-1, 0.7};
  std::vector<double> row(kAtMost + 2);
  cpu::kLoops.Summarise({{values.data(), dtype}, kNumel, row.data()}, {bounds, 2}, 0, kNumel);
  Absorb(row);
  RunTile<T>();
  RunMomentum<T>(dtype);
  RunMasks(dtype);
  RunTokens(dtype, 300, 261), RunTokens(dtype, 70, 301);
  for (DType history : {dtype, DType::kBfloat16, DType::kInt8}) RunAsgd<T>(dtype, history);
  for (bool amsgrad : {false, true}) RunAdam<T>(dtype, amsgrad);
  for (Codec codec : {Codec::kDense, Codec::kBinary, Codec::kTernary, Codec::kFourBit}) {
    for (int sources : {2, 3}) {
      for (Rule rule : {Rule::kMomentum, Rule::kAdamw, Rule::kSharded}) {
        RunExchange<T>(dtype, codec, sources, rule);
      }
    }
  }
}

}  // namespace

int main() {
  for (DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBfloat16}) RunAll<float>(dtype);
  RunAll<double>(DType::kFloat64);
  std::printf("digest %016llx\n", static_cast<unsigned long long>(digest));
}
