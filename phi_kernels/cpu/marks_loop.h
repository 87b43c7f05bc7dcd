// Sets marks, and clears the elements that have none.
#pragma once

#include "phi_kernels/cpu/exchange_loop.h"
#include "phi_kernels/funcs/marks.h"

namespace paddle_ext::cpu {
namespace {

PADDLE_EXT_LOOP void MarkBlocks(const MarkTensor& t, const MarkOptions&, int64_t begin,
                                int64_t end) {
  Block scratch;
  unsigned long long added = 0, unmarked = 0;
  for (int64_t unit = begin; unit < end; ++unit) {
    const int64_t block = t.BlockOf(unit);
    const int valid = Min<int64_t>(t.numel - block * kBlock, kBlock);
    const float* x = WholeBlock(t.x, block * kBlock, valid, scratch);
    const Upcoming prefetch(t.x, block * kBlock);
    PADDLE_EXT_UNROLL
    for (int part = 0; part < 16; ++part) prefetch(part);
    uint8_t found[kMarkBytes];
    for (int byte = 0; byte < kMarkBytes; byte += kLanes) {
      Ints bits{};
      for (int i = 0; i < 8; ++i) bits |= (Load<Floats>(x + kMarkBytes * i + byte) != 0) & (1 << i);
      Store(found + byte, __builtin_convertvector(bits, Vector<uint8_t>));
    }
    unmarked += valid;
    for (int word = 0; word < kMarkWords; ++word) {
      const uint32_t before = t.marks ? t.marks[block * kMarkWords + word] : 0;
      uint32_t after;
      __builtin_memcpy(&after, found + 4 * word, 4);
      after |= before;
      if (t.marks) t.marks[block * kMarkWords + word] = after;
      added += __builtin_popcount(after ^ before), unmarked -= __builtin_popcount(after);
    }
  }
  __atomic_fetch_add(t.counts, added, __ATOMIC_RELAXED);
  __atomic_fetch_add(t.counts + 1, unmarked, __ATOMIC_RELAXED);
}

// Zero has no bit set in any floating type.
template <typename Word>
void KeepAs(Word* __restrict x, const uint8_t* __restrict marks, int valid) {
  for (int i = 0; i < 8; ++i, x += kMarkBytes, valid -= kMarkBytes) {
    for (int byte = 0; byte < Min(valid, kMarkBytes); ++byte) {
      x[byte] &= -static_cast<Word>(marks[byte] >> i & 1);
    }
  }
}

PADDLE_EXT_INLINE void KeepWhole(uint32_t* x, const uint8_t* marks) {
  for (int byte = 0; byte < kMarkBytes; byte += kLanes) {
    const Ints bits = Extend<uint8_t>(Load<Vector<uint8_t>>(marks + byte));
    PADDLE_EXT_UNROLL
    for (int i = 0; i < 8; ++i) {
      uint32_t* at = x + kMarkBytes * i + byte;
      Store(at, bits & (1 << i) ? Load<Ints>(at) : 0);
    }
  }
}

PADDLE_EXT_LOOP void KeepBlocks(const MarkTensor& t, const KeepOptions&, int64_t begin,
                                int64_t end) {
  for (int64_t block = begin; block < end; ++block) {
    const uint32_t* words = t.marks + block * kMarkWords;
    uint32_t all = ~0u;
    for (int word = 0; word < kMarkWords; ++word) all &= words[word];
    if (all == ~0u) continue;
    const int valid = Min<int64_t>(t.numel - block * kBlock, kBlock), size = SizeOf(t.x.dtype);
    const Upcoming prefetch(t.x, block * kBlock);
    PADDLE_EXT_UNROLL
    for (int part = 0; part < 16; ++part) prefetch(part);
    const auto* marks = reinterpret_cast<const uint8_t*>(words);
    if (size == 2) KeepAs(As<uint16_t>(t.x, block * kBlock), marks, valid);
    if (size == 4 && valid == kBlock) KeepWhole(As<uint32_t>(t.x, block * kBlock), marks);
    if (size == 4 && valid < kBlock) KeepAs(As<uint32_t>(t.x, block * kBlock), marks, valid);
    if (size == 8) KeepAs(As<uint64_t>(t.x, block * kBlock), marks, valid);
  }
}

}  // namespace
}  // namespace paddle_ext::cpu
