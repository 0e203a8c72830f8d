#include "core/device/lane.h"

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <array>
#include <atomic>

#include "core/runtime/worker.h"

namespace ferry::core {
namespace {

// Torch hands out streams from one pool per priority. Users get those of 0 and -1, so ours are shared with nobody.
constexpr int kStreamPriority = -2;
constexpr size_t kMostDevices = 128;

struct LaneSlot {
  std::atomic<Lane*> lane{nullptr};
  std::atomic<bool> unsupported{false};
};

std::array<std::array<LaneSlot, kMostDevices>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> lane_slots;
std::atomic<Lane*> first_lane{nullptr};
bool (*capture_probe)() = nullptr;
thread_local const Lane* guarded_lane = nullptr;

LaneSlot& slot_of(c10::Device device) {
  return lane_slots.at(static_cast<size_t>(device.type())).at(static_cast<uint8_t>(device.index()));
}

bool may_have_lanes(c10::DeviceType type) {
  return type == c10::kCUDA || type == c10::kHIP || type == c10::kXPU || type == c10::kPrivateUse1;
}

int device_count(c10::DeviceType type) {
  if (!has_backend(type)) return 0;
  return static_cast<uint8_t>(backend_of(type).deviceCount());
}

// C10 cannot say whether an allocator honours `record_stream`. Torch's own do, and only they keep statistics.
bool is_caching_allocator(c10::Device device) {
  try {
    c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

Lane::Lane(c10::Device device, c10::Allocator* allocator, c10::DispatchKeySet keys)
    : device(device),
      allocator(allocator),
      allocator_records_streams(is_caching_allocator(device)),
      keys(keys),
      upload_stream(backend_of(device.type()).getNewStream(device, kStreamPriority)),
      download_stream(backend_of(device.type()).getNewStream(device, kStreamPriority)),
      weight_stream(backend_of(device.type()).getNewStream(device, kStreamPriority)),
      activation_stream(backend_of(device.type()).getNewStream(device, kStreamPriority)),
      worker(std::make_shared<Worker>(Worker::Settings{"ferry-copy", device})),
      uploader(std::make_shared<Worker>(Worker::Settings{"ferry-upload", device})),
      reclaimer(std::make_shared<Worker>(Worker::Settings{"ferry-reclaim", device})),
      backend_(&backend_of(device.type())) {
  finish_at_exit(Task::Stage::Copiers, worker);
  finish_at_exit(Task::Stage::Copiers, uploader);
  finish_at_exit(Task::Stage::Copiers, reclaimer);
}

Lane* Lane::open(c10::Device device) {
  const c10::DeviceGuard guard(device);
  const NoDispatchModesGuard no_modes;
  const at::Tensor probe = at::empty({0}, at::TensorOptions(device).dtype(at::kByte));
  const c10::TensorImpl& impl = *probe.unsafeGetTensorImpl();
  if (at::getHostAllocator(device.type()) == nullptr || !probe.has_storage()) return nullptr;
  // The engine builds tensors itself, which is wrong for a back end that extends their classes.
  const c10::StorageImpl& storage = *probe.storage().unsafeGetStorageImpl();
  if (typeid(impl) != typeid(c10::TensorImpl) || typeid(storage) != typeid(c10::StorageImpl)) return nullptr;
  if (storage.allocator() == nullptr) return nullptr;
  try {
    return new Lane(device, probe.storage().allocator(), c10::DispatchKeySet(probe.options().computeDispatchKey()));
  } catch (const c10::Error&) {
    if (device.is_privateuseone()) return nullptr;  // it has no streams
    throw;
  }
}

Lane* Lane::find(c10::Device device) {
  if (!may_have_lanes(device.type())) return nullptr;
  require_unforked();
  LaneSlot& slot = slot_of(device);
  Lane* known = slot.lane.load(std::memory_order_acquire);
  if (known != nullptr || slot.unsupported) return known;

  std::unique_ptr<Lane> lane(open(device));
  if (!lane) {
    slot.unsupported = true;
    return nullptr;
  }
  if (!slot.lane.compare_exchange_strong(known, lane.get())) return known;
  first_lane.compare_exchange_strong(known, lane.get());
  return lane.release();
}

bool Lane::any_exists() { return first_lane != nullptr; }

std::vector<Lane*> Lane::all() {
  std::vector<Lane*> lanes;
  for (const auto& slots_of_type : lane_slots) {
    for (const LaneSlot& slot : slots_of_type) {
      if (Lane* lane = slot.lane.load(std::memory_order_acquire)) lanes.push_back(lane);
    }
  }
  return lanes;
}

bool Lane::is_transfer_stream(c10::Stream stream) {
  const Lane* lane = slot_of(stream.device()).lane.load(std::memory_order_acquire);
  return lane != nullptr && (stream == lane->upload_stream || stream == lane->download_stream);
}

void Lane::require_unforked() {
  if (const Lane* lane = first_lane.load(std::memory_order_acquire))
    lane->fork_guard_.require_own_process("The accelerator");
}

bool Lane::is_pinned(const void* host_memory) const {
  const LaneGuard guard(*this);  // the question alone creates a context on the current device
  return at::globalContext().isPinnedPtr(host_memory, device.type());
}

bool Lane::is_capturing() const {
  const c10::Stream stream = current_stream();
  if (stream.id() == 0) return false;  // a default stream cannot capture
  const LaneGuard guard(*this);
  if (const std::optional<bool> answer = stream_is_capturing(stream)) return *answer;
  return capture_probe != nullptr && device.is_cuda() && capture_probe();
}

std::optional<size_t> Lane::free_memory() const {
  const LaneGuard guard(*this);
  try {
    c10::DeviceAllocator& caching = *c10::getDeviceAllocator(device.type());
    const size_t unreserved = caching.getMemoryInfo(device.index()).first;
    if (!allocator_records_streams) return unreserved;  // it keeps no statistics either
    const auto stats = caching.getDeviceStats(device.index());
    return unreserved + static_cast<size_t>(stats.reserved_bytes[0].current - stats.allocated_bytes[0].current);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

LaneGuard::LaneGuard(const Lane& lane)
    : lane_(lane),
      outer_(guarded_lane),
      original_(outer_ == &lane ? lane.device : lane.backend_->exchangeDevice(lane.device)) {
  guarded_lane = &lane;
}

LaneGuard::~LaneGuard() {
  guarded_lane = outer_;
  if (original_ != lane_.device) lane_.backend_->uncheckedSetDevice(original_);
}

bool is_present(c10::Device device) {
  return !may_have_lanes(device.type()) || std::max<int>(device.index(), 0) < device_count(device.type());
}

void require_device(c10::Device device) {
  if (may_have_lanes(device.type())) Lane::require_unforked();
  if (is_present(device)) return;
  const std::string type = c10::DeviceTypeName(device.type(), /*lower_case=*/true);
  const int count = device_count(device.type());
  TORCH_CHECK(count > 0, "Cannot move to ", device, ": this process has no ", type, " device.");
  TORCH_CHECK(false, "Cannot move to ", device, ": the last ", type, " device is ", type, ":", count - 1, ".");
}

c10::Device resolve(c10::Device device) {
  if (device.is_cpu() || device.is_meta()) return {device.type()};
  if (device.has_index() || !may_have_lanes(device.type())) return device;
  return backend_of(device.type()).getDevice();
}

void set_capture_probe(bool (*probe)()) { capture_probe = probe; }

}  // namespace ferry::core
