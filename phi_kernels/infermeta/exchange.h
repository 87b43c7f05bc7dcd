#pragma once

#include "phi_kernels/funcs/marks.h"
#include "phi_kernels/funcs/side_info.h"
#include "phi_kernels/infermeta/checks.h"

namespace paddle_ext {

// Whether an op takes units. Momentum's don't.
template <typename Args, typename = void>
inline constexpr bool kHasUnits = false;
template <typename Args>
inline constexpr bool kHasUnits<Args, std::void_t<decltype(Args::unit_offset)>> = true;

// Whether the tensor is a vocabulary matrix.
template <typename Args>
bool HasTokens(const Args& a, size_t i) {
  return !a.first_token.empty() && a.first_token[i] >= 0;
}

template <typename Args>
void CheckRangeInferMeta(const Args& a) {
  for (const Meta& grad : a.grad.items) grad.IsFloating();
  a.found.IsScalar(DataType::BOOL);
}

template <typename Args>
void CountStepInferMeta(const Args& a) {
  a.counters.Is({DataType::INT64}).Holds(3);
  a.skip_update.IsScalar(DataType::BOOL);
}

template <typename Args>
Codec CheckBits(const Args& a) {
  PADDLE_EXT_REQUIRE(a.bits == 1 || a.bits == 2 || a.bits == 4 || a.bits == kDenseBits,
                     "%s: bits must be 1, 2, 4 or 32, but is %d.", a.step.op, a.bits);
  return CodecOf(a.bits);
}

// Returns the shape of the packets, once it is known to be [shards, length, bytes].
inline phi::DDim CheckPackets(const Meta& packets, Codec codec) {
  const phi::DDim dims = packets.Is({DataType::UINT8}).dims();
  PADDLE_EXT_REQUIRE(dims.size() == 3 && dims[0] > 0 && dims[2] == PacketBytes(codec),
                     "%s must have the shape [shards, length, %d], but has [%s].", packets.Label(),
                     PacketBytes(codec), dims);
  return dims;
}

// For an op that also takes dense packets.
inline Codec CodecIn(const Meta& packets, Codec codec) {
  const phi::DDim& dims = packets.dims();
  return dims.size() == 3 && dims[2] == PacketBytes(Codec::kDense) ? Codec::kDense : codec;
}

// `columns` is empty where no tensor has units, and 0 for a tensor that has none.
template <typename Args, typename Numel>
void CheckUnits(const Args& a, Numel numel_of) {
  if (a.columns.empty()) return;
  a.step.Counts("columns", a.columns.size());
  a.step.Counts("unit_offset", a.unit_offset.size());
  const int64_t size = a.side_info ? a.side_info.Is({DataType::UINT8}).numel() : 0;
  for (size_t i = 0; i < a.columns.size(); ++i) {
    const int64_t columns = a.columns[i], numel = numel_of(i), offset = a.unit_offset[i];
    if (columns == 0) continue;
    PADDLE_EXT_REQUIRE(
        columns > 0 && columns <= Min<int64_t>(numel, INT32_MAX) && numel % columns == 0,
        "%s: columns[%d] is %d, but must be below 2^31 and divide the %d elements.", a.step.op, i,
        columns, numel);
    PADDLE_EXT_REQUIRE(offset >= 0 && offset <= size - columns - numel / columns,
                       "%s: unit_offset[%d] is %d, but its %d codes must lie in side_info's %d.",
                       a.step.op, i, offset, columns + numel / columns, size);
  }
}

template <typename Args, typename Numel>
void CheckTensors(const Args& a, Numel numel_of) {
  a.step.Counts("first_slot", a.first_slot.size());
  a.skip_update.IsScalar(DataType::BOOL);
  for (const Meta& step : a.step.items) step.IsScalar(DataType::INT64);
  if constexpr (kHasUnits<Args>) CheckUnits(a, numel_of);
}

// The tensors' slots must rise without overlap, and end within the bucket's.
template <typename Args, typename Numel>
void CheckSpans(const Args& a, const phi::DDim& dims, int64_t world_size, Numel numel_of) {
  CheckTensors(a, numel_of);
  const int64_t slots = world_size * dims[1];
  int64_t free_slot = 0;
  for (size_t i = 0; i < a.step.size(); ++i) {
    const int64_t blocks = CeilDiv(numel_of(i), kBlock), first = a.first_slot[i];
    PADDLE_EXT_REQUIRE(numel_of(i) >= 0 && first >= free_slot && first <= slots - blocks,
                       "%s: first_slot[%d] is %d, but its %d blocks must lie in [%d, %d).",
                       a.step.op, i, first, blocks, free_slot, slots);
    free_slot = first + blocks;
  }
}

template <typename Args>
void CheckIndices(const Args& a, const char* name, int64_t count) {
  a.step.Counts("index", a.index.size());
  for (size_t i = 0; i < a.index.size(); ++i) {
    PADDLE_EXT_REQUIRE(a.index[i] >= 0 && a.index[i] < count,
                       "%s: index[%d] is %d, but %s has room for %d.", a.step.op, i, a.index[i],
                       name, count);
  }
}

// A table has one number for each tensor of a step. It may be absent.
template <typename Args>
void CheckTable(const Args& a, const Meta& table) {
  if (table) CheckIndices(a, table.name, table.Is({DataType::FLOAT32}).numel());
}

inline void CheckRoom(const Meta& tensor, DataType dtype, int64_t needed) {
  const int64_t size = tensor ? tensor.Is({dtype}).numel() : 0;
  PADDLE_EXT_REQUIRE(size >= needed, "%s must hold at least %d elements, but holds %d.",
                     tensor.Label(), needed, size);
}

// A vocabulary matrix's token codes follow its units. `table` has a number for each token, or is
// null. Returns how many floats the matrices' pieces take.
template <typename Args, typename Numel>
int64_t CheckTokens(const Args& a, const Meta* table, Numel numel_of) {
  if (!a.first_token.empty()) a.step.Counts("first_token", a.first_token.size());
  int64_t workspace = 0;
  for (size_t i = 0; i < a.step.size(); ++i) {
    if (!HasTokens(a, i)) continue;
    const int64_t columns = a.columns.empty() ? 0 : a.columns[i];
    PADDLE_EXT_REQUIRE(columns >= kBlock && !a.index.empty() && a.first_token[i] <= INT32_MAX,
                       "%s: first_token[%d] is %d, which needs an index and %d columns, but "
                       "there are %d.",
                       a.step.op, i, a.first_token[i], kBlock, columns);
    const Vocabulary matrix(numel_of(i), columns);
    CheckRoom(a.side_info, DataType::UINT8,
              a.unit_offset[i] + matrix.rows + columns + matrix.Tokens());
    if (table) CheckRoom(*table, DataType::FLOAT32, a.first_token[i] + matrix.Tokens());
    workspace += matrix.Workspace();
  }
  return workspace;
}

template <typename Args, typename Numel>
void CheckCorrections(const Args& a, Numel numel_of) {
  PADDLE_EXT_REQUIRE(!a.true_norm == !a.decoded_norm,
                     "%s: true_norm and decoded_norm must be given together.", a.step.op);
  for (const Meta* table : {&a.clip_factor, &a.true_norm, &a.decoded_norm}) CheckTable(a, *table);
  CheckTokens(a, &a.token_roots, numel_of);
}

inline void CheckShardRange(const char* op, int64_t first, int64_t count, int64_t world_size) {
  PADDLE_EXT_REQUIRE(first >= 0 && count >= 0 && first <= world_size - count,
                     "%s: %d shards from shard %d on must lie within world_size, %d.", op, count,
                     first, world_size);
}

// State that a rank keeps for the blocks in its shards.
inline void CheckSharded(const Meta& state, int64_t numel, int64_t shards, int64_t world_size) {
  const int64_t per_shard = CeilDiv(CeilDiv(numel, kBlock), world_size);
  state.Is({DataType::FLOAT32}).Holds(shards * per_shard * kBlock);
}

inline void CheckWholeResidual(const Meta& residual, int64_t numel) {
  residual.Is({DataType::FLOAT32, DataType::BFLOAT16}).Holds(numel);
}

struct SumRange {
  int64_t first;
  int64_t count;
};

// Without `sketch_ends`, no sketch is folded.
template <typename Args>
SumRange SketchAt(const Args& a, int64_t index) {
  if (a.sketch_ends.empty()) return {index * kSketchSums, kSketchSums};
  const int64_t first = index ? a.sketch_ends[index - 1] : 0;
  return {first, a.sketch_ends[index] - first};
}

// Returns how many sketches side_info has.
template <typename Args>
int64_t CheckSketches(const Args& a) {
  const int64_t sums = a.side_info.Is({DataType::UINT8}).numel() / 2;
  int64_t first = 0;
  for (const int64_t end : a.sketch_ends) {
    const int64_t count = first < end && end <= sums ? end - first : 0;
    PADDLE_EXT_REQUIRE(count >= kFewestSums && kSketchSums % count == 0,
                       "%s: sketch_ends goes from %d to %d, but a sketch has 16, 32 or 64 of "
                       "side_info's %d sums.",
                       a.side_info.op, first, end, sums);
    first = end;
  }
  return a.sketch_ends.empty() ? sums / kSketchSums : a.sketch_ends.size();
}

template <typename Args>
void MeasureInferMeta(const Args& a) {
  CheckTensors(a, [&](size_t i) { return a.grad[i].numel(); });
  CheckShardRange(a.step.op, a.own_shard, 1, a.world_size);
  CheckShardRange(a.step.op, 0, a.node_shards, a.world_size);
  const int64_t sketches = CheckSketches(a);
  if (!a.index.empty()) CheckIndices(a, "side_info", sketches);
  a.found.IsScalar(DataType::BOOL);
  PADDLE_EXT_REQUIRE(!a.found || !a.index.empty(), "%s: found needs an index.", a.step.op);
  int64_t workspace = CheckTokens(a, nullptr, [&](size_t i) { return a.grad[i].numel(); });
  for (size_t i = 0; i < a.grad.size(); ++i) {
    const int64_t numel = a.grad[i].IsFloating().numel();
    PADDLE_EXT_REQUIRE(a.first_slot[i] >= 0, "%s: first_slot[%d] must not be negative, but is %d.",
                       a.step.op, i, a.first_slot[i]);
    if (a.up_residual && a.node_shards) {
      CheckSharded(a.up_residual[i], numel, a.node_shards, a.world_size);
    } else if (a.up_residual) {
      CheckWholeResidual(a.up_residual[i], numel);
    }
    if (a.down_residual) CheckSharded(a.down_residual[i], numel, 1, a.world_size);
    workspace += MeasureWorkspace(numel, a.columns.empty() ? 0 : a.columns[i]);
  }
  CheckRoom(a.workspace, DataType::FLOAT32, workspace);
}

// A tensor's marks may be empty, and all of them absent.
inline void CheckMarks(const MetaList& marks, size_t i, int64_t numel) {
  if (marks && marks[i].Is({DataType::INT32}).numel()) {
    marks[i].Holds(CeilDiv(numel, kBlock) * kMarkWords);
  }
}

template <typename Args>
void FingerprintInferMeta(const Args& a) {
  if (a.marks) CheckRoom(a.counts, DataType::INT64, 2 * a.x.size());
  for (size_t i = 0; i < a.x.size(); ++i) CheckMarks(a.marks, i, a.x[i].numel());
  a.found.IsScalar(DataType::BOOL);
  a.sums.Is({DataType::FLOAT32}).Holds(a.x.size() * kSketchSums);
  int64_t workspace = 0;
  for (const Meta& x : a.x.items) workspace += MeasureWorkspace(x.IsFloating().numel(), 0);
  CheckRoom(a.workspace, DataType::FLOAT32, workspace);
}

template <typename Args>
void CombineInferMeta(const Args& a) {
  const int64_t size = a.side_info.Is({DataType::UINT8}).numel();
  PADDLE_EXT_REQUIRE(
      size > 0 && size % 2 == 0 && a.received.Is({DataType::UINT8}).numel() % size == 0,
      "%s has the shape [%s], which is not whole copies of an even side_info, [%s].",
      a.received.Label(), a.received.dims(), a.side_info.dims());
}

template <typename Args>
void SketchNormInferMeta(const Args& a) {
  const int64_t sketches = CheckSketches(a), norms = a.true_norm.Is({DataType::FLOAT32}).numel();
  PADDLE_EXT_REQUIRE(norms <= sketches, "%s has %d elements, but side_info has only %d sketches.",
                     a.true_norm.Label(), norms, sketches);
  PADDLE_EXT_REQUIRE(a.ranks > 0, "%s: ranks must be positive, but is %d.", a.side_info.op,
                     a.ranks);
}

inline void CheckResidualIsGiven(const MetaList& residual, Codec codec) {
  const bool wanted = codec != Codec::kDense;
  PADDLE_EXT_REQUIRE(static_cast<bool>(residual) == wanted, "%s: residual %s.", residual.op,
                     wanted ? "is required" : "has no use");
}

template <typename Args>
void CheckEncode(const Args& a, Codec codec) {
  const phi::DDim dims = CheckPackets(a.packets, codec);
  CheckSpans(a, dims, dims[0], [&](size_t i) { return a.grad[i].numel(); });
  for (size_t i = 0; i < a.grad.size(); ++i) {
    a.grad[i].IsFloating();
    if (a.residual) CheckWholeResidual(a.residual[i], a.grad[i].numel());
  }
}

template <typename Args>
void EncodeInferMeta(const Args& a) {
  if (a.residual) CheckResidualIsGiven(a.residual, CheckBits(a));
  CheckEncode(a, CheckBits(a));
}

template <typename Args>
void CheckOwnerState(const Args& a, const MetaList& state) {
  for (size_t i = 0; i < state.size(); ++i) {
    CheckSharded(state[i], a.numel[i], a.packets.dims()[0], a.world_size);
  }
}

template <typename Args>
void CheckReduce(const Args& a, Codec codec, int64_t first_shard) {
  a.step.Counts("numel", a.numel.size());
  CheckResidualIsGiven(a.residual, codec);
  const phi::DDim out = CheckPackets(a.packets, codec);
  const phi::DDim in = CheckPackets(a.received, CodecIn(a.received, codec));
  PADDLE_EXT_REQUIRE(in[0] % out[0] == 0,
                     "%s has the shape [%s], which is not whole copies of packets, [%s].",
                     a.received.Label(), in, out);
  CheckShardRange(a.step.op, first_shard, out[0], a.world_size);
  for (const phi::DDim& dims : {in, out}) {
    CheckSpans(a, dims, a.world_size, [&](size_t i) { return a.numel[i]; });
  }
  CheckOwnerState(a, a.residual);
}

template <typename Args>
void ReduceInferMeta(const Args& a) {
  CheckReduce(a, CheckBits(a), a.first_shard);
}

template <typename Args>
void CheckMoments(const Args& a, Codec codec, int64_t first_shard) {
  CheckPackets(a.received, codec);
  CheckReduce(a, codec, first_shard);
  CheckOwnerState(a, a.moment1);
  CheckOwnerState(a, a.moment2);
  CheckAdamOptions(a);
}

template <typename Args>
void ReduceAdamInferMeta(const Args& a) {
  CheckMoments(a, CheckBits(a), a.first_shard);
  CheckCorrections(a, [&](size_t i) { return a.numel[i]; });
}

// Returns how many shards each source has: see Arrival.
inline int64_t CheckSources(const Meta& packets, Codec codec, int64_t sources) {
  const int64_t all = CheckPackets(packets, codec)[0];
  PADDLE_EXT_REQUIRE(sources == 1 || sources == all || (sources == 2 && all % 4 == 0),
                     "%s has %d shards, which can't come from sources=%d.", packets.Label(), all,
                     sources);
  return all / sources;
}

template <typename Args>
void DecodeInferMeta(const Args& a) {
  a.step.Counts("numel", a.numel.size());
  const int64_t shards = CheckSources(a.packets, CheckBits(a), a.sources);
  CheckShardRange(a.step.op, a.first_shard, shards, a.world_size);
  CheckSpans(a, a.packets.dims(), a.world_size, [&](size_t i) { return a.numel[i]; });
  CheckTable(a, a.decoded_norm);
  PADDLE_EXT_REQUIRE(a.keep == 0 || (a.grad && a.first_token.empty()),
                     "%s: keep is %g, which needs grad and no first_token.", a.step.op, a.keep);
  if (a.sums) {
    PADDLE_EXT_REQUIRE(a.grad && a.first_token.empty() && !a.skip_update,
                       "%s: sums needs grad, and neither first_token nor skip_update.", a.step.op);
    CheckIndices(a, "sums", a.sums.Is({DataType::FLOAT32}).numel() / kSketchSums);
  }
  // The tokens' pieces and the sketches' take two floats to a double.
  int64_t chunks =
      CeilDiv(CheckTokens(a, &a.token_squares, [&](size_t i) { return a.numel[i]; }), 2);
  for (size_t i = 0; i < a.step.size(); ++i) {
    if (a.grad) a.grad[i].IsFloating().Holds(a.numel[i]);
    CheckMarks(a.marks, i, a.numel[i]);
    if (a.decoded_norm) chunks += Chunks(a.numel[i]);
    if (a.sums) chunks += MeasureWorkspace(a.numel[i], 0) / 2;
  }
  CheckRoom(a.workspace, DataType::FLOAT64, chunks);
}

template <typename Args>
void DifferenceInferMeta(const Args& a) {
  for (size_t i = 0; i < a.x.size(); ++i) {
    const int64_t numel = a.x[i].IsFloating().numel();
    for (const Meta& other : {a.y[i], a.gap[i]}) other.IsFloating().Holds(numel);
  }
}

template <typename Args>
void TokenRhoInferMeta(const Args& a) {
  a.step.Counts("numel", a.numel.size());
  CheckTensors(a, [&](size_t i) { return a.numel[i]; });
  CheckTable(a, a.true_norm);
  CheckTokens(a, &a.token_squares, [&](size_t i) { return a.numel[i]; });
}

template <typename Args>
void RescaleInferMeta(const Args& a) {
  if (!a.index.empty()) a.x.Counts("index", a.index.size());
  if (!a.first_token.empty()) a.x.Counts("first_token", a.first_token.size());
  int64_t factors = 0, roots = 0;
  for (size_t i = 0; i < a.x.size(); ++i) {
    const phi::DDim& dims = a.x[i].IsFloating().dims();
    const int64_t place = a.index.empty() ? i : a.index[i], numel = a.x[i].numel();
    PADDLE_EXT_REQUIRE(0 <= place && place <= INT32_MAX, "%s: index[%d] is %d, which is no place.",
                       a.x.op, i, place);
    factors = std::max(factors, place + 1);
    PADDLE_EXT_REQUIRE(
        !HasTokens(a, i) ||
            (dims.size() == 2 && dims[1] >= kBlock && a.first_token[i] <= INT32_MAX),
        "%s must be a matrix of at least 256 columns for first_token, but has the shape [%s].",
        a.x[i].Label(), dims);
    if (a.param) a.param[i].IsFloating().Holds(numel);
    if (!a.moment2) continue;
    a.moment2[i].Is({DataType::FLOAT32, DataType::FLOAT64}).Holds(numel);
    roots = std::max(roots, HasTokens(a, i) ? a.first_token[i] + Vocabulary(numel, dims[1]).Tokens()
                                            : place + 1);
  }
  CheckRoom(a.factor, DataType::FLOAT32, factors);
  CheckRoom(a.root, DataType::FLOAT32, roots);
}

// `states` have the shape of their parameter.
template <typename Args>
void CheckApply(const Args& a, Codec codec, int64_t sources,
                std::initializer_list<const MetaList*> states) {
  CheckUpdate(a);
  const int64_t shards = CheckSources(a.packets, codec, sources);
  CheckSpans(a, a.packets.dims(), shards, [&](size_t i) { return a.param[i].numel(); });
  for (const MetaList* state : states) {
    for (size_t i = 0; i < a.param.size(); ++i) {
      (*state)[i].Is({MathType(a.param[0].dtype())}).Holds(a.param[i].numel());
    }
  }
}

template <typename Args>
void CheckSgd(const Args& a, Codec codec) {
  CheckApply(a, CodecIn(a.packets, codec), a.sources, {&a.velocity});
  CheckTable(a, a.clip_factor);
}

template <typename Args>
void BinarySgdInferMeta(const Args& a) {
  CheckSgd(a, Codec::kBinary);
}

template <typename Args>
void TernarySgdInferMeta(const Args& a) {
  CheckSgd(a, Codec::kTernary);
}

template <typename Args>
void DecodeAdamwInferMeta(const Args& a) {
  CheckApply(a, CheckBits(a), a.sources, {&a.moment1, &a.moment2});
  CheckCorrections(a, [&](size_t i) { return a.param[i].numel(); });
  CheckAdamOptions(a);
  for (const MetaList* powers : {&a.beta1_pow, &a.beta2_pow}) {
    for (const Meta& power : powers->items) power.IsScalar(MathType(a.param[0].dtype()));
  }
}

template <typename Args>
void DecodeDescendInferMeta(const Args& a) {
  CheckApply(a, CheckBits(a), 1, {});
}

}  // namespace paddle_ext
