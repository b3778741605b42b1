// Kernels of the layers that carry a state from token to token.
//
// They take one token at a time, in a prompt too. The chunked form that GPUs use would give other
// bits for other chunk boundaries.
#pragma once

#include "pointwise.h"

namespace kvrelay {
namespace {

// log(1 + e^x). The logarithm is 2 atanh(s), whose series is short since s is at most a third.
INLINE Vec softplus(Vec x) {
  const Vec small = exp(max(broadcast(-30.0f), x | broadcast_word(0x80000000u)));
  const Vec s = small / (small + broadcast(2.0f)), square = s * s;
  Vec series = broadcast(2.0f / 15);
  UNROLL for (int power = 13; power > 0; power -= 2) series = fma(series, square, broadcast(2.0f / power));
  return fma(series, s, max(broadcast(0), x));
}

void convolve(const ConvolutionArgs& args, const Legs& legs, int first, int end) {
  const int earlier = args.taps - 1, stride = args.state_stride();
  alignas(64) float history[kMostTaps - 1][kChannelsPerTask];
  for (const Leg& leg : legs) {
    for (int tap = 0; tap < earlier; ++tap) {
      for (int c = first; c < end; c += kLanes) {
        const Vec kept = leg.from < 0 ? broadcast(0) : load(args.states.state(leg.from) + tap * stride + c);
        store(history[tap] + c - first, kept);
      }
    }
    for (int row = leg.row; row < leg.row + leg.tokens; ++row) {
      float* x = args.x.row(row) + args.first_column;
      for (int c = first; c < end; c += kLanes) {
        if (row + 2 < leg.row + leg.tokens) __builtin_prefetch(x + 2 * args.x.stride + c, 1);
        Vec sum = load(args.weights.row(args.taps) + c), later = load_first(x + c, end - c);
        sum = fma(later, load(args.weights.row(earlier) + c), sum);
        for (int tap = earlier - 1; tap >= 0; --tap) {
          const Vec before = load(history[tap] + c - first);
          store(history[tap] + c - first, later);
          sum = fma(later = before, load(args.weights.row(tap) + c), sum);
        }
        store_first(x + c, args.silu ? silu(sum) : sum, end - c);
      }
    }
    for (int tap = 0; tap < earlier; ++tap) {
      for (int c = first; c < end; c += kLanes) {
        store(args.states.state(leg.to) + tap * stride + c, load(history[tap] + c - first));
      }
    }
  }
}

void recurrence_gates(const RecurrenceArgs& args, int row) {
  const RecurrenceShape& shape = args.shape;
  const float* x = args.x.row(row);
  for (int h = 0; h < shape.heads; h += kLanes) {
    const Vec raw = load_first(x + shape.steps + h, shape.heads - h) + load(args.constants.row(1) + h);
    const Vec step = min(broadcast(shape.longest_step), max(broadcast(shape.shortest_step), softplus(raw)));
    const Vec decay = exp(broadcast(0) - exp(load(args.constants.row(0) + h)) * step);
    // A tiny decay becomes zero, or it would make the state subnormal, which is slow.
    store(args.decays(row) + h, zero_below(kMinFloat32Exponent, decay));
    const Vec strength = shape.is_delta() ? sigmoid(load_first(x + shape.strengths + h, shape.heads - h)) : step;
    store(args.strengths(row) + h, strength);
  }
}

// The sum of `term(k)` for k below `count`, in four interleaved chains so that the FMAs overlap.
// `term(k, sum)` adds its product to `sum`.
template <class Term>
INLINE Vec sum_in_chains(int count, Term term) {
  Vec sums[4] = {broadcast(0), broadcast(0), broadcast(0), broadcast(0)};
  int k = 0;
  for (; k + 4 <= count; k += 4) {
    UNROLL for (int chain = 0; chain < 4; ++chain) term(k + chain, sums[chain]);
  }
  for (; k < count; ++k) term(k, sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// One token's update of 16 of a head's value columns, from the state at `from` to that at `to`.
INLINE void recur_token(const RecurrenceArgs& args, int head, int column, int row, const float* from,
                        float* to) {
  const RecurrenceShape& shape = args.shape;
  const int key_first = head / (shape.heads / shape.key_heads) * shape.key_dim;
  const int place = head * shape.value_dim + column, lanes = shape.value_dim - column;
  const float *x = args.x.row(row), *query = x + shape.queries + key_first, *key = x + shape.keys + key_first;
  __builtin_prefetch(x + args.x.stride + shape.values + place);
  const Vec value = load_first(x + shape.values + place, lanes), decay = broadcast(args.decays(row)[head]);
  Vec written = value;
  if (shape.is_delta()) {  // the delta rule writes only what the state does not yet recall
    const Vec recalled = sum_in_chains(shape.key_dim, [&](int k, Vec& sum) __attribute__((always_inline)) {
      accumulate(broadcast(key[k]), load(from + k * kLanes), sum);
    });
    written = value - decay * recalled;
  }
  written = written * broadcast(args.strengths(row)[head]);
  const Vec read = sum_in_chains(shape.key_dim, [&](int k, Vec& sum) __attribute__((always_inline)) {
    const Vec state = fma(load(from + k * kLanes), decay, broadcast(key[k]) * written);
    store(to + k * kLanes, state);
    accumulate(broadcast(query[k]), state, sum);
  });
  store_first(args.out.row(row) + place, fma(value, broadcast(args.constants.row(2)[head]), read), lanes);
}

// Each 16 value columns go through many tokens in turn, so their part of the state stays in L1.
void recur(const RecurrenceArgs& args, const Legs& legs, int head) {
  constexpr int kTokensAtOnce = 64;  // few enough that their queries and keys stay in L2
  const RecurrenceShape& shape = args.shape;
  const int strip = shape.key_dim * kLanes;
  for (const Leg& leg : legs) {
    for (int first = leg.row, end = leg.row + leg.tokens; first < end; first += kTokensAtOnce) {
      size_t offset = shape.state_first + static_cast<size_t>(head) * shape.strips() * strip;
      for (int column = 0; column < shape.value_dim; column += kLanes, offset += strip) {
        float* to = args.states.state(leg.to) + offset;
        if (first == leg.row && leg.from < 0) std::memset(to, 0, sizeof(float) * strip);
        const float* from = first == leg.row && leg.from >= 0 ? args.states.state(leg.from) + offset : to;
        for (int row = first; row < smaller(end, first + kTokensAtOnce); ++row, from = to) {
          recur_token(args, head, column, row, from, to);
        }
      }
    }
  }
}

}  // namespace
}  // namespace kvrelay
