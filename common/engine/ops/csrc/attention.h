// Paged attention. Keys are walked in segments fixed by absolute position. Each segment
// has a softmax of its own and they are merged in order, so prefill and decode get the same bits.
#pragma once

#include "rowwise.h"

namespace kvrelay {
namespace {

constexpr int kMaxHeadSteps = kMaxHeadDim / kLanes;
constexpr int kLeastQueriesToWiden = 64;

// Tells `multiply` where a segment's keys are. A block's values follow its keys in memory, so they
// are prefetched while the keys are multiplied.
struct KeySquares {
  const uint32_t* const* blocks;
  int steps;
  INLINE const uint32_t* square(int block, int step) const {
    return blocks[block] + step * kSquareWords;
  }
  INLINE ptrdiff_t ahead(int) const { return steps * kSquareWords; }
  INLINE ptrdiff_t pace() const { return kLanes; }
};

// Tells `multiply` where a segment's values are. The next segment's keys are prefetched while the
// values are multiplied.
struct ValueSquares {
  const uint32_t* const* blocks;
  const ptrdiff_t* to_next_keys;
  INLINE const uint32_t* square(int column, int block) const {
    return blocks[block] + column * kSquareWords;
  }
  INLINE ptrdiff_t ahead(int block) const { return to_next_keys[block]; }
  INLINE ptrdiff_t pace() const { return kLanes; }
};

// Tells `multiply` where a segment's widened keys or values are. They are in the cache already.
struct WidenedSquares {
  const float* first;
  int steps;
  INLINE const float* square(int column, int step) const {
    return first + (column * steps + step) * 2 * kSquareWords;
  }
  INLINE ptrdiff_t ahead(int) const { return 0; }
  INLINE ptrdiff_t pace() const { return 0; }
};

// One kv head's keys and values in one segment, from the first block that a run attends to up to its
// last key. The blocks before a window are never read, since they may have no pages.
struct Segment {
  const uint32_t* keys[kSegmentBlocks];
  const uint32_t* values[kSegmentBlocks];
  const float* scales[kSegmentBlocks];  // set only for int8 pages
  ptrdiff_t to_next_keys[kSegmentBlocks];
  alignas(64) uint32_t last_values[kMaxHeadSteps * kSquareWords];
  const float *widened_keys = nullptr, *widened_values = nullptr;
  int start, end, blocks;

  INLINE Segment(PagesView pages, Run run, int head, int index, int first_key, uint32_t* expanded)
      : start(index * kSegmentTokens), end(start + kSegmentTokens) {
    if (first_key > start) start = first_key - first_key % kBlockTokens;
    const int tokens = smaller(end, run.end()) - start;
    blocks = (tokens + kBlockTokens - 1) / kBlockTokens;
    for (int b = 0; b < blocks; ++b) {
      const int page = run.pages[start / kBlockTokens + b];
      keys[b] = pages.keys(page, head);
      values[b] = pages.values(page, head);
      const int next = (index + 1) * kSegmentBlocks + b;
      const bool is_seen = next * kBlockTokens < run.end();
      to_next_keys[b] = is_seen ? pages.keys(run.pages[next], head) - values[b] : 0;
    }
    if (pages.kind == KvKind::kInt8) {
      expand(pages, expanded);
    } else if (tokens % kBlockTokens) {
      mask_unused_values(pages.steps, tokens % kBlockTokens);
    }
  }

  // Expands the segment's int8 codes to bf16 in `out`, which stays in the CPU's cache. All the
  // query tiles of a run share this one expansion.
  INLINE void expand(PagesView pages, uint32_t* out) {
    for (int b = 0; b < blocks; ++b, out += 2 * pages.steps * kSquareWords) {
      scales[b] = reinterpret_cast<const float*>(values[b] + pages.part_words);
      __builtin_prefetch(scales[b]), __builtin_prefetch(scales[b] + kLanes);
      expand_codes(keys[b], 2 * pages.steps, keys[smaller(b + 2, blocks - 1)], out);
      keys[b] = out, values[b] = out + pages.steps * kSquareWords, to_next_keys[b] = 0;
    }
  }

