// A mixture of experts: which ones each token gets, and how tokens are grouped by expert.
#pragma once

#include <atomic>
#include <vector>

#include "kernels.h"

namespace kvrelay {

// Mirrors `Routing` in common/model/spec.py, field for field.
struct Routing {
  int per_token;
  bool normalize;
  float scale;
  bool sigmoid;
  int groups, groups_per_token;
};

struct Choice {
  int expert;
  float weight;
  int slot;  // the token's row in the buffers that are grouped by expert
};

struct Experts {
  Experts(std::vector<WeightView> ups, std::vector<WeightView> downs, Routing routing,
          std::vector<float> bias, int first = 0);
  Experts(const Experts&) = delete;
  int count() const { return static_cast<int>(bias.size()); }
  bool has(int expert) const { return first <= expert && expert < first + static_cast<int>(ups.size()); }
  // Fills `routing.per_token` choices, best first. `logits` is padded to a multiple of 16.
  void choose(const Kernels& kernels, const float* logits, Choice* out) const;

  const int first;  // the first expert whose weights this process holds
  const std::vector<WeightView> ups, downs;
  const Routing routing;
  const std::vector<float> bias;  // added to scores to choose experts, but not to weight them
  std::vector<std::atomic<uint64_t>> routed;
};

}  // namespace kvrelay
