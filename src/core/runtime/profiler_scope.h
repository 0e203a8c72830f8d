#pragma once

#include <memory>

namespace ferry::core {

// Shows its own lifetime in torch.profiler under `name`, a string literal.
class Phase {
 public:
  explicit Phase(const char* name);

 private:
  std::shared_ptr<void> record_;
};

}  // namespace ferry::core