  // Widens the keys and values to floats once, where each tile of queries would do it in registers.
  INLINE void widen(int steps, float* out) {
    const auto widen_square = [](const uint32_t* square, float* to) {
      UNROLL for (int pair = 0; pair < 8; ++pair) {
        store(to + 2 * pair * kLanes, weights_of<true>(square, pair));
        store(to + (2 * pair + 1) * kLanes, weights_of<false>(square, pair));
      }
    };
    float* const out_values = out + blocks * steps * 2 * kSquareWords;
    for (int b = 0; b < blocks; ++b) {
      const uint32_t* next = keys[smaller(b + 1, blocks - 1)];
      for (int s = 0; s < steps; ++s) {
        UNROLL for (int line = 0; line < 16; ++line) __builtin_prefetch(next + (16 * s + line) * kLanes, 0, 2);
        widen_square(keys[b] + s * kSquareWords, out + (b * steps + s) * 2 * kSquareWords);
        widen_square(values[b] + s * kSquareWords, out_values + (s * blocks + b) * 2 * kSquareWords);
      }
    }
    widened_keys = out, widened_values = out_values;
  }

  // Zeroes the unused slots in a copy of the last block's values. Those slots may hold anything,
  // and a zero weight times NaN is NaN.
  INLINE void mask_unused_values(int steps, int used) {
    for (int i = 0; i < steps * 8; ++i) {
      const int left = used - 2 * (i % 8);
      const uint32_t mask = left >= 2 ? 0xffffffffu : left == 1 ? 0xffffu : 0;
      store(last_values + i * kLanes, load(values[blocks - 1] + i * kLanes) & broadcast_word(mask));
    }
    values[blocks - 1] = last_values;
  }
};

// A run's queries on one kv head, numbered token by token. A tile of queries shares its loads of K
// and V.
struct Queries {
  const AttentionArgs& args;
  Run run;
  int kv_head, group;

  INLINE Queries(const AttentionArgs& args, Run run, int kv_head)
      : args(args), run(run), kv_head(kv_head), group(args.heads / args.pages.kv_heads) {}
  INLINE int count() const { return run.tokens * group; }
  INLINE int position(int query) const { return run.position + query / group; }
  INLINE int keys_for(int query) const { return run.keys_for(query / group); }
  // The first query after `query` that is in a later block, or the number of queries.
  INLINE int end_of_block(int query) const {
    return smaller(run.tokens, (position(query) | (kBlockTokens - 1)) + 1 - run.position) * group;
  }

  // Calls `visit(query, row, column)` for each query, with the query's place in `qkv`.
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    for (int t = 0, query = 0; t < run.tokens; ++t) {
      for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        visit(query++, run.row + t, head * args.pages.head_dim);
      }
    }
  }

  INLINE void pack(OperandView tiles) const {
    for_each([&](int query, int row, int column) {
      for (int s = 0; s < tiles.steps; ++s) {
        const Vec values = head_step(args.qkv.row(row) + column, args.pages.head_dim, s);
        store_elements(operand_at(tiles, query, s), round_for(tiles, values));
      }
    });
  }
};

// Turns one query's scores into bf16 weights. The query sees the segment's keys from index `hidden`
// up to `seen`, and `seen` always reaches into the last of `blocks`. With int8 pages, the keys'
// scales and the values' scales are both applied here.
template <bool Int8>
INLINE void softmax(float* scores, const Segment& segment, int hidden, int seen, int blocks,
                    float scale, Element* weights, Partial& out) {
  const int last = blocks - 1, seen_in_last = seen - last * kBlockTokens;
  const Vec minus_inf = broadcast(-__builtin_inff());
  for (int b = 0; Int8 && b <= last; ++b) {
    store(scores + b * kTileStep, load(scores + b * kTileStep) * load(segment.scales[b]));
  }
  for (int b = 0; b * kBlockTokens < hidden; ++b) {
    float* block_scores = scores + b * kTileStep;
    store(block_scores, first_lanes(hidden - b * kBlockTokens, minus_inf, load(block_scores)));
  }
  const Vec last_scores = load(scores + last * kTileStep);
  Vec best = first_lanes(seen_in_last, last_scores, minus_inf);
  for (int b = 0; b < last; ++b) best = max(load(scores + b * kTileStep), best);
  out.max = max_lane(best) * scale;

  const auto for_values = [&](Vec weight, int b) __attribute__((always_inline)) {
    return Int8 ? round_bf16(weight * load(segment.scales[b] + kLanes)) : weight;
  };
  const Vec factor = broadcast(scale), shift = broadcast(-out.max), zero = broadcast(0);
  Vec sum = zero;
  // exp2_bf16 never gives zero, so the lanes of keys that are not seen are zeroed after it.
  const auto add_masked = [&](int b, int lanes) __attribute__((always_inline)) {
    const auto mask = [&](Vec values) __attribute__((always_inline)) {
      return first_lanes(hidden - b * kBlockTokens, zero, first_lanes(lanes, values, zero));
    };
    const Vec weight = exp2_bf16(fma(load(scores + b * kTileStep), factor, shift));
    store_elements(weights + b * kTileStep, mask(for_values(weight, b)));
    sum = sum + mask(weight);
  };
  int b = 0;
  for (; b < last && b * kBlockTokens < hidden; ++b) add_masked(b, kLanes);
  for (; b < last; ++b) {
    const Vec weight = exp2_bf16(fma(load(scores + b * kTileStep), factor, shift));
    store_elements(weights + b * kTileStep, for_values(weight, b));
    sum = sum + weight;
  }
  add_masked(last, seen_in_last);
  store(out.sum, sum);
}

