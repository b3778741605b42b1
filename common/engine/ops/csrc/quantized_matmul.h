// The product of int8 inputs with quantised weights.
//
// An output is a sum over spans, in rising order. A span's dot product is an exact integer, and it
// is added by one FMA, with the product of the weights' scale and the inputs'. A format with offsets
// adds a second. So the bits do not depend on the rows, the tiles or the instruction set.
#pragma once

#include "quantized_inputs.h"

namespace kvrelay {
namespace {

// Adds one span to `totals`, which is [column][row in tile][16]. `weights(column, word)` gives the
// group's weights, as Dot takes them.
template <class Dot, int Rows, int Width, class Weights, class Totals>
INLINE void add_span(const InputGroup<Dot>* x, Weights weights, int span, const Factors* factors,
                     int factor, bool has_offset, bool from_zero, Totals totals) {
  constexpr bool kFloats = std::is_same_v<Dot, FloatDot>;
  constexpr int kChains = Dot::kSpanQuads / Dot::kChainQuads, kWords = Dot::kChainQuads * Dot::kWords;
  Vec dots[Rows][Width];
  UNROLL for (int chain = span * kChains; chain < (span + 1) * kChains; ++chain) {
    Vec sums[Rows][Width];
    _Pragma("GCC unroll 32") for (int word = chain * kWords; word < (chain + 1) * kWords; ++word) {
      Vec weight[Width];
      UNROLL for (int c = 0; c < Width; ++c) weight[c] = weights(c, word);
      UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec input = broadcast_word(x[r].words[word]);
        UNROLL for (int c = 0; c < Width; ++c) {
          if (word == chain * kWords) {
            if constexpr (Dot::kStartsAtZero) {
              if (from_zero) {
                sums[r][c] = Dot::multiply(weight[c], input);
                continue;
              }
            }
            if constexpr (kFloats) sums[r][c] = broadcast(0);
            else sums[r][c] = broadcast_word(x[r].starts[chain]);
          }
          Dot::add(weight[c], input, sums[r][c]);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int c = 0; c < Width; ++c) {
        if constexpr (kFloats) dots[r][c] = sums[r][c];
        else if (chain == span * kChains) dots[r][c] = Dot::total(sums[r][c]);
        else dots[r][c] = add_words(dots[r][c], Dot::total(sums[r][c]));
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
        total = fma(to_floats(dots[r][c]), scale * broadcast(x[r].scale), total);
        if (has_offset) total = fma(load(factors[c].offset[factor]), broadcast(x[r].sums[span]), total);
      }
      store(totals(c, r), total);
    }
  }
}

// One row is bound by memory bandwidth, so its codes go straight from memory to the multiplier.
template <class Codes, class Dot, int Width>
__attribute__((noinline)) void multiply_row(const LinearArgs& args, int panel, float* tile) {
  constexpr int kLeadBytes = 2048, kSpans = 8 / Dot::kSpanQuads;
  const Side* sides = args.weight.sides + panel % 2;
  const Format& format = *sides->format;
  const auto* x = static_cast<const InputGroup<Dot>*>(args.inputs[panel % 2]);
  const bool has_offset = format.offset != Offset::kNone;
  const uint8_t* at[Width];
  Vec totals[Width];
  Factors factors[Width];
  UNROLL for (int c = 0; c < Width; ++c) at[c] = sides[c].panel(panel), totals[c] = broadcast(0);
  for (int left = args.weight.groups(); left > 0; left -= kStripGroups) {
    for (int c = 0; c < Width; ++c) {
      for (int line = 0; line < format.header_bytes; line += 64) __builtin_prefetch(at[c] + kLeadBytes + line, 0, 2);
      factors[c].read(format, at[c]);
      at[c] += format.header_bytes;
    }
    for (int group = 0; group < smaller(left, kStripGroups); ++group, ++x) {
      UNROLL for (int c = 0; c < Width; ++c) {
        UNROLL for (int line = 0; line < Codes::kBytes; line += 64) __builtin_prefetch(at[c] + kLeadBytes + line, 0, 2);
      }
      const auto weights = [&](int c, int word) __attribute__((always_inline)) {
        return Dot::widen(Codes::read(format, at[c], word / Dot::kWords, word % Dot::kWords), word % Dot::kWords);
      };
      UNROLL for (int span = 0; span < kSpans; ++span) {
        add_span<Dot, 1, Width>(x, weights, span, factors, group * kSpans + span, has_offset, false,
                                [&](int c, int) { return totals + c; });
      }
      UNROLL for (int c = 0; c < Width; ++c) at[c] += Codes::kBytes;
    }
  }
  UNROLL for (int c = 0; c < Width; ++c) store(tile + c * kTileStep, totals[c]);
}

// A strip's weights as Dot takes them. All of a band's rows share this work, from the L1 cache.
template <class Dot>
struct alignas(64) Unpacked {
  uint32_t words[kStripGroups][8 * Dot::kWords][kLanes];
};

template <class Codes, class Dot>
__attribute__((noinline)) void unpack(const Format& format, const uint8_t* strip, int groups,
                                      Factors& factors, Unpacked<Dot>& out) {
  factors.read(format, strip);
  strip += format.header_bytes;
  for (int group = 0; group < groups; ++group, strip += Codes::kBytes) {
    UNROLL for (int quad = 0; quad < 8; ++quad) {
      Vec words[Dot::kWords];
      UNROLL for (int w = 0; w < Dot::kWords; ++w) words[w] = Dot::widen(Codes::read(format, strip, quad, w), w);
      UNROLL for (int w = 0; w < Dot::kWords; ++w) store(out.words[group][quad * Dot::kWords + w], words[w]);
    }
  }
}

// With each group, it also prefetches `lines` of the strips that come `next`, so that memory is
// never idle.
template <class Dot, bool HasOffset, int Rows, int Width>
__attribute__((noinline)) void multiply_strip(const InputGroup<Dot>* x, int groups,
                                              const Unpacked<Dot>* unpacked, const Factors* factors,
                                              const uint8_t** next, int lines, float* tile) {
  constexpr int kSpans = 8 / Dot::kSpanQuads;
  const uint8_t* fetched[Width];
  UNROLL for (int c = 0; c < Width; ++c) fetched[c] = next[c];
  for (int group = 0; group < groups; ++group, x += kTileRows) {
    for (int line = 0; line < lines; ++line) {
      UNROLL for (int c = 0; c < Width; ++c) __builtin_prefetch(fetched[c], 0, 2), fetched[c] += 64;
    }
    const auto weights = [&](int c, int word) { return load(unpacked[c].words[group][word]); };
    UNROLL for (int span = 0; span < kSpans; ++span) {
      // This barrier keeps the totals in memory. The registers are all needed for the dot products.
      asm volatile("" ::: "memory");
      add_span<Dot, Rows, Width>(x, weights, span, factors, group * kSpans + span, HasOffset, HasOffset,
                                 [&](int c, int r) { return tile + c * kTileStep + r * kLanes; });
    }
  }
  UNROLL for (int c = 0; c < Width; ++c) next[c] = fetched[c];
}

// A short tile is rounded up to an even number of rows, which halves the kernels to compile.
template <class Dot, int Width, int Rows = kTileRows>
INLINE auto strip_kernel(int rows, bool has_offset) {
  if constexpr (Rows > 2) {
    if (rows <= Rows - 2) return strip_kernel<Dot, Width, Rows - 2>(rows, has_offset);
  }
  constexpr bool kMayHaveOffset = !std::is_same_v<Dot, FloatDot>;
  return has_offset ? multiply_strip<Dot, kMayHaveOffset, Rows, Width> : multiply_strip<Dot, false, Rows, Width>;
}

// Multiplies a band of rows by `Width` panels. `tiles` has two columns for each tile of rows.
template <class Dot, int Width>
void multiply_band(const LinearArgs& args, int row, int rows, int panel,
                   void (*unpack)(const Format&, const uint8_t*, int, Factors&, Unpacked<Dot>&), float* tiles) {
  constexpr int kAtOnce = Width < kQuantizedWidth ? Width : kQuantizedWidth;
  const Side* sides = args.weight.sides + panel % 2;
  const Format& format = *sides->format;
  const auto* x = static_cast<const InputGroup<Dot>*>(args.inputs[panel % 2]) + row * kStripGroups;
  const int strip_bytes = format.header_bytes + kStripGroups * format.bits * 64;
  const int count = (rows + kTileRows - 1) / kTileRows;
  const int lines = (strip_bytes + 64 * kStripGroups * count - 1) / (64 * kStripGroups * count);
  const auto whole = strip_kernel<Dot, kAtOnce>(kTileRows, format.offset != Offset::kNone);
  const auto last = strip_kernel<Dot, kAtOnce>(rows - (count - 1) * kTileRows, format.offset != Offset::kNone);
  Unpacked<Dot> unpacked[kAtOnce];
  Factors factors[kAtOnce];
  for (int first = 0; first < args.weight.groups(); first += kStripGroups) {
    const int groups = smaller(kStripGroups, args.weight.groups() - first);
    for (int column = 0; column < Width; column += kAtOnce) {
      const uint8_t* next[kAtOnce];
      for (int c = 0; c < kAtOnce; ++c) {
        const uint8_t* strip = sides[column + c].panel(panel) + first / kStripGroups * strip_bytes;
        unpack(format, strip, groups, factors[c], unpacked[c]);
        next[c] = strip + format.header_bytes + groups * format.bits * 64;
      }
      const uint8_t* const end = next[0] + strip_bytes;
      for (int tile = 0; tile < count; ++tile) {
        (tile + 1 < count ? whole : last)(x + tile * kTileRows * kStripGroups, groups, unpacked, factors, next,
                                          next[0] < end ? lines : 0, tiles + (2 * tile + column) * kTileStep);
      }
    }
    x += padded_rows(args.rows) * kStripGroups;
  }
}

template <int Width>
void multiply_panels(const LinearArgs& args, int row, int rows, int panel, float* tiles) {
  with_kernel(*args.weight.sides[panel % 2].format, [&](auto codes, auto dot) {
    using Codes = decltype(codes);
    using Dot = decltype(dot);
    if (args.rows == 1) return multiply_row<Codes, Dot, Width>(args, panel, tiles);
    multiply_band<Dot, Width>(args, row, rows, panel, unpack<Codes, Dot>, tiles);
  });
}

void linear_quantized(const LinearArgs& args, int row, int end_row, int panel, int end_panel) {
  alignas(64) float tiles[kMostBandRows * 2 * kLanes];
  const int rows = end_row - row;
  for (; panel < end_panel; panel += 2) {
    if (args.rows > 1) std::memset(tiles, 0, sizeof(float) * 2 * kLanes * padded_rows(rows + (rows == 1)));
    if (args.weight.sides_are_alike()) {
      multiply_panels<2>(args, row, rows, panel, tiles);
    } else {
      multiply_panels<1>(args, row, rows, panel, tiles);
      multiply_panels<1>(args, row, rows, panel + 1, tiles + kTileStep);
    }
    for (int done = 0; done < rows; done += kTileRows) {
      fetch_outputs(args, row + done + kTileRows, smaller(kTileRows, rows - done - kTileRows), panel, 2);
      finish_tile(args, tiles + 2 * done * kLanes, row + done, smaller(kTileRows, rows - done), panel, 2);
    }
  }
}

}  // namespace
}  // namespace kvrelay
