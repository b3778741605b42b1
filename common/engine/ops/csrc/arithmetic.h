// Rounding, exp and sums, built from operations that IEEE 754 defines exactly.
#pragma once

#include "vec.h"

namespace kvrelay {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr float kRoundingShift = 12582912.0f;  // 1.5 * 2^23: adding it rounds to an integer
constexpr uint32_t kRoundingShiftBits = 0x4b400000;
// A bf16 value below 2^kMinExponent becomes zero. No product or sum of larger values can be
// subnormal, and subnormals are where processors disagree. Weights are packed with the same rule.
constexpr int kMinExponent = -56;
constexpr int kMinFloat32Exponent = kMinExponent + 16;  // float32 has 16 more mantissa bits

INLINE int smaller(int a, int b) { return a < b ? a : b; }

INLINE Vec zero_below(int exponent, Vec x) {
  const Vec tiny = broadcast_word((127 + exponent) << 23);
  return where_less(x & broadcast_word(0x7fffffff), tiny, broadcast(0), x);
}

// Rounds to the nearest bf16 value, with ties to even.
INLINE Vec round_bf16(Vec x) {
  const Vec odd = shift_right(x, 16) & broadcast_word(1);
  return zero_below(kMinExponent, high_half(add_words(add_words(x, broadcast_word(0x7fff)), odd)));
}

INLINE Vec round_for(OperandView operand, Vec x) {
  return operand.float32 ? zero_below(kMinFloat32Exponent, x) : round_bf16(x);
}

// Takes the first `count` lanes from `yes`, and the others from `no`.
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

// e^x, within 2 ulp. `x` is clamped to [-86, 87].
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

// 2^x for x <= 0, rounded to bf16. A cubic is enough: its error of 1e-4 is far below bf16's.
INLINE Vec exp2_bf16(Vec x) {
  x = max(broadcast(kMinExponent), x);
  const Vec shifted = x + broadcast(kRoundingShift);
  const Vec r = x - (shifted - broadcast(kRoundingShift));
  Vec cubic = fma(broadcast(0.0550089f), r, broadcast(0.2422110f));
  cubic = fma(fma(cubic, r, broadcast(0.6932829f)), r, broadcast(1.0f));
  return high_half(add_words(add_words(cubic, shift_left(shifted, 23)), broadcast_word(0x8000)));
}

INLINE Vec sigmoid(Vec x) { return broadcast(1.0f) / (broadcast(1.0f) + exp(broadcast(0) - x)); }

INLINE Vec silu(Vec x) { return x / (broadcast(1.0f) + exp(broadcast(0) - x)); }

// GELU's tanh approximation, computed as x * sigmoid(2u), which equals x * (1 + tanh(u)) / 2.
INLINE Vec gelu(Vec x) {
  const Vec minus_2u = x * fma(x * x, broadcast(-0.0713548163f), broadcast(-1.59576912f));
  return x / (broadcast(1.0f) + exp(minus_2u));
}

// Exact GELU: x times the normal distribution's CDF. That distribution's tail comes from formula
// 26.2.17 of Abramowitz and Stegun, which is within 7.5e-8.
INLINE Vec gelu_erf(Vec x) {
  // The tail is negligible beyond 8, and further out it would become subnormal.
  const Vec size = min(broadcast(8.0f), x & broadcast_word(0x7fffffff));
  const Vec t = broadcast(1.0f) / fma(size, broadcast(0.2316419f), broadcast(1.0f));
  constexpr float kSeries[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
  Vec series = broadcast(1.330274429f);
  UNROLL for (float coefficient : kSeries) series = fma(series, t, broadcast(coefficient));
  const Vec density = exp(size * size * broadcast(-0.5f)) * broadcast(0.398942280f);
  return max(broadcast(0), x) - size * (density * (series * t));
}

}  // namespace
}  // namespace kvrelay
