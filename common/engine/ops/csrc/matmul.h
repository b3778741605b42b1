// The one register-blocked product, used by linear layers and by attention's QK and PV products.
#pragma once

#include "arithmetic.h"

namespace kvrelay {
namespace {

// Elements in one step of an operand tile, and floats in one column of a product tile.
constexpr int kTileStep = kTileRows * kLanes;

INLINE Element* operand_at(OperandView operand, int row, int step) {
  const size_t tile = static_cast<size_t>(row / kTileRows) * operand.steps;
  return static_cast<Element*>(operand.data) + (tile + step) * kTileStep + row % kTileRows * kLanes;
}

// The weights of one of a pair's two inputs.
template <bool High>
INLINE Vec weights_of(const uint32_t* square, int pair) {
  return High ? high_half(load(square + pair * kLanes)) : low_half(load(square + pair * kLanes));
}

// A square that has been widened to floats has its vectors in the order of their use.
template <bool High>
INLINE Vec weights_of(const float* square, int pair) {
  return load(square + (2 * pair + !High) * kLanes);
}

template <int Rows, int Width, bool High, class Word>
INLINE void add_products(const float* x, const Word* const* squares, int pair,
                         Vec (&sum)[Rows][Width]) {
  const auto weights = [&](int column) __attribute__((always_inline)) {
    return weights_of<High>(squares[column], pair);
  };
  // The smaller side of the tile, inputs or weights, stays in registers.
  if constexpr (Width > Rows) {
    Vec input[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) input[r] = broadcast(x[r * kLanes + 2 * pair + High]);
    UNROLL for (int c = 0; c < Width; ++c) {
      const Vec weight = weights(c);
      UNROLL for (int r = 0; r < Rows; ++r) accumulate(input[r], weight, sum[r][c]);
    }
  } else {
    Vec weight[Width];
    UNROLL for (int c = 0; c < Width; ++c) weight[c] = weights(c);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec input = broadcast(x[r * kLanes + 2 * pair + High]);
      UNROLL for (int c = 0; c < Width; ++c) accumulate(input, weight[c], sum[r][c]);
    }
  }
}

template <int Rows, int Width, class Word>
INLINE void add_pair(const float* x, const Word* const* squares, int pair, Vec (&sum)[Rows][Width]) {
  add_products<Rows, Width, true>(x, squares, pair, sum);
  // This barrier makes the compiler load the weights again. Keeping them would spill a sum.
  asm volatile("" ::: "memory");
  add_products<Rows, Width, false>(x, squares, pair, sum);
}

template <int Rows, int Width>
INLINE void add_pair(const uint16_t* x, const uint32_t* const* squares, int pair,
                     Vec (&sum)[Rows][Width]) {
  UNROLL for (int r = 0; r < Rows; ++r) {
    uint32_t inputs;
    std::memcpy(&inputs, x + r * kLanes + 2 * pair, sizeof inputs);
    UNROLL for (int c = 0; c < Width; ++c) {
      sum[r][c] = dot_pairs(load(squares[c] + pair * kLanes), broadcast_word(inputs), sum[r][c]);
    }
  }
}

// Multiplies `Rows` rows of `x` by `Width` columns of squares, into `out`, which is [column][row in
// tile][16]. `source.square(column, step)` locates each square.
//
// The loop also prefetches later squares. It starts `source.ahead(step)` words past the current
// square, and advances `source.pace()` words for each of that square's vectors. Prefetches take
// issue slots, so unless `Eager` there is only one for each square.
template <int Rows, int Width, bool Eager, class Source>
__attribute__((noinline)) void multiply_tile(const Element* x, int steps, const Source source,
                                             int column, float* out) {
  Vec sum[Rows][Width];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int c = 0; c < Width; ++c) sum[r][c] = broadcast(0);
  }
  for (int step = 0; step < steps; ++step, x += kTileStep) {
    decltype(source.square(0, 0)) squares[Width];
    UNROLL for (int c = 0; c < Width; ++c) squares[c] = source.square(column + c, step);
    ptrdiff_t ahead = source.ahead(step);
    UNROLL for (int pair = 0; pair < 8; ++pair, ahead += source.pace()) {
      if (Eager || pair == 0) {
        asm("" : "+r"(ahead));  // one index for all columns, not a spilled pointer for each fetch
        UNROLL for (int c = 0; c < Width; ++c) __builtin_prefetch(squares[c] + ahead, 0, 2);
      }
      add_pair<Rows, Width>(x, squares, pair, sum);
    }
  }
  UNROLL for (int c = 0; c < Width; ++c) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      store(out + (column + c) * kTileStep + r * kLanes, sum[r][c]);
    }
  }
}

