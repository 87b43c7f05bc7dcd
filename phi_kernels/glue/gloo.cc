// What Paddle's Gloo backend can do, but gives Python no way to ask for.
#include <atomic>
#include <chrono>
#include <memory>
#include <unordered_map>

#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "phi_kernels/infermeta/checks.h"

// Paddle exports these, but their headers need Gloo's own, which no wheel ships. They are weak, so
// that a Paddle built without Gloo still loads this library.
#define PADDLE_EXT_WEAK __attribute__((weak))

namespace gloo {
class Context {
 public:
  PADDLE_EXT_WEAK void setTimeout(std::chrono::milliseconds);
};
}  // namespace gloo

namespace phi::distributed {
class GlooCommContext final : public CommContext {
 public:
  PADDLE_EXT_WEAK void Broadcast(DenseTensor* out, const DenseTensor& in, int root, uint32_t tag);
  PADDLE_EXT_WEAK void AllGather(DenseTensor* out, const DenseTensor& in, uint32_t tag);
  PADDLE_EXT_WEAK void Scatter(DenseTensor* out, const DenseTensor& in, int root, int size,
                               uint32_t tag);
  std::shared_ptr<gloo::Context> context;
};

class ProcessGroup;
class ProcessGroupIdMap : public std::unordered_map<int, std::shared_ptr<ProcessGroup>> {
 public:
  PADDLE_EXT_WEAK static ProcessGroupIdMap& GetInstance();
};
}  // namespace phi::distributed

namespace {

// DenseTensor::Holder(), which Paddle 2.6 leaves out of the headers that it ships.
const std::shared_ptr<phi::Allocation>& HolderOf(const phi::DenseTensor& tensor) {
  struct Access : phi::DenseTensor {
    using phi::DenseTensor::holder_;
  };
  return tensor.*&Access::holder_;
}

using phi::distributed::GlooCommContext;

// Far from the tags that Paddle counts up from zero.
constexpr uint32_t kTag = 0xE0000000u;

GlooCommContext& ContextOf(int64_t group_id) {
  const auto& manager = phi::distributed::CommContextManager::GetInstance();
  PADDLE_EXT_REQUIRE(manager.Has(std::to_string(group_id)),
                     "This program exchanges gradients in the Gloo group %d, which this process "
                     "has not joined: call init_parallel_env, or build the program again.",
                     group_id);
  return *static_cast<GlooCommContext*>(manager.Get(std::to_string(group_id)));
}

// One of `parts` equal parts of a tensor, as bytes, since Gloo lacks some types.
phi::DenseTensor BytesOf(const paddle::Tensor& tensor, int part = 0, int parts = 1) {
  const auto& dense = *static_cast<const phi::DenseTensor*>(tensor.impl().get());
  const int64_t size = dense.numel() * phi::SizeOf(dense.dtype()) / parts;
  phi::DenseTensorMeta meta(phi::DataType::UINT8, phi::make_ddim({size}));
  meta.offset = dense.meta().offset + part * size;
  return {HolderOf(dense), meta};
}

// For the thread that reports long waits: the group that a program is waiting in, or else -1.
std::atomic<int64_t> waiting_group{-1}, collectives{0};

struct Waiting {
  explicit Waiting(int64_t group_id) { ++collectives, waiting_group = group_id; }
  ~Waiting() { waiting_group = -1; }
};

// Paddle's own static collectives have no all-to-all on Gloo, and use one group whatever their
// ring_id. Each call rewrites `turn`, which keeps the calls in one order on every rank.
void Collective(std::vector<paddle::Tensor>& tensors, paddle::Tensor& /*turn*/,
                const std::string& kind, int64_t group_id, int64_t group_size) {
  GlooCommContext& gloo = ContextOf(group_id);
  const int size = gloo.GetSize();
  PADDLE_EXT_REQUIRE(size == group_size, "This program was built for %d ranks, but there are %d.",
                     group_size, size);
  const Waiting waiting(group_id);
  if (kind == "broadcast") {
    for (const paddle::Tensor& tensor : tensors) {
      phi::DenseTensor bytes = BytesOf(tensor);
      gloo.Broadcast(&bytes, bytes, 0, kTag);
    }
    return;
  }
  const paddle::Tensor &in = tensors.at(0), &out = tensors.at(1);
  phi::DenseTensor whole = BytesOf(out);
  if (kind == "all_gather") return gloo.AllGather(&whole, BytesOf(in), kTag);
  for (int root = 0; root < size; ++root) {
    phi::DenseTensor part = BytesOf(out, root, size);
    gloo.Scatter(&part, BytesOf(in), root, size, kTag);
  }
}

}  // namespace

PD_BUILD_OP(paddle_ext_gloo)
    .Inputs({paddle::Vec("tensors"), "turn"})
    .Outputs({paddle::Vec("results"), "next_turn"})
    .Attrs({"kind: std::string", "group_id: int64_t", "group_size: int64_t"})
    .SetInplaceMap({{paddle::Vec("tensors"), paddle::Vec("results")}, {"turn", "next_turn"}})
    .SetKernelFn(PD_KERNEL(Collective));

extern "C" int64_t paddle_ext_waiting_group() { return waiting_group; }
extern "C" int64_t paddle_ext_collectives() { return collectives; }

// Paddle leaves Gloo's time-out at 30 s, so a rank that validates or saves for longer would end
// the job. `group_id` must be that of a Gloo group which this process has joined.
extern "C" void paddle_ext_set_gloo_timeout(int64_t group_id, int64_t seconds) {
  ContextOf(group_id).context->setTimeout(std::chrono::seconds(seconds));
}

// Paddle keeps every group that it has made, and so its threads and sockets, until the exit.
extern "C" void paddle_ext_release_group(int64_t group_id, bool on_gloo) {
  using phi::distributed::ProcessGroupIdMap;
  if (on_gloo) ContextOf(group_id).context.reset();
  if (&ProcessGroupIdMap::GetInstance) ProcessGroupIdMap::GetInstance().erase(group_id);
}
