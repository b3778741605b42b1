// Rounds inputs as quantized_inputs.h does, but eight rows at once, and into AMX's tiles.
#pragma once

#include "quantized_inputs.h"

namespace kvrelay {
namespace {

constexpr int kAmxRows = 2 * kTileRows;

// One group of sixteen rows. A product's are laid out [strip][sixteen rows][group in strip].
struct alignas(64) InputTile {
  int8_t codes[kAmxRows][kGroup];
  float scales[kAmxRows];
  float sums[2][kAmxRows];  // for each span, if the weights have offsets
};

INLINE int amx_tiles(int rows) { return (rows + kAmxRows - 1) / kAmxRows; }

// Reduces each row's lanes to one, which ends in the lane of that row's number.
template <class Combine>
INLINE Words reduce_rows(const Words (&rows)[kTileRows], Combine combine) {
  const auto fold = [&](Words a, Words b) __attribute__((always_inline)) {
    constexpr Words kEven = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    const auto pick = [&](Words lanes) {
      return (Words)_mm512_permutex2var_epi32((Register)a, (Register)lanes, (Register)b);
    };
    return combine(pick(kEven), pick(kEven + 1));
  };
  const Words pairs = fold(fold(fold(rows[0], rows[1]), fold(rows[2], rows[3])),
                           fold(fold(rows[4], rows[5]), fold(rows[6], rows[7])));
  return fold(pairs, pairs);
}

INLINE void store_rows(float* to, Floats rows) { std::memcpy(to, &rows, sizeof(float) * kTileRows); }

INLINE void round_rows(const Vec (&halves)[kTileRows][2], const Format& format, int first, InputTile& out) {
  const auto larger = [](Words a, Words b) { return a > b ? a : b; };
  Words sizes[kTileRows], codes[2][kTileRows];
  UNROLL for (int r = 0; r < kTileRows; ++r) {
    sizes[r] = larger((Words)halves[r][0].part[0] & 0x7fffffff, (Words)halves[r][1].part[0] & 0x7fffffff);
  }
  const Floats size = (Floats)larger(reduce_rows(sizes, larger), kLeastSizeBits + Words{});
  const Floats scale = size / 127;
  float gains[kTileRows];
  store_rows(gains, 127 / size), store_rows(out.scales + first, scale);
  UNROLL for (int r = 0; r < kTileRows; ++r) {
    UNROLL for (int half = 0; half < 2; ++half) {
      codes[half][r] = (Words)round_to_ints(halves[r][half], gains[r]).part[0];
      _mm_store_si128((__m128i*)out.codes[first + r] + half, _mm512_cvtepi32_epi8((Register)codes[half][r]));
    }
  }
  if (format.offset == Offset::kNone) return;
  const auto store_sums = [&](int span) __attribute__((always_inline)) {
    const Words sums = reduce_rows(codes[span], [](Words a, Words b) { return a + b; });
    store_rows(out.sums[span] + first, __builtin_convertvector((Ints)sums, Floats) * scale);
  };
  if (format.span == kGroup) {
    UNROLL for (int r = 0; r < kTileRows; ++r) codes[0][r] += codes[1][r];
  } else {
    store_sums(1);
  }
  store_sums(0);
}

// Prepares the operand's tile that begins at `row`.
void prepare_tile(const LinearArgs& args, int side_index, int row) {
  const Side& side = args.weight.sides[side_index];
  auto* tiles = static_cast<InputTile*>(args.inputs[side_index]) + row / kAmxRows * kStripGroups;
  const int first = row % kAmxRows;
  const Element* x = operand_at(args.x, row, 0);
  for (int group = 0; group < args.weight.groups(); ++group) {
    Vec halves[kTileRows][2];
    UNROLL for (int r = 0; r < kTileRows; ++r) load_group(x + r * kLanes, args.weight.steps, side.order, group, halves[r]);
    const int within = group % kStripGroups;
    InputTile& out = tiles[(group - within) * amx_tiles(args.rows) + within];
    // What was left in rows that do not exist might be subnormal, which is slow to multiply.
    if (first == 0 && row + kTileRows >= args.rows) out = {};
    round_rows(halves, *side.format, first, out);
  }
}

}  // namespace
}  // namespace kvrelay
