#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <c10/util/hash.h>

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

at::Generator cpu_generator(const std::optional<at::Generator>& given, c10::Device device) {
  at::Generator generator = given && given->defined() ? *given : at::globalContext().defaultGenerator(device);
  TORCH_CHECK(generator.device().type() == device.type(), "Expected a '", device.type(),
              "' device type for generator but found '", generator.device().type(), "'");
  if (device.type() == kSim) return generator.get<SimGenerator>()->source();
  // CUDA's own generator is a seed and an offset, which libraries read and set. Each kernel advances the offset.
  const std::lock_guard lock(generator.mutex());
  const uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(generator.current_seed()) + offset));
}

}  // namespace ferry::sim
