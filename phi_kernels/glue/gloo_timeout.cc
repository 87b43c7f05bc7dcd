// Paddle leaves Gloo's time-out at 30 s and offers no way to change it, so a rank that saves a
// checkpoint or validates for longer would end the job. Gloo's own setter is exported.
#include <dlfcn.h>

#include <chrono>
#include <memory>

#include "paddle/phi/core/distributed/comm_context_manager.h"

namespace {

using std::chrono::milliseconds;

// The members of phi::distributed::GlooCommContext, whose header needs Gloo's, which no wheel has.
struct GlooCommContext : phi::distributed::CommContext {
  std::shared_ptr<void> context;
};

}  // namespace

// `key` must name a Gloo group. Returns whether the time-out was set.
extern "C" __attribute__((visibility("default"))) bool paddle_ext_set_gloo_timeout(const char* key,
                                                                                   int64_t millis) {
  const auto& manager = phi::distributed::CommContextManager::GetInstance();
  const auto set_timeout = reinterpret_cast<void (*)(void*, milliseconds)>(dlsym(
      RTLD_DEFAULT, "_ZN4gloo7Context10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"));
  if (!set_timeout || !manager.Has(key)) return false;
  set_timeout(static_cast<GlooCommContext*>(manager.Get(key))->context.get(), milliseconds(millis));
  return true;
}
