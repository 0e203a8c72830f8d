#pragma once

#include <ferry/batch.h>
#include <ferry/options.h>

#include <deque>
#include <map>

#include "core/transfer/plan.h"

namespace ferry::api {

// The tensors of a C++ batch, and where their results belong.
class Outline final : public Parts {
 public:
  explicit Outline(Options options);

  std::span<const core::Leaf> leaves() const { return leaves_; }
  // Where a leaf is, such as batch['targets'][3]
  std::string path_of(size_t leaf) const { return path_to(places_[leaf]); }
  // The leaf at each path. A tensor that appears twice has two paths.
  std::multimap<std::string, size_t> leaves_by_path() const;

  // Drops the source of each leaf that `is_replaced`, so that a pending transfer does not keep them alive.
  void release(c10::function_ref<bool(size_t)> is_replaced);
  // Writes each defined result into the batch. `copy_containers` also rebuilds IValues in which nothing moved.
  void fill(std::span<const at::Tensor> results, bool copy_containers);

 private:
  static constexpr size_t kNone = std::numeric_limits<size_t>::max();

  // One key or index on the way from the batch to a part.
  struct Step {
    size_t parent;
    std::string key;
    int64_t index;  // negative for a key
    at::ScalarType dtype;
    int depth;
  };

  // A value inside an IValue. Containers are listed after what they hold.
  struct Node {
    c10::IValue original{};
    size_t leaf = kNone;
    std::vector<c10::IValue> keys{};
    std::vector<size_t> children{};
    c10::IValue blank{};  // an empty container of the same type, or None for any other value
    bool replaced = false;
  };

  void add(at::Tensor& tensor) override;
  void add(c10::IValue& value) override;
  bool enter(std::string_view key) override;
  void enter(int64_t index) override;
  void leave() override { here_ = steps_[here_].parent; }

  void descend(Step step);
  std::string path_to(size_t step) const;
  size_t leaf_for(const at::Tensor& tensor);
  size_t node_for(const c10::IValue& value);
  void add_child(Node& parent, const c10::IValue& key, const c10::IValue& value);
  Node take_apart(const c10::IValue& value);
  static c10::IValue put_together(const Node& node, std::vector<c10::IValue> items);

  const Options options_;
  std::vector<Step> steps_;
  size_t here_ = 0;

  std::deque<at::Tensor> tensors_;
  std::vector<core::Leaf> leaves_;
  std::vector<size_t> places_;                          // the last step to each leaf
  std::vector<std::pair<size_t, size_t>> appearances_;  // a step and its leaf
  std::vector<Node> nodes_;
  // The leaf or node for each address and cast. A container has kNone while it is being entered.
  std::map<std::pair<const void*, at::ScalarType>, size_t> seen_;
  std::vector<std::pair<at::Tensor*, size_t>> tensor_slots_;
  std::vector<std::pair<c10::IValue*, size_t>> value_slots_;
};

}  // namespace ferry::api
