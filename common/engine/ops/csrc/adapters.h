// LoRA adapters, and which of a step's rows each of them has.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kernels.h"

namespace kvrelay {

// An adapter adds `up * (down * x)` to a product.
struct Term {
  WeightView down, up;
};

struct Adapter {
  std::vector<std::optional<Term>> terms;  // by site
};

struct AdapterBatch {
  // Each adapter appears once, with all its rows.
  std::vector<std::pair<const Adapter*, std::vector<int>>> groups;
};

}  // namespace kvrelay
