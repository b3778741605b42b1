// Rounding, exp and sums, built from operations that IEEE 754 defines exactly.
#pragma once

#include "vec.h"

namespace kvrelay {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr float kRoundingShift = 12582912.0f;  // 1.5 * 2^23: adding it rounds to an integer
// Smaller bf16 values become zero. No product or sum of the rest can be subnormal, which is
// where processors disagree. Weights are packed with the same rule.
constexpr int kMinExponent = -56;
constexpr int kMinFloat32Exponent = kMinExponent + 16;  // for inputs with 16 more bits

INLINE int smaller(int a, int b) { return a < b ? a : b; }

INLINE Vec zero_below(int exponent, Vec x) {
  const Vec tiny = broadcast_word((127 + exponent) << 23);
  return where_less(x & broadcast_word(0x7fffffff), tiny, broadcast(0), x);
}

// To nearest, ties to even.
INLINE Vec round_bf16(Vec x) {
  const Vec odd = shift_right(x, 16) & broadcast_word(1);
  return zero_below(kMinExponent, high_half(add_words(add_words(x, broadcast_word(0x7fff)), odd)));
}

INLINE Vec round_for(OperandView operand, Vec x) {
  return operand.float32 ? zero_below(kMinFloat32Exponent, x) : round_bf16(x);
}

INLINE Vec first_lanes(int count, Vec yes, Vec no) {
  static constexpr int32_t kIndex[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return where_less(load(kIndex), broadcast_word(count), yes, no);
}

INLINE float sum_lanes(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[4];
  store(quads, v);
  const Quad sum = (quads[0] + quads[2]) + (quads[1] + quads[3]);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Within 2 ulp on [-86, 87], and clamped to that range.
INLINE Vec exp(Vec x) {
  x = min(broadcast(87.0f), max(broadcast(-86.0f), x));
  const Vec shifted = fma(x, broadcast(kLog2E), broadcast(kRoundingShift));
  const Vec whole = shifted - broadcast(kRoundingShift);
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Vec r = fma(whole, broadcast(-1.42860677e-6f), fma(whole, broadcast(-0.693145752f), x));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Vec series = broadcast(1.0f / 5040);
  UNROLL for (float coefficient : kTaylor) series = fma(series, r, broadcast(coefficient));
  return series * shift_left(add_words(shifted, broadcast_word(127)), 23);
}

// 2^x for x <= 0, as a bf16 value. A cubic is within 1e-4, far inside that rounding.
INLINE Vec exp2_bf16(Vec x) {
  x = max(broadcast(kMinExponent), x);
  const Vec shifted = x + broadcast(kRoundingShift);
  const Vec r = x - (shifted - broadcast(kRoundingShift));
  Vec cubic = fma(broadcast(0.0550089f), r, broadcast(0.2422110f));
  cubic = fma(fma(cubic, r, broadcast(0.6932829f)), r, broadcast(1.0f));
  return high_half(add_words(add_words(cubic, shift_left(shifted, 23)), broadcast_word(0x8000)));
}

INLINE Vec silu(Vec x) { return x / (broadcast(1.0f) + exp(broadcast(0) - x)); }

// The tanh form: x * (1 + tanh(u)) / 2 is x * sigmoid(2u).
INLINE Vec gelu(Vec x) {
  const Vec minus_2u = x * fma(x * x, broadcast(-0.0713548163f), broadcast(-1.59576912f));
  return x / (broadcast(1.0f) + exp(minus_2u));
}

}  // namespace
}  // namespace kvrelay
