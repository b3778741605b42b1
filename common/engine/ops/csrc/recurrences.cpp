// The Stream's recurrent ops: how they are checked, and cut into tasks.
#include <algorithm>

#include "stream.h"

namespace kvrelay {
namespace {

// Returns how many rows the legs cover.
int check_legs(const std::vector<Legs>& sequences, const Pages& states, int capacity) {
  int rows = 0;
  for (const Legs& legs : sequences) {
    for (const Leg& leg : legs) {
      require(leg.row == rows && leg.tokens > 0, "legs must cover the rows in order");
      require(leg.from < states.count() && 0 <= leg.to && leg.to < states.count(), "no such page");
      rows += leg.tokens;
    }
  }
  require(rows <= capacity, "too many rows");
  return rows;
}

void check_state(PagesView states, size_t floats) {
  require(states.kind == KvKind::kState && floats <= static_cast<size_t>(states.head_words),
          "the state does not fit these pages");
}

}  // namespace

void Stream::convolve(Rows& x, int first_column, const Rows& weights, bool silu, Pages& states,
                      int layer, std::vector<Legs> sequences) {
  const ConvolutionArgs args{x.view, weights.view, states.layer(layer), first_column,
                             weights.capacity - 1, silu};
  const int channels = weights.view.width, slices = divide_up(channels, kChannelsPerTask);
  require(0 < args.taps && args.taps <= kMostTaps, "a convolution must have 1 to 8 taps");
  require(first_column >= 0 && first_column + channels <= x.view.width, "rows have the wrong shape");
  check_state(args.states, (args.taps - 1) * args.state_stride());
  check_legs(sequences, states, x.capacity);
  queue_.push_back([this, args, channels, slices, sequences = std::move(sequences)] {
    pool_.run(static_cast<int>(sequences.size()) * slices, threads_, [&](int task, int) {
      const int count = static_cast<int>(sequences.size()), first = task / count * kChannelsPerTask;
      kernels.convolve(args, sequences[task % count], first, std::min(channels, first + kChannelsPerTask));
    });
  });
}

void Stream::recur(const Rows& x, RecurrenceShape shape, const Rows& constants, Pages& states,
                   int layer, std::vector<Legs> sequences, Rows& out) {
  const int keys = shape.key_heads * shape.key_dim, values = shape.heads * shape.value_dim;
  const auto fits = [&](int first, int width) { return first >= 0 && first + width <= x.view.width; };
  require(keys > 0 && values > 0 && shape.heads % shape.key_heads == 0 && shape.state_first >= 0 &&
              fits(shape.queries, keys) && fits(shape.keys, keys) && fits(shape.values, values) &&
              fits(shape.steps, shape.heads) && fits(std::max(shape.strengths, 0), shape.heads) &&
              constants.capacity == 3 && constants.view.width == shape.heads && out.view.width == values,
          "rows have the wrong shape");
  RecurrenceArgs args{x.view, out.view, constants.view, states.layer(layer), shape};
  check_state(args.states, shape.state_first + static_cast<size_t>(shape.heads) * shape.strips() * shape.key_dim * kLanes);
  const int rows = check_legs(sequences, states, std::min(x.capacity, out.capacity));
  queue_.push_back([this, args, rows, sequences = std::move(sequences)]() mutable {
    gates_.resize(static_cast<size_t>(rows) * 2 * args.constants.stride);
    args.gates = gates_.data();
    pool_.run(rows, threads_, [&](int row, int) { kernels.recurrence_gates(args, row); });
    const int count = static_cast<int>(sequences.size());
    pool_.run(count * args.shape.heads, threads_,
              [&](int task, int) { kernels.recur(args, sequences[task % count], task / count); });
  });
}

}  // namespace kvrelay
