// The arithmetic of a quantised product, which every kernel shares.
//
// An output is a sum over spans, in rising order. A span's dot product is an exact integer. It is
// multiplied by the weights' scale, and then added by one FMA with the inputs' scale. A format with
// offsets adds a second. So the bits do not depend on the rows, the tiles or the instruction set.
#pragma once

#include "quantized_inputs.h"

namespace kvrelay {
namespace {

// Prefetches run this many bytes ahead of the weights that are needed next, to hide memory's latency.
constexpr int kPrefetchLead = 3072;

// Adds the products of one chain of a group's words to `sums`, which it also starts.
// `weights(column, word)` gives the group's weights as Dot takes them.
template <class Dot, bool FromZero, int Rows, int Width, class Weights>
INLINE void sum_chain(const InputGroup<Dot>* x, Weights weights, int chain, Vec (&sums)[Rows][Width]) {
  constexpr int kWords = Dot::kChainQuads * Dot::kWords;
  _Pragma("GCC unroll 32") for (int word = 0; word < kWords; ++word) {
    Vec weight[Width];
    UNROLL for (int c = 0; c < Width; ++c) weight[c] = weights(c, chain * kWords + word);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec input = broadcast_word(x[r].words[chain * kWords + word]);
      UNROLL for (int c = 0; c < Width; ++c) {
        if (word == 0) sums[r][c] = broadcast_word(x[r].start(chain));
        if constexpr (FromZero && Dot::kCanSkipStart) {
          if (word == 0) {
            sums[r][c] = Dot::multiply(weight[c], input);
            continue;
          }
        }
        Dot::add(weight[c], input, sums[r][c]);
      }
    }
  }
}

// Adds one span of a group to each of `totals(column, row)`. `factor` is the span's number in its
// strip. `FromZero` says that the format's zero is known to be 0.
template <class Dot, bool FromZero, int Rows, int Width, class Weights, class Totals>
INLINE void add_span(const InputGroup<Dot>* x, Weights weights, int span, const Factors* factors,
                     int factor, bool has_offset, Totals totals) {
  constexpr bool kFloats = std::is_same_v<Dot, FloatDot>;
  constexpr int kChains = Dot::kSpanQuads / Dot::kChainQuads;
  Vec dots[Rows][Width];
  UNROLL for (int chain = 0; chain < kChains; ++chain) {
    Vec sums[Rows][Width];
    sum_chain<Dot, FromZero>(x, weights, span * kChains + chain, sums);
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < Width; ++c) {
        dots[r][c] = chain ? add_words(dots[r][c], Dot::total(sums[r][c])) : Dot::total(sums[r][c]);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int c = 0; c < Width; ++c) {
      const Vec scale = load(factors[c].scale[factor]);
      Vec total = load(totals(c, r));
      if constexpr (kFloats) {
        total = fma(dots[r][c], scale, total);
      } else {
        total = fma(to_floats(dots[r][c]) * scale, broadcast(x[r].scale), total);
        if (has_offset) total = fma(load(factors[c].offset[factor]), broadcast(x[r].sums[span]), total);
      }
      store(totals(c, r), total);
    }
  }
}

}  // namespace
}  // namespace kvrelay
