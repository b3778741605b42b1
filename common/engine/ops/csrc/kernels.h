// What a kernel is given, and the table of kernels that each instruction set fills in.
//
// Every output element is one fixed chain of float32 operations. Kernels vectorise across
// outputs, never across a sum, so neither the instruction set nor the way work is cut into
// tasks can change a bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "formats.h"

namespace kvrelay {

constexpr int kLanes = 16;        // floats in a Vec, on every instruction set
constexpr int kBlockTokens = 16;  // tokens in a page; one lane each
constexpr int kSegmentBlocks = 16;
constexpr int kSegmentTokens = kSegmentBlocks * kBlockTokens;
constexpr int kMaxHeadDim = 576;  // DeepSeek's latent and its rotated part

// A square is 16 outputs by 16 inputs of bf16, as 8 vectors: word [p][j] holds inputs 2p (low
// half) and 2p+1 (high half) of output j. Weights, keys and values are all made of squares.
constexpr int kSquareWords = 8 * kLanes;

// Float32 rows. `stride` is a multiple of 32, and the padding holds zeros.
struct RowsView {
  float* data;
  int width, stride;
  float* row(int index) const { return data + static_cast<size_t>(index) * stride; }
};

// Rows as matmul input, laid out [row tile][step][row in tile][16].
struct OperandView {
  void* data;
  int steps;     // groups of 16 columns
  bool float32;  // if false, the values are rounded to bf16
};

// A square's exponents nearly always lie within 16 of its largest, so 12 bits hold a weight
// exactly, and six vectors of codes hold the square's eight. Vectors 0 to 5 keep their places, with
// a base subtracted from each exponent. That frees bits 11 to 14 of each value. The free bits of
// vectors 0 to 2 hold vector 6, and those of vectors 3 to 5 hold vector 7.
//
// Each square has a 32-bit header. Usually it is the base twice, placed as the exponents of a pair
// of bf16 values. If its top bit is set, bits 23 to 30 are the base, and below them come the index
// (8 bits) and magnitude (15 bits) of the one value that did not fit. If that base is kKeptWhole,
// the square is not compressed, and the lower bits are its index in `whole`.
constexpr int kCodeWords = 6 * kLanes;
constexpr uint32_t kKeptWhole = 255;
struct CompressedView {
  const uint32_t *codes = nullptr, *headers = nullptr, *whole = nullptr;
};

// A gated activation takes its gate from the even panel, and its other factor from the odd one.
enum class Activation { kNone, kGelu, kGeluErf, kRelu2, kSwiglu, kGeglu, kClampedSwiglu };

// Describes a weight that is a separate matrix for each head. Each head has an equal part of the
// panels, and its own columns of the input and the output.
struct ByHead {
  int heads = 0;  // 0 for an ordinary weight, which reads all input columns
  int input_first = 0, input_stride = 0, output_first = 0, output_stride = 0;
};

// A panel is 16 outputs, and their number is even. A bf16 weight's `data` is [panel][step] squares.
// A quantised weight has `sides` instead.
struct WeightView {
  const uint32_t* data;
  int panels, steps;
  CompressedView compressed = {};  // empty unless the weight has a compressed copy
  const float* bias = nullptr;
  float scale = 1;  // applied after the bias is added
  Activation activation = Activation::kNone;
  ByHead by_head = {};
  Side sides[2] = {};
  // A weight whose outputs have several formats is a chain. Each link is one head, which puts its
  // outputs in their place, and leaves out its padding.
  const WeightView* rest = nullptr;
  int link_outputs = 0;
  float gate_slope = 1, gate_limit = 0;  // of kClampedSwiglu
  bool is_gated() const { return activation >= Activation::kSwiglu; }
  bool is_quantized() const { return sides[0].format; }
  bool sides_are_alike() const {
    return sides[0].format == sides[1].format && sides[0].order == sides[1].order;
  }
  int groups() const { return (steps + 1) / 2; }
  const uint32_t* panel(int index) const {
    return data + static_cast<size_t>(index) * steps * kSquareWords;
  }
};

// What a head's part of a page holds. kPlain: bf16 keys, then values. kLatent: the same, but the
// values are a second copy of the keys, in the values' layout. kInt8: half-size squares of keys and
// of values, then the keys' 16 scales and the values' 16. kState: a recurrent layer's floats, as
// one head.
enum class KvKind { kPlain, kLatent, kInt8, kState };

// One layer's pages, [page][kv head][keys, values][step] squares. A key square's outputs are
// tokens; a value square's inputs are.
struct PagesView {
  uint32_t* data;
  int kv_heads, head_dim, steps;
  KvKind kind;
  int part_words, head_words;
  uint32_t* keys(int page, int head) const {
    return data + (static_cast<size_t>(page) * kv_heads + head) * head_words;
  }
  uint32_t* values(int page, int head) const { return keys(page, head) + part_words; }
  float* scales(int page, int head) const {
    return reinterpret_cast<float*>(values(page, head) + part_words);
  }
  float* state(int page) const { return reinterpret_cast<float*>(keys(page, 0)); }
};

// The element index of dimension `d` of the token in `slot`, within a head's keys or its values.
constexpr int key_index(int slot, int d) { return (d / 2 * kLanes + slot) * 2 + d % 2; }
constexpr int value_index(int slot, int d) {
  return d / kLanes * 2 * kSquareWords + (slot / 2 * kLanes + d % kLanes) * 2 + slot % 2;
}

constexpr int kMostBandRows = 264;  // in one call of `linear_quantized`, with its padding

enum class Finish { kStore, kAdd, kActivate };

struct LinearArgs {
  OperandView x;
  WeightView weight;
  Finish finish;
  RowsView out;           // kStore and kAdd
  OperandView activated;  // kActivate
  int rows;
  void* inputs[2] = {};  // for a quantised weight, `x` as each of its sides takes it
};

// Consecutive tokens of one sequence, all inside one block. Only attention takes longer ones, which
// are inside one segment.
struct Run {
  int row, position, tokens;
  const int* pages;
  int all_keys = 0;  // if attention is not causal, the keys that every query sees
  int keys_for(int token) const { return all_keys ? all_keys : position + token + 1; }
  int end() const { return keys_for(tokens - 1); }
};

struct AttentionArgs {
  RowsView qkv;
  PagesView pages;
  int heads;
  float scale;
  int window;  // the most keys that a query sees; 0 for all
  OperandView out;
  const float* sinks = nullptr;  // for each head, the score of a key that has no value
  int first_key(int position) const { return window && position >= window ? position + 1 - window : 0; }
  int first_segment(int position) const { return first_key(position) / kSegmentTokens; }
  // A thread's scratch begins with room for a segment: as bf16 if the pages are int8, and then as
  // floats if those would stay in L2.
  int segment_words() const { return kSegmentBlocks * 2 * pages.steps * kSquareWords; }
  int int8_words() const { return pages.kind == KvKind::kInt8 ? segment_words() : 0; }
  int widened_words() const { return pages.head_dim <= 128 ? 2 * segment_words() : 0; }
  int expanded_words() const { return int8_words() + widened_words(); }
};

// One query's softmax over some of its keys: `max` in base-2 units, and a sum kept by lane.
struct alignas(64) Partial {
  float sum[kLanes];
  float max;
  alignas(64) float weighted[kMaxHeadDim];
};

// How a value x is made from itself and another, y.
enum class Combine { kCopy, kAdd, kTimes, kTimesSigmoid, kTimesSilu, kTimesGelu, kSoftCap };

// Consecutive rows of one sequence, which take a recurrent state from one page to another. The two
// pages may be the same. If `from` is negative, the state starts as zeros.
struct Leg {
  int row, tokens, from, to;
};
using Legs = std::vector<Leg>;  // of one sequence, in order

constexpr int kMostTaps = 8, kChannelsPerTask = 256;

// A causal convolution of each channel, in place. `weights` has a row for each tap, from the
// earliest, and then the bias. The state begins with the earlier tokens' inputs, [token][channel].
struct ConvolutionArgs {
  RowsView x, weights;
  PagesView states;
  int first_column, taps;
  bool silu;
  int state_stride() const { return (weights.width + kLanes - 1) / kLanes * kLanes; }
};

// Mirrors `RecurrenceShape` in common/engine/ops/interface.py, field for field.
struct RecurrenceShape {
  int heads, key_heads, key_dim, value_dim;
  int queries, keys, values, steps, strengths;
  int state_first;
  float shortest_step, longest_step;
  bool is_delta() const { return strengths >= 0; }
  int strips() const { return (value_dim + kLanes - 1) / kLanes; }
};

struct RecurrenceArgs {
  RowsView x, out, constants;
  PagesView states;
  RecurrenceShape shape;
  float* gates = nullptr;
  float* decays(int row) const { return gates + static_cast<size_t>(row) * 2 * constants.stride; }
  float* strengths(int row) const { return decays(row) + constants.stride; }
};

struct Kernels {
  const char* name;
  int tile_rows, quantized_tile_rows, compressed_rows, operand_bytes;
  // Writes the token's row times `scale` to `out`, or adds it.
  void (*embed)(const WeightView& table, int token, float scale, bool add, float* out);
  // Computes a layer norm if there is a `bias`, and otherwise an RMS norm.
  void (*norm)(RowsView x, const float* gain, const float* bias, float eps, OperandView out,
               int row, int end);
  void (*norm_in_place)(float* row, const float* gain, const float* bias, int width, float eps);
  void (*norm_head)(float* head, const float* gain, int width, float eps);
  void (*copy_row)(OperandView from, int row, OperandView to, int to_row);
  void (*to_operand)(RowsView x, OperandView out, int row);
  void (*to_rows)(OperandView x, RowsView out, int row);
  void (*add_scaled)(const float* x, float scale, float* out, int count);
  // `row` is a multiple of tile_rows, and `panel` is even.
  void (*linear)(const LinearArgs&, int row, int end_row, int panel, int end_panel);
  // `linear` on the weight's compressed copy. `rows` is from 1 to compressed_rows.
  void (*linear_compressed)(const LinearArgs&, int rows, int panel, int end_panel);
  void (*embed_quantized)(const WeightView& table, int token, float scale, bool add, float* out);
  // The room that `prepare_inputs` needs to fill one side's `inputs`, for all of a product's rows.
  size_t (*input_bytes)(const Format&, int groups, int rows);
  // The rows are those of one of the operand's tiles.
  void (*prepare_inputs)(const LinearArgs&, int side, int row, int end_row);
  // `linear` on a pair of quantised panels, for a product of several rows whose inputs are prepared.
  // `row` is a multiple of quantized_tile_rows.
  void (*linear_quantized)(const LinearArgs&, int row, int end_row, int panel);
  // The same for a product of one row, and the pairs of panels that begin at `first` and `second`.
  // Those may be the same.
  void (*linear_quantized_row)(const LinearArgs&, int first, int second);
  void (*rope_and_store)(RowsView qkv, RowsView rope, int heads, PagesView, Run);
  // Attends a run's queries on one kv head. `scratch` needs room for expanded_words() and then for
  // those queries as an operand. `partials` needs one entry for each query.
  void (*attend)(const AttentionArgs&, Run, int kv_head, void* scratch, Partial* partials);
  // `attend` for a one-token run, in two phases, so that its segments can go to many threads:
  // `attend_segment` for each segment, and then `merge_segments`.
  void (*attend_segment)(const AttentionArgs&, Run, int kv_head, int segment, void* scratch,
                         Partial* out);
  void (*merge_segments)(const AttentionArgs&, Run, int kv_head, Partial* segments);
  // `logits` must be padded with -inf to a multiple of 16. Returns NaN if any logit is NaN.
  float (*max_logit)(const float* logits, int count);
  // Writes exp((logit - max) * scale) to `out` and returns the sum.
  float (*exp_logits)(const float* logits, int count, float max, float scale, float* out);
  void (*combine)(Combine, float* x, const float* y, bool y_is_scalar, int count);
  void (*rotate_heads)(float* heads, int count, int head_dim, const float* angles, int half);
  // The channels from `first` to `end` are at most kChannelsPerTask.
  void (*convolve)(const ConvolutionArgs&, const Legs&, int first, int end);
  // Fills in a row's decays and strengths, which `recur` reads.
  void (*recurrence_gates)(const RecurrenceArgs&, int row);
  void (*recur)(const RecurrenceArgs&, const Legs&, int head);
  // Takes a product's row from `out`, and writes its activation to `activated`.
  void (*activate_row)(const LinearArgs&, int row);
};

}  // namespace kvrelay
