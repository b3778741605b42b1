// Kernels that make each value of a row from that value and one other.
#pragma once

#include "arithmetic.h"

namespace kvrelay {
namespace {

// Loads `count` floats, or 16 if there are more, and zeroes the other lanes.
INLINE Vec load_first(const float* from, int count) {
  return count >= kLanes ? load(from) : first_lanes(count, load(from), broadcast(0));
}

// Stores `count` lanes, or 16 if there are more. What follows them may be another thread's.
INLINE void store_first(float* to, Vec values, int count) {
  if (count >= kLanes) return store(to, values);
  float lanes[kLanes];
  store(lanes, values);
  std::memcpy(to, lanes, sizeof(float) * count);
}

// cap * tanh(x / cap)
INLINE Vec soft_cap(Vec x, Vec cap) {
  return cap - (cap + cap) / (exp((x + x) / cap) + broadcast(1.0f));
}

void combine(Combine how, float* x, const float* y, bool y_is_scalar, int count) {
  const auto apply = [&](auto function) {
    for (int i = 0; i < count; i += kLanes) {
      store_first(x + i, function(load(x + i), y_is_scalar ? broadcast(*y) : load(y + i)), count - i);
    }
  };
  switch (how) {
    case Combine::kCopy: return apply([](Vec, Vec b) { return b; });
    case Combine::kAdd: return apply([](Vec a, Vec b) { return a + b; });
    case Combine::kTimes: return apply([](Vec a, Vec b) { return a * b; });
    case Combine::kTimesSigmoid: return apply([](Vec a, Vec b) { return a * sigmoid(b); });
    case Combine::kTimesSilu: return apply([](Vec a, Vec b) { return a * silu(b); });
    case Combine::kTimesGelu: return apply([](Vec a, Vec b) { return a * gelu(b); });
    case Combine::kSoftCap: return apply([](Vec a, Vec b) { return soft_cap(a, b); });
  }
}

}  // namespace
}  // namespace kvrelay
