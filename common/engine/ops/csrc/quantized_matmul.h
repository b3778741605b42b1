// The product of several rows with quantised weights. Each strip is unpacked once, into the L1
// cache, and then multiplied by every tile of rows.
#pragma once

#include "spans.h"

namespace kvrelay {
namespace {

// A strip's weights as Dot takes them.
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

// With each group, it also prefetches `lines` of each panel from `next`, so that memory is never idle.
template <class Dot, bool HasOffset, int Rows, int Width = kQuantizedWidth>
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
      add_span<Dot, HasOffset, Rows, Width>(x, weights, span, factors, group * kSpans + span, HasOffset,
                                 [&](int c, int r) { return tile + c * kTileStep + r * kLanes; });
    }
  }
  UNROLL for (int c = 0; c < Width; ++c) next[c] = fetched[c];
}

// A short tile is rounded up to an even number of rows, which halves the kernels to compile.
template <class Dot, int Rows = kTileRows>
INLINE auto strip_kernel(int rows, bool has_offset) {
  if constexpr (Rows > 2) {
    if (rows <= Rows - 2) return strip_kernel<Dot, Rows - 2>(rows, has_offset);
  }
  constexpr bool kMayHaveOffset = !std::is_same_v<Dot, FloatDot>;
  return has_offset ? multiply_strip<Dot, kMayHaveOffset, Rows> : multiply_strip<Dot, false, Rows>;
}

// Multiplies a band of rows by one panel, or by a pair of one format. `tiles` has two columns for
// each tile of rows.
template <class Dot>
void multiply_band(const LinearArgs& args, int row, int rows, int panel, int panels,
                   void (*unpack)(const Format&, const uint8_t*, int, Factors&, Unpacked<Dot>&),
                   float* tiles) {
  const Side* sides = args.weight.sides + panel % 2;
  const Format& format = *sides->format;
  const auto* x = static_cast<const InputGroup<Dot>*>(args.inputs[panel % 2]) + row * kStripGroups;
  const int strip_bytes = format.header_bytes + kStripGroups * format.bits * 64;
  const int count = (rows + kTileRows - 1) / kTileRows;
  const int lines = (strip_bytes + 64 * kStripGroups * count - 1) / (64 * kStripGroups * count);
  const bool has_offset = format.offset != Offset::kNone;
  const auto whole = strip_kernel<Dot>(kTileRows, has_offset);
  const auto last = strip_kernel<Dot>(rows - (count - 1) * kTileRows, has_offset);
  Unpacked<Dot> unpacked[kQuantizedWidth];
  Factors factors[kQuantizedWidth];
  for (int first = 0; first < args.weight.groups(); first += kStripGroups) {
    const int groups = smaller(kStripGroups, args.weight.groups() - first);
    for (int column = 0; column < panels; column += kQuantizedWidth) {
      const uint8_t* next[kQuantizedWidth];
      for (int c = 0; c < kQuantizedWidth; ++c) {
        const Side& side = sides[smaller(column + c, panels - 1)];
        const uint8_t* strip = side.panel(panel) + first / kStripGroups * strip_bytes;
        unpack(format, strip, groups, factors[c], unpacked[c]);
        next[c] = strip + format.header_bytes + groups * format.bits * 64 + kPrefetchLead;
      }
      const uint8_t* const end = next[0] + strip_bytes;
      for (int tile = 0; tile < count; ++tile) {
        const auto multiply = tile + 1 < count ? whole : last;
        multiply(x + tile * kTileRows * kStripGroups, groups, unpacked, factors, next,
                 next[0] < end ? lines : 0, tiles + (2 * tile + column) * kTileStep);
      }
    }
    x += padded_rows(args.rows) * kStripGroups;
  }
}

void multiply_panels(const LinearArgs& args, int row, int rows, int panel, int panels, float* tiles) {
  std::memset(tiles, 0, sizeof(float) * 2 * kTileStep * ((rows + kTileRows - 1) / kTileRows));
  with_kernel(*args.weight.sides[panel % 2].format, [&](auto codes, auto dot) {
    using Dot = decltype(dot);
    multiply_band<Dot>(args, row, rows, panel, panels, unpack<decltype(codes), Dot>, tiles);
  });
}

template <auto MultiplyPanels>
void linear_quantized(const LinearArgs& args, int row, int end_row, int panel) {
  alignas(64) float tiles[kMostBandRows * 2 * kLanes], odd_tiles[kMostBandRows * 2 * kLanes];
  const int rows = end_row - row;
  const bool alike = args.weight.sides_are_alike();
  MultiplyPanels(args, row, rows, panel, alike ? 2 : 1, tiles);
  if (!alike) MultiplyPanels(args, row, rows, panel + 1, 1, odd_tiles);
  for (int done = 0; done < rows; done += kTileRows) {
    float* tile = tiles + 2 * done * kLanes;
    if (!alike) std::memcpy(tile + kTileStep, odd_tiles + 2 * done * kLanes, sizeof(float) * kTileStep);
    const int ahead = done + 2 * kTileRows;
    fetch_outputs(args, row + ahead, smaller(kTileRows, rows - ahead), panel, 2);
    finish_tile(args, tile, row + done, smaller(kTileRows, rows - done), panel, 2);
  }
}

}  // namespace
}  // namespace kvrelay