template <int Rows, int Width, bool Eager, class Source>
INLINE void multiply_columns(const Element* x, int steps, const Source& source, int column,
                             int columns, float* out) {
  // Four columns are better done as two and two than as three and one.
  for (; column + Width <= columns && (Width != 3 || columns - column != 4); column += Width) {
    multiply_tile<Rows, Width, Eager>(x, steps, source, column, out);
  }
  if constexpr (Width > 1) {
    constexpr int kNarrower = Width > 4 ? Width - 2 : Width > 2 ? 2 : 1;
    multiply_columns<Rows, kNarrower, Eager>(x, steps, source, column, columns, out);
  }
}

// Multiplies up to kTileRows rows of `x` by any number of columns of squares.
template <int Rows = kTileRows, class Source>
INLINE void multiply(const Element* x, int rows, int steps, const Source& source, int columns,
                     bool eager, float* out) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply<Rows - 1>(x, rows, steps, source, columns, eager, out);
  }
  constexpr int kWidth = tile_width(Rows);
  if constexpr (Rows == kTileRows) {
    if (!eager) return multiply_columns<Rows, kWidth, false>(x, steps, source, 0, columns, out);
  }
  multiply_columns<Rows, kWidth, true>(x, steps, source, 0, columns, out);
}

// Tells `multiply` where a weight's panels are, and what to prefetch.
struct Panels {
  const uint32_t* first;
  ptrdiff_t stride;
  ptrdiff_t lead, words;  // how far ahead prefetching starts, and its advance for each vector
  int last_step;          // from this step on, prefetching has passed the end of the panel
  ptrdiff_t wrap;         // the extra distance from there to the next group of panels

  INLINE const uint32_t* square(int column, int step) const {
    return first + column * stride + step * kSquareWords;
  }
  INLINE ptrdiff_t pace() const { return words; }
  INLINE ptrdiff_t ahead(int step) const {
    return lead + step * (8 * words - kSquareWords) + (step >= last_step ? wrap : 0);
  }
};

INLINE void add_bias_and_scale(const WeightView& weight, float* tile, int rows, int panel,
                               int panels) {
  for (int c = 0; c < panels; ++c) {
    const Vec bias = weight.bias ? load(weight.bias + (panel + c) * kLanes) : broadcast(0);
    for (int r = 0; r < rows; ++r) {
      float* product = tile + c * kTileStep + r * kLanes;
      store(product, (load(product) + bias) * broadcast(weight.scale));
    }
  }
}

INLINE Vec gated(const WeightView& weight, Vec gate, Vec up) {
  if (weight.activation == Activation::kSwiglu) return silu(gate) * up;
  if (weight.activation == Activation::kGeglu) return gelu(gate) * up;
  const Vec limit = broadcast(weight.gate_limit), capped = min(limit, gate);
  const Vec clamped = min(limit, max(broadcast(0) - limit, up));
  return capped * sigmoid(capped * broadcast(weight.gate_slope)) * (clamped + broadcast(1.0f));
}

