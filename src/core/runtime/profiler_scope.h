#pragma once

#include <memory>

namespace ferry::core {

// Shows its own lifetime in torch.profiler under `name`, a string literal.
class ProfilerScope {
 public:
  explicit ProfilerScope(const char* name);

 private:
  std::shared_ptr<void> record_;
};

}  // namespace ferry::core
