// Kernels that work on one row at a time.
#pragma once

#include "matmul.h"
#include "int8_kv.h"

namespace kvrelay {
namespace {

void embed(const WeightView& table, int token, float scale, bool add, float* out) {
  const uint32_t* column = table.panel(token / kLanes) + token % kLanes;
  for (int s = 0; s < table.steps; ++s, out += kLanes) {
    uint32_t widened[kLanes];
    for (int pair = 0; pair < 8; ++pair) {
      const uint32_t word = column[(s * 8 + pair) * kLanes];
      widened[2 * pair] = word << 16, widened[2 * pair + 1] = word & 0xffff0000u;
    }
    const Vec values = load(widened) * broadcast(scale);
    store(out, add ? load(out) + values : values);
  }
}

// Sixteen values of `in`, less `mean`. Lanes past `width` are zeroed, because they belong to
// another head, or to padding that may hold NaN.
INLINE Vec centred(const float* in, int width, int step, Vec mean) {
  return first_lanes(width - step * kLanes, load(in + step * kLanes) - mean, broadcast(0));
}

INLINE Vec inverse_rms(const float* in, int width, Vec mean, float eps) {
  Vec squares = broadcast(0);
  for (int s = 0; s * kLanes < width; ++s) {
    const Vec values = centred(in, width, s, mean);
    squares = fma(values, values, squares);
  }
  return broadcast(1.0f / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(width) + eps));
}

INLINE Vec mean_of(const float* in, int width) {
  Vec sum = broadcast(0);
  for (int s = 0; s * kLanes < width; ++s) sum = sum + centred(in, width, s, broadcast(0));
  return broadcast(sum_lanes(sum) / static_cast<float>(width));
}

void norm(RowsView x, const float* gain, const float* bias, float eps, OperandView out, int row,
          int end) {
  for (; row < end; ++row) {
    const float* in = x.row(row);
    const Vec mean = bias ? mean_of(in, x.width) : broadcast(0);
    const Vec scale = inverse_rms(in, x.width, mean, eps);
    for (int s = 0; s < out.steps; ++s) {
      Vec normed = (load(in + s * kLanes) - mean) * scale * load(gain + s * kLanes);
      if (bias) normed = normed + load(bias + s * kLanes);
      // Zero the padding, or a row that overflowed would leave NaN there for the buffer's next use.
      const Vec kept = first_lanes(x.width - s * kLanes, round_for(out, normed), broadcast(0));
      store_elements(operand_at(out, row, s), kept);
    }
  }
}

void norm_in_place(float* row, const float* gain, const float* bias, int width, float eps) {
  const Vec mean = mean_of(row, width), scale = inverse_rms(row, width, mean, eps);
  for (int i = 0; i < width; i += kLanes) {
    const Vec normed = (load(row + i) - mean) * scale * load(gain + i) + load(bias + i);
    store(row + i, first_lanes(width - i, normed, broadcast(0)));
  }
}

void norm_head(float* head, const float* gain, int width, float eps) {
  const float scale = max_lane(inverse_rms(head, width, broadcast(0), eps));
  for (int i = 0; i < width; ++i) head[i] = head[i] * scale * gain[i];
}

void copy_row(OperandView from, int row, OperandView to, int to_row) {
  for (int s = 0; s < from.steps; ++s) {
    std::memcpy(operand_at(to, to_row, s), operand_at(from, row, s), sizeof(Element) * kLanes);
  }
}

// out += x * scale, without an FMA. A sharded layer rounds each expert's product before it sends
// and adds it, and an unsharded layer must get the same bits.
void add_scaled(const float* x, float scale, float* out, int count) {
  for (int i = 0; i < count; i += kLanes) {
    store(out + i, load(out + i) + load(x + i) * broadcast(scale));
  }
}

// Sixteen of a head's values from `step` on, with zeros past the head's end.
INLINE Vec head_step(const float* head, int head_dim, int step) {
  return first_lanes(head_dim - step * kLanes, load(head + step * kLanes), broadcast(0));
}

void to_operand(RowsView x, OperandView out, int row) {
  for (int s = 0; s < out.steps; ++s) {
    store_elements(operand_at(out, row, s), round_for(out, head_step(x.row(row), x.width, s)));
  }
}

void to_rows(OperandView x, RowsView out, int row) {
  for (int column = 0; column < out.width; ++column) {
    uint32_t bits = 0;
    std::memcpy(&bits, operand_at(x, row, column / kLanes) + column % kLanes, sizeof(Element));
    bits <<= 32 - 8 * sizeof(Element);
    std::memcpy(out.row(row) + column, &bits, sizeof bits);
  }
}

// `angles` holds the cosines, then the sines.
INLINE void rotate(float* __restrict low, float* __restrict high, const float* angles, int half) {
  for (int i = 0; i < half; ++i) {
    const float a = low[i], b = high[i], cosine = angles[i], sine = angles[half + i];
    low[i] = a * cosine - b * sine;
    high[i] = b * cosine + a * sine;
  }
}

void rotate_heads(float* heads, int count, int head_dim, const float* angles, int half) {
  for (int head = 0; head < count; ++head, heads += head_dim) rotate(heads, heads + half, angles, half);
}

INLINE void store_key(Vec key, uint32_t* square, int slot) {
  uint32_t bits[kLanes];
  store(bits, key);
  UNROLL for (int pair = 0; pair < 8; ++pair) {
    square[pair * kLanes + slot] = bits[2 * pair] >> 16 | bits[2 * pair + 1];
  }
}

INLINE void store_value(Vec value, uint32_t* square, int slot) {
  uint32_t* pairs = square + slot / 2 * kLanes;
  store(pairs, slot % 2 ? value | (load(pairs) & broadcast_word(0xffff)) : shift_right(value, 16));
}

void rope_and_store(RowsView qkv, RowsView rope, int heads, PagesView pages, Run run) {
  const int dim = pages.head_dim, page = run.pages[run.position / kBlockTokens];
  const int half = rope.width / 2;
  for (int t = 0; t < run.tokens; ++t) {
    float* row = qkv.row(run.row + t);
    const int slot = (run.position + t) % kBlockTokens;
    rotate_heads(row, heads + pages.kv_heads, dim, rope.row(run.position + t), half);
    for (int head = 0; head < pages.kv_heads; ++head) {
      const float* key = row + (heads + head) * dim;
      const float* value = pages.kind == KvKind::kLatent ? key : key + pages.kv_heads * dim;
      if (pages.kind == KvKind::kInt8) {
        store_quantized(key, value, pages, page, head, slot);
        continue;
      }
      for (int s = 0; s < pages.steps; ++s) {
        const int square = s * kSquareWords;
        store_key(round_bf16(head_step(key, dim, s)), pages.keys(page, head) + square, slot);
        store_value(round_bf16(head_step(value, dim, s)), pages.values(page, head) + square, slot);
      }
    }
  }
}

float max_logit(const float* logits, int count) {
  Vec best = broadcast(-__builtin_inff()), nan_check = broadcast(0);
  for (int i = 0; i < count; i += kLanes) {
    best = max(load(logits + i), best);
    nan_check = nan_check + min(broadcast(0), max(broadcast(0), load(logits + i)));  // 0, or NaN
  }
  return max_lane(best) + sum_lanes(nan_check);
}

float exp_logits(const float* logits, int count, float max, float scale, float* out) {
  Vec sum = broadcast(0);
  for (int i = 0; i < count; i += kLanes) {
    const Vec weight = exp((load(logits + i) - broadcast(max)) * broadcast(scale));
    store(out + i, weight);
    sum = sum + weight;
  }
  return sum_lanes(sum);
}

}  // namespace
}  // namespace kvrelay