INLINE void finish_tile(const LinearArgs& args, float* tile, int row, int rows, int panel,
                        int panels) {
  const WeightView& weight = args.weight;
  if (weight.bias || weight.scale != 1) add_bias_and_scale(weight, tile, rows, panel, panels);
  for (int r = 0; r < rows; ++r) {
    const auto product = [&](int c) { return load(tile + c * kTileStep + r * kLanes); };
    if (weight.link_outputs && (panel + panels) * kLanes > weight.link_outputs) {
      for (int at = 0; at < weight.link_outputs - panel * kLanes; ++at) {
        args.out.row(row + r)[panel * kLanes + at] = tile[at / kLanes * kTileStep + r * kLanes + at % kLanes];
      }
    } else if (args.finish != Finish::kActivate) {
      float* out = args.out.row(row + r) + panel * kLanes;
      for (int c = 0; c < panels; ++c, out += kLanes) {
        store(out, args.finish == Finish::kAdd ? load(out) + product(c) : product(c));
      }
    } else if (weight.is_gated()) {
      for (int c = 0; c < panels; c += 2) {
        const Vec rounded = round_for(args.activated, gated(weight, product(c), product(c + 1)));
        store_elements(operand_at(args.activated, row + r, (panel + c) / 2), rounded);
      }
    } else {
      // The weight's last panel may be mere padding, added to make the number of panels even.
      for (int c = 0; c < smaller(panels, args.activated.steps - panel); ++c) {
        Vec value = product(c);
        if (weight.activation == Activation::kGelu) value = gelu(value);
        if (weight.activation == Activation::kGeluErf) value = gelu_erf(value);
        if (weight.activation == Activation::kRelu2) value = max(broadcast(0), value) * max(broadcast(0), value);
        const Vec rounded = round_for(args.activated, value);
        store_elements(operand_at(args.activated, row + r, panel + c), rounded);
      }
    }
  }
}

void activate_row(const LinearArgs& args, int row) {
  alignas(64) float tile[2 * kTileStep];
  for (int panel = 0; panel < args.weight.panels; panel += 2) {
    for (int c = 0; c < 2; ++c) store(tile + c * kTileStep, load(args.out.row(row) + (panel + c) * kLanes));
    finish_tile(args, tile, row, 1, panel, 2);
  }
}

// Prefetches the cache lines that a tile's results go to, so that storing them does not stall.
INLINE void fetch_outputs(const LinearArgs& args, int row, int rows, int panel, int panels) {
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < panels; ++c) {
      if (args.finish != Finish::kActivate) {
        __builtin_prefetch(args.out.row(row + r) + (panel + c) * kLanes, 1, 2);
      } else if (c % 2 == 0 && args.weight.is_gated()) {
        __builtin_prefetch(operand_at(args.activated, row + r, (panel + c) / 2), 1, 2);
      }
    }
  }
}

void linear(const LinearArgs& args, int first_row, int end_row, int panel, int end_panel) {
  constexpr int kMostPanels = 6, kLeadSteps = 3;
  alignas(64) float tile[kMostPanels * kTileStep];
  const int steps = args.weight.steps, all_rows = end_row - first_row;
  const ptrdiff_t stride = static_cast<ptrdiff_t>(steps) * kSquareWords;
  const int width = tile_width(smaller(all_rows, kTileRows));
  const int group = width > 2 ? kMostPanels : 2;
  for (; panel < end_panel; panel += group) {
    const int panels = smaller(group, end_panel - panel);
    // A single tile of rows is bound by memory bandwidth, so it reads many panels at once and
    // prefetches just ahead in each.
    Panels source{args.weight.panel(panel), stride,
                  kLeadSteps * kSquareWords, kLanes,
                  steps - kLeadSteps,        (smaller(width, panels) - 1) * stride};
    for (int row = first_row; row < end_row; row += kTileRows) {
      const int rows = smaller(kTileRows, end_row - row);
      if (all_rows > kTileRows) {
        // With several tiles, each prefetches its share of the next panels, so memory is never
        // idle.
        source.lead = group * stride + stride * (row - first_row) / all_rows;
        source.words = (kLanes * rows + all_rows - 1) / all_rows;
        source.wrap = 0;
      }
      fetch_outputs(args, row, rows, panel, panels);
      multiply(operand_at(args.x, row, 0), rows, steps, source, panels, source.words > 2, tile);
      finish_tile(args, tile, row, rows, panel, panels);
    }
  }
}

}  // namespace
}  // namespace kvrelay
