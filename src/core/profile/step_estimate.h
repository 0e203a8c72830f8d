// Estimates the parts of all steps from the few whose operators were observed.
//
// Steps differ: under gradient accumulation one in many may hold all the compute, and a rare one saves a checkpoint. A
// plain sample would miss those, or count them many times. So the length of every step is measured, steps of like
// length form a stratum, and each stratum's observed steps stand for that stratum alone.
#pragma once

#include <array>
#include <cstddef>

namespace ferry::core {

// Seconds, over `steps`.
struct StepTimes {
  void add(const StepTimes& other, double factor);

  double steps = 0;
  double source = 0;
  double uploads = 0;        // by the engine
  double plain_uploads = 0;  // by `Tensor.to` and its like
  double downloads = 0;
  double between_devices = 0;
  double weights = 0;  // uploads too, of an offloaded model
  double compute = 0;
  double host = 0;
  double plain_bytes = 0;  // that `Tensor.to` and its like have moved to or from a device
};

class StepEstimate {
 public:
  // `weight` is the inverse of the chance that the step had of being observed, or 0 if it was not.
  void add(const StepTimes& step, double length, double weight);
  // For time that belongs to no step, and was observed.
  void add_between_steps(const StepTimes& times) { between_steps_.add(times, 1); }
  // Whether much of the time so far is in steps unlike any that was observed.
  bool lacks_samples() const;
  StepTimes total() const;

 private:
  struct Stratum {
    StepTimes all;  // of which the unobserved steps have only source, compute and host
    double length = 0;
    StepTimes observed;  // weighted
  };

  // The stratum itself if it has observed steps, or else a neighbour that has. Null if there is none.
  const Stratum* sample_for(size_t index) const;

  std::array<Stratum, 40> strata_;  // by the binary logarithm of the length in microseconds
  StepTimes between_steps_;
};

}  // namespace ferry::core
