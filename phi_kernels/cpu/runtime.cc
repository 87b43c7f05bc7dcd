#include "phi_kernels/cpu/runtime.h"

#include <pthread.h>

#include <algorithm>
#include <numeric>

namespace paddle_ext::cpu {
namespace {

// Waking a thread costs about as much as updating this many elements.
constexpr int64_t kNumelPerThread = 1 << 15;

struct InstructionSet {
  const char* name;
  const Loops* loops;
};

std::vector<InstructionSet> SupportedSets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &kAvx512Loops});
  }
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", &kAvx2Loops});
#endif
  sets.push_back({"baseline", &kBaselineLoops});
  return sets;
}

const Loops* active_loops = &kBaselineLoops;
int thread_count = 1;

// A forked child (a DataLoader worker) has no OpenMP threads, and would wait for them for ever.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { thread_count = 1; });

}  // namespace

const Loops& ActiveLoops() { return *active_loops; }

void ParallelFor(const std::vector<int64_t>& units, int64_t unit_numel,
                 const std::function<void(size_t, int64_t, int64_t)>& body) {
  const int64_t total = std::accumulate(units.begin(), units.end(), int64_t{0});
  const int parts = std::clamp<int64_t>(total * unit_numel / kNumelPerThread, 1, thread_count);
  const auto run_part = [&](int part) {
    int64_t begin = total * part / parts, end = total * (part + 1) / parts;
    for (size_t i = 0; i < units.size() && end > 0; begin -= units[i], end -= units[i], ++i) {
      const int64_t from = std::max<int64_t>(begin, 0), to = std::min(end, units[i]);
      if (from < to) body(i, from, to);
    }
  };
  if (parts == 1) return run_part(0);
#pragma omp parallel for num_threads(parts) schedule(static)
  for (int part = 0; part < parts; ++part) run_part(part);
}

}  // namespace paddle_ext::cpu

const char* paddle_ext_instruction_set(int index) {
  const auto sets = paddle_ext::cpu::SupportedSets();
  return static_cast<size_t>(index) < sets.size() ? sets[index].name : nullptr;
}

void paddle_ext_configure(int instruction_set, int threads) {
  paddle_ext::cpu::active_loops = paddle_ext::cpu::SupportedSets()[instruction_set].loops;
  paddle_ext::cpu::thread_count = std::max(threads, 1);
}
