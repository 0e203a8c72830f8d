#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "sim/backend/backend.h"
#include "sim/model/machine.h"

namespace ferry::sim {
namespace {

class SimHooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return guard().deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return this_thread().device; }
  void setCurrentDevice(c10::DeviceIndex device) const override { guard().setDevice({kSim, device}); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return guard().exchangeDevice({kSim, device}).index();
  }

  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return std::exchange(this_thread().device, checked_index(device));
  }

  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return !in_bad_fork() && Locked()->devices[checked_index(device)].has_context;
  }

  bool isPinnedPtr(const void* data) const override {
    if (in_bad_fork()) return false;
    const Locked machine;
    machine->create_context(this_thread().device);
    const auto block = machine->find(data);
    return block && block->pinned();
  }

  at::Device getDeviceFromPtr(void* data) const override {
    const Locked machine;
    const auto block = machine->find(data);
    TORCH_CHECK(block && !block->pinned(), "The address ", data, " is not in the memory of a sim device");
    return {kSim, block->device};
  }

  c10::Allocator* getPinnedMemoryAllocator() const override { return at::getHostAllocator(kSim); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override { return default_generator(device); }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override { return new_generator(device); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }

 private:
  static const c10::impl::DeviceGuardImplInterface& guard() { return *c10::impl::getDeviceGuardImpl(kSim); }
};

}  // namespace

void register_hooks() { at::RegisterPrivateUse1HooksInterface(new SimHooks); }

}  // namespace ferry::sim