// Merges the next segment's softmax into `total`. `weighted` holds that segment's weighted values,
// as vectors `stride` floats apart.
INLINE void merge(Partial& total, const Partial& next, const float* weighted, int stride,
                  int steps) {
  // Only the side with the lower maximum is scaled down.
  const bool higher = next.max > total.max;
  const float gap = higher ? total.max - next.max : next.max - total.max;
  const Vec factor = exp(broadcast(gap * (1.0f / kLog2E)));
  const auto combine = [&](float* into, Vec other) __attribute__((always_inline)) {
    store(into, higher ? fma(load(into), factor, other) : fma(other, factor, load(into)));
  };
  combine(total.sum, load(next.sum));
  for (int s = 0; s < steps; ++s) combine(total.weighted + s * kLanes, load(weighted + s * stride));
  if (higher) total.max = next.max;
}

// Attends all of `queries` to one segment, and merges the results into `partials`. A query's
// partial is overwritten instead if the segment's result is to stay `separate`, or if this is the
// first segment that the query's window reaches.
template <bool Int8>
void attend_with(const Queries& queries, OperandView tiles, const Segment& segment, bool separate,
                 Partial* partials) {
  const AttentionArgs& args = queries.args;
  const int steps = args.pages.steps;
  alignas(64) float scores[kSegmentBlocks * kTileStep];
  alignas(64) Element paired_weights[kPairedOperand ? kSegmentBlocks * kTileStep : 1];
  // With float32 operands the weights overwrite their scores, which leaves more cache for K and V.
  Element* const weights = kPairedOperand ? paired_weights : reinterpret_cast<Element*>(scores);
  alignas(64) float weighted[kMaxHeadSteps * kTileStep];
  Partial next[kTileRows];
  bool fresh[kTileRows];
  const bool is_past = queries.run.keys_for(0) >= segment.end;

  for (int first = 0, rows; first < queries.count(); first += rows) {
    // A tile reads no block after its queries' own, since a zero weight would not hide a NaN there.
    const int end = is_past ? queries.count() : queries.end_of_block(first);
    rows = smaller(kTileRows - first % kTileRows, end - first);
    const auto seen_by = [&](int r) {
      return (is_past ? segment.end : queries.keys_for(first + r)) - segment.start;
    };
    const int blocks = (seen_by(0) + kBlockTokens - 1) / kBlockTokens;
    const auto product = [&](const Element* x, int depth, auto squares, WidenedSquares widened,
                             int columns, float* out) {
      if constexpr (!kPairedOperand) {
        if (widened.first && rows == kTileRows) {
          return multiply_columns<kTileRows, tile_width(kTileRows), false>(x, depth, widened, 0, columns, out);
        }
      }
      multiply(x, rows, depth, squares, columns, first == 0, out);
    };
    product(operand_at(tiles, first, 0), steps, KeySquares{segment.keys, steps},
            {segment.widened_keys, steps}, blocks, scores);
    for (int r = 0; r < rows; ++r) {
      const int hidden = (args.window ? args.first_key(queries.position(first + r)) : 0) - segment.start;
      // A query whose window begins in the next segment starts afresh again there.
      fresh[r] = separate || hidden >= 0;
      softmax<Int8>(scores + r * kLanes, segment, smaller(hidden, seen_by(r) - 1),
                    seen_by(r), blocks, args.scale * kLog2E, weights + r * kLanes,
                    fresh[r] ? partials[first + r] : next[r]);
    }
    product(weights, blocks, ValueSquares{segment.values, segment.to_next_keys},
            {segment.widened_values, segment.blocks}, steps, weighted);
    for (int r = 0; r < rows; ++r) {
      const float* weighted_row = weighted + r * kLanes;
      if (!fresh[r]) merge(partials[first + r], next[r], weighted_row, kTileStep, steps);
      for (int s = 0; fresh[r] && s < steps; ++s) {
        store(partials[first + r].weighted + s * kLanes, load(weighted_row + s * kTileStep));
      }
    }
  }
}

