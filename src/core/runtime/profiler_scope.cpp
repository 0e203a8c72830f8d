#include "core/runtime/profiler_scope.h"

#include <ATen/record_function.h>

namespace ferry::core {

ProfilerScope::ProfilerScope(const char* name) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  if (!callbacks) return;
  auto record = std::make_shared<at::RecordFunction>(std::move(*callbacks));
  record->before(name, c10::ArrayRef<const c10::IValue>());
  record_ = std::move(record);
}

}  // namespace ferry::core
