// The product of one row with quantised weights. It is bound by memory bandwidth, so the codes go
// straight from memory to the multiplier.
#pragma once

#include "spans.h"

namespace kvrelay {
namespace {

constexpr int kStreams = 4;  // panels read at once, since fewer keep too few requests in flight

INLINE void prefetch_ahead(const uint8_t* at, int bytes) {
  for (int line = 0; line < bytes; line += 64) __builtin_prefetch(at + kPrefetchLead + line, 0, 2);
}

// The `panels` must be of one format.
template <class Codes, class Dot>
__attribute__((noinline)) void multiply_row(const LinearArgs& args, const int* panels, Vec* totals) {
  constexpr int kSpans = 8 / Dot::kSpanQuads;
  const Format& format = *args.weight.sides[panels[0] % 2].format;
  const auto* x = static_cast<const InputGroup<Dot>*>(args.inputs[panels[0] % 2]);
  const bool has_offset = format.offset != Offset::kNone;
  const uint8_t* at[kStreams];
  Factors factors[kStreams];
  for (int c = 0; c < kStreams; ++c) {
    at[c] = args.weight.sides[panels[c] % 2].panel(panels[c]);
    totals[c] = broadcast(0);
  }
  for (int left = args.weight.groups(); left > 0; left -= kStripGroups) {
    UNROLL for (int c = 0; c < kStreams; ++c) {
      prefetch_ahead(at[c], format.header_bytes);
      factors[c].read(format, at[c]);
      at[c] += format.header_bytes;
    }
    for (int group = 0; group < smaller(left, kStripGroups); ++group, ++x) {
      // Two panels at a time share the inputs, and leave registers for unpacking.
      UNROLL for (int c = 0; c < kStreams; c += 2) {
        const uint8_t* const codes[] = {at[c], at[c + 1]};
        UNROLL for (int i = 0; i < 2; ++i) prefetch_ahead(codes[i], Codes::kBytes), at[c + i] += Codes::kBytes;
        const auto weights = [&](int column, int word) __attribute__((always_inline)) {
          const int within = word % Dot::kWords;
          return Dot::widen(Codes::read(format, codes[column], word / Dot::kWords, within), within);
        };
        UNROLL for (int span = 0; span < kSpans; ++span) {
          add_span<Dot, false, 1, 2>(x, weights, span, factors + c, group * kSpans + span, has_offset,
                                     [&](int column, int) { return totals + c + column; });
        }
      }
    }
  }
}

void linear_quantized_row(const LinearArgs& args, int first, int second) {
  fetch_outputs(args, 0, 1, first, 2), fetch_outputs(args, 0, 1, second, 2);
  Vec totals[2 * kStreams];
  const auto multiply = [&](const int (&panels)[kStreams], Vec* out) {
    with_kernel(*args.weight.sides[panels[0] % 2].format, [&](auto codes, auto dot) {
      multiply_row<decltype(codes), decltype(dot)>(args, panels, out);
    });
  };
  if (args.weight.sides_are_alike()) {
    multiply({first, first + 1, second, second + 1}, totals);
  } else {
    // This is rare, so each side fills the streams by repeating its panels.
    multiply({first, first, second, second}, totals);
    multiply({first + 1, first + 1, second + 1, second + 1}, totals + kStreams);
    totals[1] = totals[kStreams + 1], totals[3] = totals[kStreams + 3];
  }
  alignas(64) float tile[2 * kTileStep];
  for (int pair = 0; pair < (first == second ? 1 : 2); ++pair) {
    store(tile, totals[2 * pair]), store(tile + kTileStep, totals[2 * pair + 1]);
    finish_tile(args, tile, 0, 1, pair ? second : first, 2);
  }
}

}  // namespace
}  // namespace kvrelay
