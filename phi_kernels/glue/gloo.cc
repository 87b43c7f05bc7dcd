// What Paddle's Gloo backend can do, but gives Python no way to ask for.
#include <chrono>
#include <cstring>
#include <memory>
#include <typeinfo>
#include <unordered_map>

#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "phi_kernels/glue/guarded.h"
#include "phi_kernels/infermeta/checks.h"

// Paddle exports these, but their headers need Gloo's own, which no wheel ships. They are weak, so
// that a Paddle built without Gloo still loads this library.
#define PADDLE_EXT_WEAK __attribute__((weak))

namespace gloo {
class Context {
 public:
  PADDLE_EXT_WEAK void setTimeout(std::chrono::milliseconds);
  void* virtual_table;
  int rank, size;
};
}  // namespace gloo

namespace phi::distributed {
class GlooCommContext final : public CommContext {
 public:
  std::shared_ptr<gloo::Context> context;
};

class ProcessGroup;
class ProcessGroupIdMap : public std::unordered_map<int, std::shared_ptr<ProcessGroup>> {
 public:
  PADDLE_EXT_WEAK static ProcessGroupIdMap& GetInstance();
};
}  // namespace phi::distributed

namespace paddle_ext::glue {
namespace {

using phi::distributed::GlooCommContext;

// Checks the layouts above against the live objects, which exist only once there is a group.
GlooCommContext& ContextOf(int64_t group_id) {
  const auto& manager = phi::distributed::CommContextManager::GetInstance();
  PADDLE_EXT_REQUIRE(manager.Has(std::to_string(group_id)),
                     "This process has not joined the Gloo group %d.", group_id);
  auto& found = *manager.Get(std::to_string(group_id));
  PADDLE_EXT_REQUIRE(std::strstr(typeid(found).name(), "GlooCommContext"),
                     "The group %d is not on Gloo, but on %s.", group_id, typeid(found).name());
  auto& gloo = static_cast<GlooCommContext&>(found);
  PADDLE_EXT_REQUIRE(&gloo::Context::setTimeout && gloo.context &&
                         gloo.context->rank == gloo.GetRank() &&
                         gloo.context->size == gloo.GetSize(),
                     "The Gloo group %d has ended, or this build of Paddle lays out its Gloo "
                     "classes in a way that paddle-ext does not know.",
                     group_id);
  return gloo;
}

}  // namespace

// Paddle leaves Gloo's time-out at 30 s, so a rank that validates or saves for longer would end
// the job.
extern "C" Status paddle_ext_set_gloo_timeout(int64_t group_id, int64_t seconds) noexcept {
  return Guarded([&] { ContextOf(group_id).context->setTimeout(std::chrono::seconds(seconds)); });
}

// Paddle keeps every group that it has made, and so its threads and sockets, until the exit.
extern "C" Status paddle_ext_release_group(int64_t group_id, int64_t on_gloo) noexcept {
  using phi::distributed::ProcessGroupIdMap;
  return Guarded([&] {
    if (on_gloo) ContextOf(group_id).context.reset();
    if (&ProcessGroupIdMap::GetInstance) ProcessGroupIdMap::GetInstance().erase(group_id);
  });
}

}  // namespace paddle_ext::glue
