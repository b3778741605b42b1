// int8 keys and values. An int8 square is laid out as a bf16 one, at half the size. Each token's
// key and value have a scale each.
#pragma once

#include "arithmetic.h"

namespace kvrelay {
namespace {

// Writes a head's int8 `codes` and returns their scale, or NaN if the head is not finite. The scale
// is a bf16 value, rounded up so that no code passes 127.
INLINE float quantize(const float* head, int dim, int steps, int8_t* codes) {
  Vec largest = broadcast(0), nan_check = broadcast(0);
  for (int s = 0; s < steps; ++s) {
    const Vec values = first_lanes(dim - s * kLanes, load(head + s * kLanes), broadcast(0));
    largest = max(values & broadcast_word(0x7fffffff), largest);
    nan_check = nan_check + (values - values);  // 0, or NaN
  }
  const Vec least = broadcast_word((127 + kMinExponent) << 23);
  const Vec exact = max(least, broadcast(max_lane(largest) / 127));
  const Vec scale = high_half(add_words(exact, broadcast_word(0xffff)));
  for (int s = 0; s < steps; ++s) {
    const Vec values = first_lanes(dim - s * kLanes, load(head + s * kLanes), broadcast(0));
    uint32_t words[kLanes];
    store(words, values / scale + broadcast(kRoundingShift));
    for (int i = 0; i < kLanes; ++i) codes[s * kLanes + i] = static_cast<int8_t>(words[i]);
  }
  return sum_lanes(nan_check) == 0 ? max_lane(scale) : __builtin_nanf("");
}

INLINE void store_quantized(const float* key, const float* value, PagesView pages, int page,
                            int head, int slot) {
  int8_t codes[kMaxHeadDim];
  int8_t* keys = reinterpret_cast<int8_t*>(pages.keys(page, head));
  int8_t* values = reinterpret_cast<int8_t*>(pages.values(page, head));
  float* scales = pages.scales(page, head);
  scales[slot] = quantize(key, pages.head_dim, pages.steps, codes);
  for (int d = 0; d < pages.steps * kLanes; ++d) keys[key_index(slot, d)] = codes[d];
  scales[kLanes + slot] = quantize(value, pages.head_dim, pages.steps, codes);
  for (int d = 0; d < pages.steps * kLanes; ++d) values[value_index(slot, d)] = codes[d];
}

// Converts int8 squares to bf16 ones, which hold every code exactly, and prefetches `next`.
INLINE void expand_codes(const uint32_t* codes, int squares, const uint32_t* next, uint32_t* out) {
  for (int vector = 0; vector < squares * 8; ++vector) {
    if (vector % 2 == 0) __builtin_prefetch(next + vector * kLanes / 2, 0, 2);
    const Vec pairs = load_halves(codes + vector * kLanes / 2);
    const Vec low = top_byte_as_float(shift_left(pairs, 24));
    store(out + vector * kLanes, top_byte_as_float(shift_left(pairs, 16)) | shift_right(low, 16));
  }
}

}  // namespace
}  // namespace kvrelay
