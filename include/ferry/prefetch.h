#pragma once

#include <ferry/detail/pipeline.h>
#include <ferry/to.h>

#include <iterator>

namespace ferry {

struct PrefetchOptions {
  size_t depth = 2;  // how many batches a source that is run ahead stays ahead
  // Unset, the source advances when the loop does, and each batch crosses on a side stream. With true it runs ahead on
  // a background thread, and with false on the caller's.
  std::optional<bool> thread{};
  Options move{};
};

// How long the loop has waited, over all epochs. If both are small beside its run time, compute is the bottleneck.
struct PrefetchStats {
  std::chrono::duration<double> source_wait{};
  std::chrono::duration<double> copy_wait{};
};

// A range of batches that are already on their device. Each `begin` starts an epoch and stops the one before.
// `Source` is a reference if the source is borrowed.
template <class Source>
class Prefetcher {
 public:
  using Batch = detail::Owned<std::remove_cvref_t<decltype(*std::begin(std::declval<Source&>()))>>;

  // Each batch is ordered on the stream that is current when the iterator reaches it, and an error of the source is
  // thrown there. Destroying the iterator, as `break` does, waits until the source is no longer in use.
  class iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    explicit iterator(const std::shared_ptr<detail::Epoch>& epoch)
        : epoch_(epoch.get(), [epoch](detail::Epoch*) { stop_and_join(*epoch); }) {
      ++*this;
    }

    Batch& operator*() const { return static_cast<Pending&>(*current_).move.batch; }
    Batch* operator->() const { return &**this; }
    iterator& operator++() {
      current_.reset();
      auto next = epoch_->take();
      if (next) epoch_->finish(*next);
      current_ = std::move(next);
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return current_ == nullptr; }

   private:
    std::shared_ptr<detail::Epoch> epoch_;
    std::unique_ptr<detail::PendingBatch> current_;
  };

  Prefetcher(Source&& source, c10::Device device, PrefetchOptions options)
      : source_(std::forward<Source>(source)),
        device_(detail::prepare(device, options.move)),
        options_(std::move(options)) {
    TORCH_CHECK_VALUE(options_.depth > 0, "depth must be at least 1.");
  }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher() { close(); }

  iterator begin() {
    close();
    // The source advances only after the last batch has been staged, so it may refill its buffers.
    auto pull = [this, at = std::make_shared<decltype(std::begin(source_))>(std::begin(source_)),
                 started = false]() mutable -> std::unique_ptr<detail::PendingBatch> {
      if (std::exchange(started, true)) ++*at;
      if (*at == std::end(source_)) return nullptr;
      return std::make_unique<Pending>(detail::owned(**at), *this);
    };
    const size_t depth = options_.thread.has_value() ? options_.depth : 0;
    epoch_ = detail::Epoch::start(std::move(pull), device_, depth, options_.thread.value_or(false), totals_);
    return iterator(epoch_);
  }
  std::default_sentinel_t end() const { return {}; }

  // Stops the current epoch, and waits until the source is no longer in use.
  void close() {
    if (epoch_) stop_and_join(*epoch_);
  }

  PrefetchStats stats() const {
    using Seconds = std::chrono::duration<double>;
    return {Seconds(totals_->source_wait.load()), Seconds(totals_->all_copy_waits())};
  }

 private:
  struct Pending final : detail::PendingBatch {
    Pending(Batch batch, const Prefetcher& owner) : move(std::move(batch)), owner(owner) {}

    void start() override {
      using enum detail::Timing;
      const std::optional<bool> thread = owner.options_.thread;
      const detail::Timing timing = !thread.has_value() ? Overlapped : *thread ? InBackground : LaterFromSnapshot;
      move.start(owner.device_, owner.options_.move, timing);
    }
    void finish() override { move.finish(); }

    detail::MoveOf<Batch> move;
    const Prefetcher& owner;
  };

  static void stop_and_join(detail::Epoch& epoch) {
    epoch.stop();
    epoch.join();
  }

  Source source_;
  c10::Device device_;
  PrefetchOptions options_;
  std::shared_ptr<detail::PrefetchTotals> totals_ = std::make_shared<detail::PrefetchTotals>();
  std::shared_ptr<detail::Epoch> epoch_;
};

// Iterates over `source`, such as a torch::data loader, with copies that overlap compute. A temporary is
// kept, and any other source must outlive the result.
template <class Source>
Prefetcher<Source> prefetch(Source&& source, c10::Device device, PrefetchOptions options = {}) {
  return {std::forward<Source>(source), device, std::move(options)};
}

}  // namespace ferry
