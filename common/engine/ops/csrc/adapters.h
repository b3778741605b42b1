// LoRA adapters, and which of a step's rows each of them has.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kernels.h"

namespace kvrelay {

// A part of `up` that is not zero. Its weight's first `panels` are every `stride`-th of the product.
struct UpBlock {
  WeightView weight;
  int first_step, first_panel, panels, stride;
};

// An adapter adds `up * (down * x)` to a product.
struct Term {
  WeightView down;
  std::vector<UpBlock> ups;
  int rank_steps = 0;  // the panels of `down` that `ups` read, which leaves out its padding
  int end_panel = 0;   // of the product's that it adds to
};

struct Adapter {
  std::vector<std::optional<Term>> terms;  // by site
};

struct AdapterBatch {
  // Each adapter appears once, with all its rows.
  std::vector<std::pair<const Adapter*, std::vector<int>>> groups;
};

}  // namespace kvrelay
