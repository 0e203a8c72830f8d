#include <ATen/CPUGeneratorImpl.h>

#include "sim/backend/backend.h"
#include "sim/model/machine.h"

namespace ferry::sim {
namespace {

// A device's generator. It wraps a CPU generator of its own, so draws on the device leave the host's sequence alone.
class SimGenerator final : public c10::GeneratorImpl {
 public:
  SimGenerator(c10::DeviceIndex device, at::Generator source)
      : GeneratorImpl({kSim, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), source_(std::move(source)) {}

  const at::Generator& source() const { return source_; }

  void set_current_seed(uint64_t seed) override { locked()->set_current_seed(seed); }
  uint64_t current_seed() const override { return locked()->current_seed(); }
  uint64_t seed() override { return locked()->seed(); }
  void set_state(const c10::TensorImpl& state) override { locked()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return locked()->get_state(); }
  void set_offset(uint64_t /*offset*/) override { TORCH_CHECK(false, "A sim generator has no offset"); }
  uint64_t get_offset() const override { TORCH_CHECK(false, "A sim generator has no offset"); }

 private:
  // Kernels lock the source and know nothing of this object's mutex.
  struct LockedSource {
    c10::GeneratorImpl* operator->() const { return source; }
    c10::GeneratorImpl* source;
    std::unique_lock<std::mutex> lock;
  };

  LockedSource locked() const {
    c10::GeneratorImpl* source = source_.unsafeGetGeneratorImpl();
    return {source, std::unique_lock(source->mutex_)};
  }

  SimGenerator* clone_impl() const override {
    return new SimGenerator(device().index(), at::Generator(locked()->clone()));
  }

  at::Generator source_;
};

at::Generator make_generator(c10::DeviceIndex device) {
  return at::make_generator<SimGenerator>(device, at::detail::createCPUGenerator());
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) { return make_generator(checked_index(device)); }

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* const generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < kMostDevices; ++index) made->push_back(make_generator(static_cast<int8_t>(index)));
    return made;
  }();
  return (*generators)[checked_index(device)];
}

at::Generator cpu_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kSim, "Expected a 'sim' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<SimGenerator>()->source();
}

}  // namespace ferry::sim