INLINE OperandView tiles_in(const AttentionArgs& args, void* scratch) {
  return {static_cast<uint32_t*>(scratch) + args.expanded_words(), args.pages.steps, args.out.float32};
}

void attend_to(const Queries& queries, int index, bool separate, void* scratch, Partial* partials) {
  const PagesView pages = queries.args.pages;
  Segment segment(pages, queries.run, queries.kv_head, index, queries.args.first_key(queries.run.position),
                  static_cast<uint32_t*>(scratch));
  if (!kPairedOperand && queries.count() >= kLeastQueriesToWiden && queries.args.widened_words()) {
    segment.widen(pages.steps, static_cast<float*>(scratch) + queries.args.int8_words());
  }
  const auto attend = pages.kind == KvKind::kInt8 ? attend_with<true> : attend_with<false>;
  attend(queries, tiles_in(queries.args, scratch), segment, separate, partials);
}

void write_outputs(const Queries& queries, const Partial* partials) {
  const AttentionArgs& args = queries.args;
  const int dim = args.pages.head_dim;
  queries.for_each([&](int query, int row, int first_column) {
    float sum = sum_lanes(load(partials[query].sum));
    if (args.sinks) sum += max_lane(exp(broadcast(args.sinks[first_column / dim] - partials[query].max / kLog2E)));
    const Vec scale = broadcast(1.0f / sum);
    for (int s = 0; s < args.pages.steps; ++s) {
      const Vec value = round_for(args.out, load(partials[query].weighted + s * kLanes) * scale);
      const int column = first_column + s * kLanes;
      if (dim % kLanes == 0) {
        store_elements(operand_at(args.out, row, column / kLanes), value);
        continue;
      }
      Element elements[kLanes];
      store_elements(elements, value);
      for (int i = 0; i < smaller(kLanes, dim - s * kLanes); ++i) {
        operand_at(args.out, row, (column + i) / kLanes)[(column + i) % kLanes] = elements[i];
      }
    }
  });
}

void attend(const AttentionArgs& args, Run run, int kv_head, void* scratch, Partial* partials) {
  const Queries queries(args, run, kv_head);
  const OperandView tiles = tiles_in(args, scratch);
  queries.pack(tiles);
  // Prefetch the output rows, so that they arrive while the run is computed.
  queries.for_each([&](int, int row, int column) {
    for (int s = 0; s < tiles.steps; ++s) {
      __builtin_prefetch(operand_at(args.out, row, column / kLanes + s), 1, 2);
    }
  });
  for (int index = args.first_segment(run.position); index * kSegmentTokens < run.end(); ++index) {
    attend_to(queries, index, false, scratch, partials);
  }
  write_outputs(queries, partials);
}

void attend_segment(const AttentionArgs& args, Run run, int kv_head, int index, void* scratch,
                    Partial* out) {
  const Queries queries(args, run, kv_head);
  queries.pack(tiles_in(args, scratch));
  attend_to(queries, index, true, scratch, out);
}

void merge_segments(const AttentionArgs& args, Run run, int kv_head, Partial* segments) {
  const Queries queries(args, run, kv_head);
  const int last = run.position / kSegmentTokens - args.first_segment(run.position);
  for (int index = 1; index <= last; ++index) {
    for (int q = 0; q < queries.count(); ++q) {
      const Partial& next = segments[index * queries.count() + q];
      merge(segments[q], next, next.weighted, kLanes, args.pages.steps);
    }
  }
  write_outputs(queries, segments);
}

}  // namespace
}  // namespace kvrelay
