// The product of a few rows with compressed weights. Its bits equal those from uncompressed
// weights.
#pragma once

#include "matmul.h"

namespace kvrelay {
namespace {

static_assert(kCompressedRows <= kTileRows, "the rows must be those of one tile");

INLINE Vec in_both_halves(Vec words, uint32_t mask) { return words & broadcast_word(mask * 0x10001); }

// Decompresses vector `pair` of a square's eight. CompressedView describes the encoding.
INLINE Vec expand(const uint32_t* codes, Vec base, int pair) {
  if (pair < 6) return add_words(in_both_halves(load(codes + pair * kLanes), 0x87ff), base);
  const uint32_t* three = codes + (pair - 6) * 3 * kLanes;
  const Vec third = load(three + 2 * kLanes);
  const Vec word = in_both_halves(shift_right(load(three), 4), 0x0780) |
                   in_both_halves(shift_right(load(three + kLanes), 8), 0x0078) |
                   in_both_halves(shift_right(third, 11), 0x0007) |
                   in_both_halves(shift_left(third, 1), 0x8000);
  return add_words(word, base);
}

// Returns the bf16 form of a square whose header has its top bit set: the square is either kept
// whole, or has one value that did not fit its 12 bits.
INLINE const uint32_t* expand_unusual(const CompressedView& weight, const uint32_t* codes,
                                      uint32_t header, uint32_t* square) {
  const uint32_t base = header >> 23 & 0xff;
  if (base == kKeptWhole) return weight.whole + size_t{header & 0x7fffff} * kSquareWords;
  UNROLL for (int pair = 0; pair < 8; ++pair) {
    store(square + pair * kLanes, expand(codes, broadcast_word(base * 0x800080), pair));
  }
  const uint32_t index = header >> 15 & 0xff, shift = index % 2 * 16;
  square[index / 2] = (square[index / 2] & ~(0x7fffu << shift)) | (header & 0x7fff) << shift;
  return square;
}

template <int Rows>
INLINE void add_rows(const float* x, Vec pairs, Vec (&sum)[Rows]) {
  const Vec high = high_half(pairs), low = low_half(pairs);
  UNROLL for (int r = 0; r < Rows; ++r) accumulate(broadcast(x[r * kLanes + 1]), high, sum[r]);
  UNROLL for (int r = 0; r < Rows; ++r) accumulate(broadcast(x[r * kLanes]), low, sum[r]);
}

template <int Rows>
INLINE void add_rows(const uint16_t* x, Vec pairs, Vec (&sum)[Rows]) {
  UNROLL for (int r = 0; r < Rows; ++r) {
    uint32_t inputs;
    std::memcpy(&inputs, x + r * kLanes, sizeof inputs);
    sum[r] = dot_pairs(pairs, broadcast_word(inputs), sum[r]);
  }
}

template <int Rows, int Width>
__attribute__((noinline)) void multiply_compressed(const Element* x, const WeightView& weight,
                                                   int panel, float* out) {
  constexpr int kLeadSteps = 4;
  const int steps = weight.steps;
  const ptrdiff_t stride = static_cast<ptrdiff_t>(steps) * kCodeWords;
  const uint32_t* codes = weight.compressed.codes + panel * stride;
  const uint32_t* headers = weight.compressed.headers + static_cast<size_t>(panel) * steps;
  alignas(64) uint32_t scratch[kSquareWords];
  Vec sum[Width][Rows];
  UNROLL for (int c = 0; c < Width; ++c) {
    UNROLL for (int r = 0; r < Rows; ++r) sum[c][r] = broadcast(0);
  }
  for (int step = 0; step < steps; ++step, x += kTileStep, codes += kCodeWords) {
    // Near the end of a panel, prefetching moves on to the next group of panels.
    const ptrdiff_t ahead =
        kLeadSteps * kCodeWords + (step >= steps - kLeadSteps ? (Width - 1) * stride : 0);
    __builtin_prefetch(headers + Width * (steps + step), 0, 2);
    UNROLL for (int c = 0; c < Width; ++c) {
      const uint32_t* square_codes = codes + c * stride;
      UNROLL for (int line = 0; line < 6; ++line) {
        __builtin_prefetch(square_codes + ahead + line * kLanes, 0, 2);
      }
      // Without this barrier the compiler loads the inputs once for all columns, and spills the
      // sums.
      asm volatile("" ::: "memory");
      const uint32_t header = headers[c * steps + step];
      if (__builtin_expect(header >> 31, 0)) {
        const uint32_t* square = expand_unusual(weight.compressed, square_codes, header, scratch);
        for (int pair = 0; pair < 8; ++pair) {
          add_rows(x + 2 * pair, load(square + pair * kLanes), sum[c]);
        }
        continue;
      }
      const Vec base = broadcast_word(header);
      UNROLL for (int pair = 0; pair < 8; ++pair) {
        add_rows(x + 2 * pair, expand(square_codes, base, pair), sum[c]);
      }
    }
  }
  UNROLL for (int c = 0; c < Width; ++c) {
    UNROLL for (int r = 0; r < Rows; ++r) store(out + c * kTileStep + r * kLanes, sum[c][r]);
  }
}

template <int Rows = kCompressedRows>
void linear_compressed(const LinearArgs& args, int rows, int panel, int end_panel) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return linear_compressed<Rows - 1>(args, rows, panel, end_panel);
  }
  if constexpr (Rows > 0) {
    constexpr int kWide = Rows * kRegisters <= 4 && kRegisters == 1 ? 6 : 2;
    alignas(64) float tile[kWide * kTileStep];
    const Element* x = operand_at(args.x, 0, 0);
    for (int width; panel < end_panel; panel += width) {
      width = end_panel - panel >= kWide ? kWide : 2;
      fetch_outputs(args, 0, rows, panel, width);
      if (width == kWide) {
        multiply_compressed<Rows, kWide>(x, args.weight, panel, tile);
      } else {
        multiply_compressed<Rows, 2>(x, args.weight, panel, tile);
      }
      finish_tile(args, tile, 0, rows, panel, width);
    }
  }
}

}  // namespace
}  // namespace kvrelay
