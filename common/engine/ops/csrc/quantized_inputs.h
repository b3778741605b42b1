// Rounds the inputs of a quantised product to int8, with a scale for each row's group of 32.
#pragma once

#include "codes.h"
#include "matmul.h"

namespace kvrelay {
namespace {

// One row's group, as a Dot reads it. The groups of a product's rows are laid out
// [strip][row tile][group in strip][row in tile], and a product of one row has tiles of one.
template <class Dot>
struct InputGroup {
  uint32_t words[8 * Dot::kWords];
  float scale;
  uint32_t starts[8 / Dot::kChainQuads];
  float sums[8 / Dot::kSpanQuads];  // of each span's rounded inputs, for the weights' offsets
  INLINE uint32_t start(int chain) const { return starts[chain]; }
};

template <>
struct InputGroup<FloatDot> {
  uint32_t words[kGroup];
  INLINE uint32_t start(int) const { return 0; }
};

INLINE int padded_rows(int rows) { return rows == 1 ? 1 : (rows + kTileRows - 1) / kTileRows * kTileRows; }
INLINE int padded_groups(int groups) { return (groups + kStripGroups - 1) / kStripGroups * kStripGroups; }

size_t input_bytes(const Format& format, int groups, int rows) {
  const size_t bytes = with_kernel(format, [](auto, auto dot) { return sizeof(InputGroup<decltype(dot)>); });
  return bytes * padded_rows(rows) * padded_groups(groups);
}

typedef int32_t IntQuad __attribute__((vector_size(16)));

INLINE IntQuad sum_quads(Vec v) {
  IntQuad quads[4];
  store(quads, v);
  return (quads[0] + quads[2]) + (quads[1] + quads[3]);
}

constexpr int kLeastSizeBits = (127 + kMinExponent) << 23;  // so that a group of zeros has a scale

// The largest magnitude. It is found among the bits, so that a NaN wins and reaches the product.
INLINE float largest_size(const Vec (&halves)[2]) {
  const Vec mask = broadcast_word(0x7fffffff), first = halves[0] & mask, second = halves[1] & mask;
  const auto larger = [](IntQuad a, IntQuad b) { return a > b ? a : b; };
  IntQuad quads[4];
  store(quads, where_less(first, second, second, first));
  IntQuad best = larger(larger(quads[0], quads[2]), larger(quads[1], quads[3]));
  best = larger(best, IntQuad{best[2], best[3], best[0], best[1]});
  best = larger(best, IntQuad{best[1], best[0], best[3], best[2]});
  best = larger(best, kLeastSizeBits + IntQuad{});
  float size;
  std::memcpy(&size, &best, sizeof size);
  return size;
}

INLINE Vec round_to_ints(Vec x, float gain) {
  return add_words(fma(x, broadcast(gain), broadcast(kRoundingShift)), broadcast_word(-kRoundingShiftBits));
}

template <class Dot>
INLINE void round_group(const Vec (&halves)[2], int zero, InputGroup<Dot>& out) {
  const float size = largest_size(halves);
  out.scale = size / 127;
  IntQuad by_byte[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const Vec codes = round_to_ints(halves[half], 127 / size);
    by_byte[half] = sum_quads(codes);
    store_inputs<Dot::kWords>(out.words + half * 4 * Dot::kWords, codes);
  }
  const auto sums_of = [&](int quads, int part) { return quads == 4 ? by_byte[part] : by_byte[0] + by_byte[1]; };
  UNROLL for (int chain = 0; chain < 8 / Dot::kChainQuads; ++chain) {
    const IntQuad sums = sums_of(Dot::kChainQuads, chain);
    const int32_t lanes[] = {sums[0], sums[1], sums[2], sums[3]};
    out.starts[chain] = Dot::start(zero, lanes);
  }
  UNROLL for (int span = 0; span < 8 / Dot::kSpanQuads; ++span) {
    const IntQuad sums = sums_of(Dot::kSpanQuads, span);
    out.sums[span] = static_cast<float>(sums[0] + sums[1] + sums[2] + sums[3]) * out.scale;
  }
}

INLINE void round_group(const Vec (&halves)[2], int, InputGroup<FloatDot>& out) {
  store(out.words, halves[0]), store(out.words + kLanes, halves[1]);
}

__attribute__((noinline)) Vec gather(const Element* x, const int32_t* order) {
  Element gathered[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    gathered[i] = order[i] < 0 ? 0 : x[order[i] / kLanes * kTileStep + order[i] % kLanes];
  }
  return load_elements(gathered);
}

// Loads a group of an operand's row, in the order of the weights' columns.
INLINE void load_group(const Element* x, int steps, const int32_t* order, int group, Vec (&halves)[2]) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int step = 2 * group + half;
    if (order) {
      halves[half] = gather(x, order + step * kLanes);
    } else {
      halves[half] = step < steps ? load_elements(x + step * kTileStep) : broadcast(0);
    }
  }
}

template <class Dot>
void prepare_for(Dot, const LinearArgs& args, int side_index, int first_row, int end_row) {
  const Side& side = args.weight.sides[side_index];
  const int steps = args.weight.steps, rows = padded_rows(args.rows), tile = smaller(rows, kTileRows);
  for (int row = first_row; row < end_row; ++row) {
    const Element* x = operand_at(args.x, row, 0);
    auto* out = static_cast<InputGroup<Dot>*>(args.inputs[side_index]);
    out += (row - row % kTileRows) * kStripGroups + row % kTileRows;
    for (int group = 0; 2 * group < steps; ++group) {
      Vec halves[2];
      load_group(x, steps, side.order, group, halves);
      const int within = group % kStripGroups;
      round_group(halves, side.format->zero, out[(group - within) * rows + within * tile]);
    }
  }
}

void prepare_inputs(const LinearArgs& args, int side, int row, int end_row) {
  with_kernel(*args.weight.sides[side].format,
              [&](auto, auto dot) { prepare_for(dot, args, side, row, end_row); });
}

}  // namespace
}  // namespace kvrelay
