#include "core/weights/uploader.h"

#include <c10/core/StreamGuard.h>

#include "core/runtime/profiler_scope.h"

namespace ferry::core {
namespace {

// A reader that is stuck must not keep the process from exiting.
constexpr std::chrono::seconds kPatienceWithReader{5};

}  // namespace

UnitUploader::UnitUploader(Lane& lane, std::shared_ptr<const WeightStore> store)
    : lane_(lane),
      store_(std::move(store)),
      worker_(std::make_shared<Worker>(Worker::Settings{"ferry-offload", lane.device, /*runs_user_code=*/true})) {}

void UnitUploader::start() {
  uses_worker_ = store_->needs_staging() && !is_exiting();
  if (!uses_worker_) return;
  finish_at_exit(Stage::Readers, weak_from_this());
  worker_->start();
}

void UnitUploader::set_caches(std::span<const size_t> capacities, Arena memory) {
  rows_.emplace(lane_, *store_, capacities, std::move(memory));
}

void UnitUploader::submit(const std::shared_ptr<UnitLoad>& load) {
  const auto promise = std::make_shared<std::promise<void>>();
  load->queued = promise->get_future();
  const auto job = [self = shared_from_this(), load, promise] {
    self->queue(*load);
    promise->set_value();
  };
  if (uses_worker_ && !is_exiting()) {
    worker_->submit(job);
    latest_ = load->queued;
  } else {
    if (latest_.valid()) latest_.wait();
    job();
  }
}

// Even an unwanted load waits for the last reads, because later loads into the same memory rely on that.
void UnitUploader::queue(UnitLoad& load) {
  const Arena memory = std::move(load.memory);
  try {
    const ProfilerScope scope("ferry::load_weights");
    const c10::StreamGuard guard(lane_.weight_stream);
    for (const Event& read : std::exchange(load.displaced_reads, {})) read.block(lane_.weight_stream);
    if (load.unwanted) return;
    const Place to{*memory, lane_.keys, load.offset};
    if (load.selection.rows || store_->unit(load.unit).access == Access::Experts) {
      TORCH_INTERNAL_ASSERT(rows_);
      rows_->send(load.unit, load.selection, load.revision, to, load.through_staging, load.unwanted, counts);
    } else {
      store_->send(load.unit, to, load.through_staging, load.unwanted);
      counts.bytes += store_->bytes_of(load.unit);
    }
    load.arrived.record(lane_, lane_.weight_stream);
  } catch (...) {
    load.error = std::current_exception();
  }
}

void UnitUploader::wait_for_loads() {
  if (latest_.valid()) latest_.wait();
  Event end;
  end.record(lane_, lane_.weight_stream);
  end.synchronize();
}

void UnitUploader::stop() {
  worker_->stop();
  if (latest_.valid() && !worker_->is_current_thread()) latest_.wait_for(kPatienceWithReader);
}

// A reader that is still inside torch when the interpreter ends would abort the process.
void UnitUploader::finish_work() { worker_->wait_unless_stuck(kPatienceWithReader); }

}  // namespace ferry::core
