#include "core/profile/step_estimate.h"

#include <algorithm>
#include <cmath>

namespace ferry::core {
namespace {

constexpr double kMostUnsampledShare = 0.1;

}  // namespace

void StepTimes::add(const StepTimes& other, double factor) {
  for (const auto part : {&StepTimes::steps, &StepTimes::source, &StepTimes::uploads, &StepTimes::plain_uploads,
                          &StepTimes::downloads, &StepTimes::between_devices, &StepTimes::weights, &StepTimes::compute,
                          &StepTimes::host, &StepTimes::plain_bytes}) {
    this->*part += other.*part * factor;
  }
}

void StepEstimate::add(const StepTimes& step, double length, double weight) {
  const auto logarithm = static_cast<size_t>(std::ilogb(std::max(length * 1e6, 1.0)));
  Stratum& stratum = strata_[std::min(logarithm, strata_.size() - 1)];
  stratum.all.add(step, 1);
  stratum.length += length;
  stratum.observed.add(step, weight);
}

// Observing a step makes it longer, so the longer neighbour comes first.
const StepEstimate::Stratum* StepEstimate::sample_for(size_t index) const {
  for (const size_t near : {index, index + 1, index - 1, index + 2}) {
    if (near < strata_.size() && strata_[near].observed.steps > 0) return &strata_[near];
  }
  return nullptr;
}

bool StepEstimate::lacks_samples() const {
  double all = 0;
  double unsampled = 0;
  for (size_t index = 0; index < strata_.size(); ++index) {
    all += strata_[index].length;
    if (sample_for(index) == nullptr) unsampled += strata_[index].length;
  }
  return unsampled > kMostUnsampledShare * all;
}

StepTimes StepEstimate::total() const {
  StepTimes sum = between_steps_;
  for (size_t index = 0; index < strata_.size(); ++index) {
    const StepTimes& all = strata_[index].all;
    const Stratum* sample = sample_for(index);
    sample != nullptr ? sum.add(sample->observed, all.steps / sample->observed.steps) : sum.add(all, 1);
  }
  return sum;
}

}  // namespace ferry::core
