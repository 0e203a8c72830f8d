#include "core/weights/budget.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <set>

#include "core/weights/residency.h"

namespace ferry::core {
namespace {

using Use = Division::Use;

constexpr size_t kUnlimited = SIZE_MAX;
// Buffers that together are this many times smaller than a slot are likelier to be state than weights.
constexpr size_t kMinorShare = 8;
// Streaming a unit this many times smaller than a slot costs more in driver calls than it saves in memory.
constexpr size_t kMinorUnitRatio = 16;

size_t less_or_zero(size_t total, size_t part) { return total - std::min(total, part); }

std::string with_commas(size_t number) {
  std::string digits = std::to_string(number);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

// The parameters that must stay on the device.
struct FixedWeights {
  explicit FixedWeights(std::span<const BudgetItem> weights) {
    for (const BudgetItem& weight : weights) {
      if (weight.tier != Tier::Device || weight.role == Role::Auxiliary) continue;
      (weight.role == Role::Placed ? placed : charged) += weight.bytes;
      if (weight.role != Role::Placed && (largest == nullptr || weight.bytes > largest->bytes)) largest = &weight;
    }
  }

  size_t charged = 0;  // these bytes come out of the budget first
  size_t placed = 0;
  const BudgetItem* largest = nullptr;
};

// One way to spend the device's budget.
struct Spending {
  explicit Spending(const Division& division) {
    for (const Division::Unit& unit : division.units) units.push_back({unit.padded, unit.uses});
  }

  // Returns the bytes that this adds.
  size_t keep(const Use& use) {
    size_t bytes = 0;
    for (const size_t unit : use.units) bytes += std::exchange(units[unit].is_kept, true) ? 0 : units[unit].bytes;
    return bytes;
  }

  std::vector<Candidate> units;
  size_t dense_bytes = 0;
  size_t expert_bytes = 0;
  size_t cache_bytes = 0;
  double moved = 0;  // bytes per forward
};

// Note [A larger budget never moves more]. Dense blocks that exceed `slot` are resident.
std::optional<Spending> spend(const Division& division, const Budgets& budgets, size_t room, size_t slot,
                              bool keeps_experts) {
  Spending spending(division);
  size_t needed = 2 * slot;
  double expert_uses = 0;
  for (const Use& use : division.uses) {
    if (use.is_routed() ? keeps_experts : use.usual > slot) needed += spending.keep(use);
    if (use.is_routed() && !keeps_experts) expert_uses = std::max(expert_uses, use.block->uses);
  }
  const size_t two_layers = keeps_experts ? 0 : 2 * division.largest(&Use::whole, /*routed=*/true);
  const size_t two_pieces = std::min(two_layers, 2 * division.largest(&Use::usual, /*routed=*/true));
  spending.expert_bytes = budgets.expects_batches || !budgets.keeps_weights ? two_layers : two_pieces;
  needed += spending.expert_bytes;
  if (needed > room) return std::nullopt;

  const bool has_caches = budgets.caches_experts && two_layers > 0;
  const auto is_routed = [&](size_t unit) { return division.units[unit].user->access == Access::Experts; };
  std::vector<Candidate> open = spending.units;
  for (size_t unit = 0; unit < open.size(); ++unit) open[unit].is_kept |= has_caches && is_routed(unit);
  const double fewest_uses = has_caches ? expert_uses : 0;
  size_t left = keep_most_used(open, room - needed, slot / kMinorUnitRatio, fewest_uses);

  size_t dense = 0;
  size_t routed = 0;
  size_t expert = 1;
  bool lacks_room = false;
  for (size_t unit = 0; unit < open.size(); ++unit) {
    Candidate& one = spending.units[unit];
    if (!has_caches || !is_routed(unit)) one.is_kept = open[unit].is_kept;
    spending.moved += one.is_kept ? 0 : one.uses * static_cast<double>(one.bytes);
    (is_routed(unit) ? routed : dense) += one.is_kept ? 0 : one.bytes;
    if (is_routed(unit)) expert = std::max(expert, division.units[unit].row);
    lacks_room |= !open[unit].is_kept && one.uses >= fewest_uses;
  }
  const size_t for_layers = std::min(left, two_layers - spending.expert_bytes);
  spending.expert_bytes += for_layers;
  left -= for_layers;
  spending.cache_bytes = has_caches && !lacks_room ? std::min(left / expert * expert, routed) : 0;
  spending.dense_bytes = std::min(dense, 2 * slot + left - spending.cache_bytes);
  spending.moved -= expert_uses * static_cast<double>(spending.cache_bytes);
  return spending;
}

std::optional<Spending> spend_best(const Division& division, const Budgets& budgets, size_t room) {
  if (division.exact <= room) {
    Spending all(division);
    for (const Use& use : division.uses) all.keep(use);
    return all;
  }
  std::set<size_t, std::greater<>> slots{0};
  for (const Use& use : division.uses) slots.insert(use.is_routed() ? 0 : use.usual);
  std::optional<Spending> best;
  size_t last = kUnlimited;
  for (const size_t slot : slots) {
    if (slot > last - last / kMinorUnitRatio) continue;  // it would save next to nothing
    last = slot;
    for (const bool keeps_experts : {false, true}) {
      if (keeps_experts && division.largest(&Use::whole, /*routed=*/true) == 0) continue;
      std::optional<Spending> one = spend(division, budgets, room, slot, keeps_experts);
      if (one && (!best || one->moved < best->moved)) best = std::move(one);
    }
  }
  return best;
}

size_t minimum_of(const Division& division) {
  return division.largest(&Use::minimum, /*routed=*/false) + division.largest(&Use::minimum, /*routed=*/true);
}

// The same without padding, which a budget need not cover.
size_t exact_minimum_of(const Division& division, bool routed, const Use** largest = nullptr) {
  size_t most = 0;
  for (const Use& use : division.uses) {
    if (use.is_routed() != routed || std::min(use.exact, use.minimum) <= most) continue;
    most = std::min(use.exact, use.minimum);
    if (largest != nullptr) *largest = &use;
  }
  return most;
}

// For a budget below two slots.
Spending spend_on_slots(const Division& division, size_t room) {
  Spending spending(division);
  size_t left = less_or_zero(room, minimum_of(division));
  const auto grow = [&left](size_t& bytes, size_t wanted) {
    const size_t more = std::min(left, less_or_zero(wanted, bytes));
    bytes += more;
    left -= more;
  };
  spending.dense_bytes = division.largest(&Use::minimum, /*routed=*/false);
  spending.expert_bytes = division.largest(&Use::minimum, /*routed=*/true);
  grow(spending.expert_bytes, 2 * division.largest(&Use::usual, /*routed=*/true));
  grow(spending.dense_bytes, 2 * division.largest(&Use::usual, /*routed=*/false));
  grow(spending.expert_bytes, 2 * division.largest(&Use::whole, /*routed=*/true));
  grow(spending.dense_bytes, kUnlimited);
  return spending;
}

bool can_run(const Division& division, size_t limit) {
  return exact_minimum_of(division, /*routed=*/false) + exact_minimum_of(division, /*routed=*/true) <= limit;
}

std::string describe_shortage(const Budgets& budgets, const FixedWeights& fixed, const Division& division) {
  std::vector<std::pair<size_t, std::string>> needs;
  const bool is_trainable = fixed.largest != nullptr && fixed.largest->role == Role::Trainable;
  if (fixed.largest != nullptr) {
    needs.emplace_back(fixed.charged,
                       c10::str("parameters that ", is_trainable ? "are trainable" : "cannot be streamed",
                                ", such as '", fixed.largest->name, "'"));
  }
  for (const bool routed : {false, true}) {
    const Use* use = nullptr;
    const size_t bytes = exact_minimum_of(division, routed, &use);
    if (use != nullptr) needs.emplace_back(bytes, (bytes < use->exact ? "a piece of " : "") + use->block->label);
  }
  const std::string start = c10::str(budgets.name, " is ", with_commas(budgets.on_device), " bytes, but ");
  const char* remedy = is_trainable ? "freeze more with requires_grad_(False)" : "pass smaller modules as `blocks`";
  if (needs.size() == 1 && fixed.largest == nullptr) {
    return c10::str(start, needs[0].second, " alone needs ", with_commas(needs[0].first), ". Raise it, or ", remedy,
                    ".");
  }
  size_t total = 0;
  std::string list;
  for (const auto& [bytes, what] : needs) {
    total += bytes;
    list += c10::str(list.empty() ? "" : ", and ", with_commas(bytes), " for ", what);
  }
  return c10::str(start, "at least ", with_commas(total), " are needed: ", list, ". Raise it, or ", remedy, ".");
}

// Every layer's cache holds the same share of its experts, to within one.
std::vector<size_t> share_out(size_t bytes, const std::vector<std::pair<size_t, size_t>>& rows_and_row_bytes) {
  std::vector<size_t> counts(rows_and_row_bytes.size(), 0);
  std::set<std::pair<double, size_t>> by_share;
  for (size_t cache = 0; cache < counts.size(); ++cache) by_share.emplace(0.0, cache);
  while (!by_share.empty()) {
    const size_t cache = by_share.extract(by_share.begin()).value().second;
    const auto [rows, row_bytes] = rows_and_row_bytes[cache];
    if (row_bytes > bytes) break;
    bytes -= row_bytes;
    if (++counts[cache] < rows) by_share.emplace(static_cast<double>(counts[cache]) / static_cast<double>(rows), cache);
  }
  return counts;
}

OffloadPlan write_out(std::span<const BudgetItem> weights, const Division& division, const Spending& spending) {
  OffloadPlan plan;
  std::vector<size_t> numbers;
  std::map<std::pair<size_t, Tier>, size_t> caches;
  std::vector<std::pair<size_t, size_t>> cached;
  for (size_t index = 0; index < division.units.size(); ++index) {
    numbers.push_back(plan.units.size());
    if (spending.units[index].is_kept) continue;
    const Division::Unit& unit = division.units[index];
    size_t cache = 0;
    if (unit.user->access == Access::Experts) {
      cache = caches.try_emplace({unit.user->layer, weights[unit.weights[0]].tier}, caches.size()).first->second;
      if (cache == cached.size()) cached.emplace_back(0, unit.row);
      cached[cache].first += unit.user->rows;
    }
    plan.units.push_back({unit.weights, unit.user->access, unit.user->rows, cache, unit.uses});
  }
  for (const Use& use : division.uses) {
    std::vector<size_t>& units = plan.units_of[use.block->id];
    for (const size_t unit : use.units) {
      if (!spending.units[unit].is_kept) units.push_back(numbers[unit]);
    }
  }
  plan.slots = {spending.dense_bytes, spending.expert_bytes, share_out(spending.cache_bytes, cached)};
  return plan;
}

OffloadPlan spend_device_budget(std::span<const BudgetItem> weights, std::span<const Block> blocks,
                                const Budgets& budgets) {
  const FixedWeights fixed(weights);
  const size_t limit = less_or_zero(budgets.on_device, fixed.charged);
  const auto room_for = [&](const Division& division) {
    const size_t two_slots =
        2 * (division.largest(&Use::usual, /*routed=*/false) + division.largest(&Use::whole, /*routed=*/true));
    const size_t for_slots = std::min(two_slots, less_or_zero(limit, fixed.placed > 0 ? 0 : division.auxiliary_bytes));
    const size_t for_all = less_or_zero(limit, fixed.placed + division.auxiliary_bytes);
    return budgets.keeps_weights ? std::max(for_slots, for_all) : for_slots;
  };
  const Division usual(weights, blocks, /*with_auxiliary=*/false, kUnlimited);
  const bool has_many_auxiliary = usual.auxiliary_bytes > usual.largest(&Use::usual, /*routed=*/false) / kMinorShare;
  if (fixed.charged <= budgets.on_device && (!has_many_auxiliary || usual.auxiliary_bytes <= limit)) {
    if (const auto spending = spend_best(usual, budgets, room_for(usual))) return write_out(weights, usual, *spending);
  }
  if (has_many_auxiliary && fixed.charged <= budgets.on_device) {
    const Division wider(weights, blocks, /*with_auxiliary=*/true, kUnlimited);
    if (const auto spending = spend_best(wider, budgets, room_for(wider))) return write_out(weights, wider, *spending);
  }
  const size_t dense_limit = less_or_zero(limit, usual.largest(&Use::minimum, /*routed=*/true));
  Division finer(weights, blocks, has_many_auxiliary, dense_limit);
  if (!can_run(finer, limit)) finer = Division(weights, blocks, /*with_auxiliary=*/false, dense_limit);
  TORCH_CHECK_VALUE(fixed.charged <= budgets.on_device && can_run(finer, limit),
                    describe_shortage(budgets, fixed, finer));
  return write_out(weights, finer, spend_on_slots(finer, room_for(finer)));
}

bool has_checkpoint(std::span<const BudgetItem> weights) {
  return std::ranges::any_of(weights, [](const BudgetItem& weight) { return weight.tier == Tier::HostOrDisk; });
}

void spend_host_budget(std::span<const BudgetItem> weights, std::optional<size_t> budget, OffloadPlan& plan) {
  size_t used = 0;
  size_t excused = 0;  // buffers that a checkpoint lacks, such as masks, may exceed the budget: no disk can take them
  std::vector<OffloadPlan::Unit*> open;
  std::vector<Candidate> candidates;
  for (OffloadPlan::Unit& unit : plan.units) {
    const Tier tier = weights[unit.weights.front()].tier;
    size_t bytes = 0;
    for (const size_t weight : unit.weights) {
      bytes += weights[weight].bytes;
      if (tier == Tier::Host && weights[weight].role == Role::Auxiliary) excused += weights[weight].bytes;
    }
    if (tier == Tier::Host) used += bytes;
    unit.on_disk = tier == Tier::Disk;
    if (tier != Tier::HostOrDisk) continue;
    open.push_back(&unit);
    candidates.push_back({bytes, unit.uses});
  }
  if (!budget) return;
  if (has_checkpoint(weights) && used - excused <= *budget) used = std::min(used, *budget);
  TORCH_CHECK_VALUE(used <= *budget, "host_budget is ", with_commas(*budget), " bytes, but ", with_commas(used),
                    " bytes of streamed weights are in no checkpoint that they are read from, so they cannot stay on "
                    "disk. Raise it, or "
                    "save the model as it is now and load that with this host_budget.");
  plan.spare_host_bytes = keep_most_used(candidates, *budget - used);
  for (size_t index = 0; index < open.size(); ++index) open[index]->on_disk = !candidates[index].is_kept;
}

// Beside a checkpoint there may be a few weights that it lacks, such as a new head or a buffer of positions. If the
// host budget cannot hold them, they stay on the device.
void keep_unsaved_on_device(std::span<BudgetItem> weights, const Budgets& budgets) {
  size_t unsaved = 0;
  for (const BudgetItem& weight : weights) unsaved += weight.tier == Tier::Host ? weight.bytes : 0;
  const bool fits_host = unsaved <= budgets.on_host.value_or(kUnlimited);
  if (fits_host || !budgets.keeps_weights || unsaved > budgets.on_device / 2 || !has_checkpoint(weights)) return;
  for (BudgetItem& weight : weights) weight.tier = weight.tier == Tier::Host ? Tier::Device : weight.tier;
}

}  // namespace

OffloadPlan plan_offload(std::vector<BudgetItem> weights, std::span<const Block> blocks, const Budgets& budgets) {
  keep_unsaved_on_device(weights, budgets);
  OffloadPlan plan = spend_device_budget(weights, blocks, budgets);
  spend_host_budget(weights, budgets.on_host, plan);
  return plan;
}

}  // namespace ferry::core
