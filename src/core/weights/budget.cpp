#include "core/weights/budget.h"

#include <algorithm>
#include <numeric>

#include "core/memory/tensors.h"
#include "core/weights/residency.h"

namespace ferry::core {
namespace {

constexpr size_t kUnlimited = SIZE_MAX;
// Buffers that together are this many times smaller than a slot are likelier to be state than weights.
constexpr size_t kMinorShare = 8;

size_t less_or_zero(size_t total, size_t part) { return total - std::min(total, part); }

std::string with_commas(size_t number) {
  std::string digits = std::to_string(number);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

size_t sum_of(const std::vector<size_t>& indices, const std::vector<size_t>& sizes) {
  size_t sum = 0;
  for (const size_t index : indices) sum += sizes[index];
  return sum;
}

// The weights that may be streamed, in units. A unit is the weights of one tier that the same blocks use.
struct Grouping {
  Grouping(const std::vector<BudgetItem>& weights, bool with_auxiliary, size_t limit, BlockFinder find_blocks) {
    std::vector<size_t> streamed;
    for (size_t index = 0; index < weights.size(); ++index) {
      const BudgetItem& weight = weights[index];
      const bool stays = weight.tier == Tier::Device || (weight.role == Role::Auxiliary && !with_auxiliary);
      if (!stays) streamed.push_back(index);
      if (stays && weight.role == Role::Auxiliary) auxiliary_bytes += weight.bytes;
    }
    blocks = find_blocks(streamed, limit);
    std::vector<std::vector<size_t>> users(weights.size());
    for (size_t block = 0; block < blocks.size(); ++block) {
      for (const size_t weight : blocks[block].weights) users.at(weight).push_back(block);
    }
    units_of.resize(blocks.size());
    std::map<std::pair<std::vector<size_t>, Tier>, size_t> numbers;
    for (const size_t weight : streamed) {
      const auto [found, is_new] = numbers.try_emplace({users[weight], weights[weight].tier}, units.size());
      if (is_new) {
        for (const size_t block : users[weight]) units_of[block].push_back(units.size());
        units.emplace_back();
        exact.push_back(0);
        padded.push_back(0);
      }
      units[found->second].push_back(weight);
      exact[found->second] += weights[weight].bytes;
      padded[found->second] += align_up(weights[weight].bytes);
    }
    for (size_t block = 0; block < blocks.size(); ++block) {
      slot = std::max(slot, sum_of(units_of[block], padded));
      if (sum_of(units_of[block], exact) <= largest_bytes) continue;
      largest_bytes = sum_of(units_of[block], exact);
      largest = blocks[block].label;
    }
  }

  size_t total() const { return std::reduce(exact.begin(), exact.end()); }

  std::vector<Block> blocks;
  std::vector<std::vector<size_t>> units;
  std::vector<std::vector<size_t>> units_of;  // for each block
  std::vector<size_t> exact, padded;          // the bytes of each unit
  size_t slot = 0;                            // the bytes that hold any one block
  std::string largest;                        // the label of the largest block
  size_t largest_bytes = 0;
  size_t auxiliary_bytes = 0;  // of those that stay on the device
};

size_t device_budget(const Budgets& budgets) {
  if (budgets.on_device) return *budgets.on_device;
  if (budgets.device.is_cpu() || (budgets.is_mapped && !budgets.free_memory)) return kUnlimited;
  TORCH_CHECK_VALUE(budgets.free_memory, budgets.device, " does not tell its free memory. Pass a budget.");
  return budgets.free_memory.value_or(0) / (budgets.is_mapped ? 1 : 2);
}

// The parameters that must stay on the device.
struct FixedWeights {
  FixedWeights(const std::vector<BudgetItem>& weights, const Budgets& budgets) {
    for (const BudgetItem& weight : weights) {
      if (weight.tier != Tier::Device || weight.role == Role::Auxiliary) continue;
      const bool is_free = budgets.device.is_cpu() || (budgets.is_mapped && weight.role == Role::Frozen);
      (is_free ? uncharged : charged) += weight.bytes;
      if (!is_free && (largest == nullptr || weight.bytes > largest->bytes)) largest = &weight;
    }
  }

  size_t charged = 0;    // these bytes come out of the budget first
  size_t uncharged = 0;  // these only keep other weights from being resident
  const BudgetItem* largest = nullptr;
};

std::string describe_shortage(const Budgets& budgets, const FixedWeights& fixed, const Grouping& grouping) {
  std::string text = c10::str(
      budgets.on_device ? "The budget" : c10::str("The default budget, from the free memory of ", budgets.device, ","),
      " is ", with_commas(device_budget(budgets)), " bytes");
  if (fixed.largest == nullptr) {
    return c10::str(text, ", but ", grouping.largest, " alone needs ", with_commas(grouping.largest_bytes), ".",
                    budgets.is_mapped ? "" : " Raise it, or pass smaller modules as `blocks` to offload.");
  }
  const bool trainable = fixed.largest->role == Role::Trainable;
  text += c10::str(", but at least ", with_commas(fixed.charged + grouping.largest_bytes),
                   " are needed: ", with_commas(fixed.charged), " for parameters that ",
                   trainable ? "are trainable" : "cannot be streamed", ", such as '", fixed.largest->name, "'");
  if (!grouping.blocks.empty())
    text += c10::str(", and ", with_commas(grouping.largest_bytes), " for ", grouping.largest);
  return text + (trainable ? ". Raise it, or freeze more with requires_grad_(False)." : ".");
}

bool has_checkpoint(const std::vector<BudgetItem>& weights) {
  return std::ranges::any_of(weights, [](const BudgetItem& weight) { return weight.tier == Tier::HostOrDisk; });
}

// Units in host memory are spread among those on disk, so that reading catches up while they compute.
void spend_host_budget(const std::vector<BudgetItem>& weights, std::optional<size_t> budget, OffloadPlan& plan) {
  size_t used = 0;
  size_t excused = 0;  // buffers that a checkpoint lacks, such as masks, may exceed the budget: no disk can take them
  std::vector<size_t> candidates;
  std::vector<size_t> candidate_bytes;
  for (const std::vector<size_t>& unit : plan.units) {
    size_t bytes = 0;
    for (const size_t weight : unit) bytes += weights[weight].bytes;
    const Tier tier = weights[unit.front()].tier;
    if (tier == Tier::Host) used += bytes;
    for (const size_t weight : unit) {
      if (tier == Tier::Host && weights[weight].role == Role::Auxiliary) excused += weights[weight].bytes;
    }
    if (tier == Tier::HostOrDisk && budget) {
      candidates.push_back(plan.on_disk.size());
      candidate_bytes.push_back(bytes);
    }
    plan.on_disk.push_back(tier == Tier::Disk);
  }
  if (!budget) return;
  if (has_checkpoint(weights) && used - excused <= *budget) used = std::min(used, *budget);
  TORCH_CHECK_VALUE(used <= *budget, "host_budget is ", with_commas(*budget), " bytes, but ", with_commas(used),
                    " bytes of streamed weights are in no checkpoint, so they cannot stay on disk. Raise it, or pass a "
                    "checkpoint.");
  const std::vector<bool> chosen = choose_evenly(candidate_bytes, *budget - used);
  for (size_t index = 0; index < candidates.size(); ++index) {
    plan.on_disk[candidates[index]] = !chosen[index];
    used += chosen[index] ? candidate_bytes[index] : 0;
  }
  plan.spare_host_bytes = *budget - used;
}

OffloadPlan spend_device_budget(const std::vector<BudgetItem>& weights, const Budgets& budgets,
                                BlockFinder find_blocks) {
  const size_t budget = device_budget(budgets);
  const FixedWeights fixed(weights, budgets);
  const size_t limit = less_or_zero(budget, fixed.charged);
  Grouping grouping(weights, /*with_auxiliary=*/false, limit, find_blocks);
  TORCH_CHECK_VALUE(fixed.charged <= budget && grouping.largest_bytes <= limit,
                    describe_shortage(budgets, fixed, grouping));
  const size_t beside_slots = less_or_zero(limit, std::min(2 * grouping.slot, grouping.total()));
  if (grouping.auxiliary_bytes > std::max(beside_slots, grouping.slot / kMinorShare)) {
    Grouping wider(weights, /*with_auxiliary=*/true, limit, find_blocks);
    if (wider.largest_bytes <= limit) grouping = std::move(wider);
  }

  const size_t two_slots = 2 * grouping.slot;
  size_t room = less_or_zero(limit, fixed.uncharged + grouping.auxiliary_bytes);
  if (!budgets.on_device && (budgets.is_mapped || budget == kUnlimited)) {
    room = std::min(room, two_slots);
  } else if (budgets.is_mapped) {
    room = std::max(room, std::min(limit, two_slots));
  }
  OffloadPlan plan;
  if (room < grouping.total()) {
    const Residency residency = plan_residency(grouping.padded, grouping.units_of, room);
    plan.slot_bytes = residency.slot_bytes;
    std::vector<size_t> numbers;
    for (size_t unit = 0; unit < grouping.units.size(); ++unit) {
      numbers.push_back(plan.units.size());
      if (!residency.resident[unit]) plan.units.push_back(grouping.units[unit]);
    }
    for (size_t block = 0; block < grouping.blocks.size(); ++block) {
      std::vector<size_t>& units = plan.units_of[grouping.blocks[block].id];
      for (const size_t unit : grouping.units_of[block]) {
        if (!residency.resident[unit]) units.push_back(numbers[unit]);
      }
    }
  }
  return plan;
}

// Beside a checkpoint there may be a few weights that it lacks, such as a new head or a buffer of positions. If the
// host budget cannot hold those that `plan` streams, they can all stay on the device.
bool must_keep_unsaved_on_device(const std::vector<BudgetItem>& weights, const Budgets& budgets,
                                 const OffloadPlan& plan) {
  const auto unsaved = [](const BudgetItem& weight) { return weight.tier == Tier::Host ? weight.bytes : 0; };
  size_t total = 0;
  size_t streamed = 0;
  for (const BudgetItem& weight : weights) total += unsaved(weight);
  for (const std::vector<size_t>& unit : plan.units) {
    for (const size_t weight : unit) streamed += unsaved(weights[weight]);
  }
  return !budgets.is_mapped && streamed > budgets.on_host.value_or(kUnlimited) && total <= device_budget(budgets) / 2 &&
         has_checkpoint(weights);
}

}  // namespace

OffloadPlan plan_offload(const std::vector<BudgetItem>& weights, const Budgets& budgets, BlockFinder find_blocks) {
  OffloadPlan plan = spend_device_budget(weights, budgets, find_blocks);
  if (must_keep_unsaved_on_device(weights, budgets, plan)) {
    std::vector<BudgetItem> kept = weights;
    for (BudgetItem& weight : kept) weight.tier = weight.tier == Tier::Host ? Tier::Device : weight.tier;
    plan = spend_device_budget(kept, budgets, find_blocks);
  }
  spend_host_budget(weights, budgets.on_host, plan);
  return plan;
}

}  // namespace ferry::core
