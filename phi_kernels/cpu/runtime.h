// The instruction set and the threads that the CPU kernels run on.
#pragma once

#include <functional>
#include <vector>

#include "loop_table.h"
#include "phi_kernels/cpu/loops.h"

namespace paddle_ext::cpu {

const Loops& ActiveLoops();

// Splits the units of all tensors evenly among the threads, and calls body(tensor, begin, end).
// `unit_numel` says how much work a unit is: small jobs stay on the calling thread.
void ParallelFor(const std::vector<int64_t>& units, int64_t unit_numel,
                 const std::function<void(size_t, int64_t, int64_t)>& body);

}  // namespace paddle_ext::cpu

extern "C" {
// The name of the index-th instruction set that this CPU has, best first; null after the last.
__attribute__((visibility("default"))) const char* paddle_ext_instruction_set(int index);
__attribute__((visibility("default"))) void paddle_ext_configure(int instruction_set, int threads);
}
