// Reads the strips that formats.h describes: their headers as floats, and their codes as quads.
#pragma once

#include "dots.h"

namespace kvrelay {
namespace {

INLINE Vec load_floats(FloatType type, const uint8_t* from, int index) {
  if (type == FloatType::kFloat16) return load_float16(from + index * 2 * kLanes);
  if (type == FloatType::kBfloat16) return shift_left(load_halves(from + index * 2 * kLanes), 16);
  return type == FloatType::kFloat32 ? load(from + index * 4 * kLanes) : broadcast(1);
}

// A strip's header, such that in each span a weight is `scale * level + offset`. Multiplying the
// header's factors loses nothing, since a float16 times a byte fits a float32.
struct alignas(64) Factors {
  float scale[kStrip / 16][kLanes], offset[kStrip / 16][kLanes];

  INLINE void read(const Format& format, const uint8_t* header) {
    const bool has_offset = format.offset != Offset::kNone;
    if (format.sub_bits) return has_offset ? read_sub_blocks<true>(format, header) : read_sub_blocks<false>(format, header);
    if (has_offset || format.block != kGroup || format.scale_type != FloatType::kFloat16 || format.float_codes != FloatType::kNone) {
      return read_blocks(format, header);
    }
    UNROLL for (int span = 0; span < kStripGroups; ++span) store(scale[span], load_float16(header + span * 2 * kLanes));
  }

 private:
  __attribute__((noinline)) void read_blocks(const Format& format, const uint8_t* header) {
    const int block_spans = format.block / kGroup;
    const Vec gain = broadcast(format.float_codes == FloatType::kFloat8 ? 256 : 1);
    for (int block = 0, span = 0; span < kStripGroups; ++block) {
      const Vec block_scale = load_floats(format.scale_type, header, block) * gain;
      Vec block_offset = broadcast(0);
      if (format.offset == Offset::kMinimum) {
        block_offset = load_floats(format.scale_type, header + format.offsets_at, block);
      } else if (format.offset == Offset::kZeroPoint) {
        const Vec zero_points = to_floats(load_bytes(header + format.offsets_at + block * kLanes));
        block_offset = block_offset - block_scale * zero_points;
      }
      for (const int end = span + block_spans; span < end; ++span) {
        store(scale[span], block_scale), store(offset[span], block_offset);
      }
    }
  }

  // A format with sub-blocks has one block in a strip, with a float16 scale.
  template <bool HasOffset>
  __attribute__((noinline)) void read_sub_blocks(const Format& format, const uint8_t* header) {
    const Vec block_scale = load_float16(header);
    const Vec block_offset = HasOffset ? load_float16(header + format.offsets_at) : block_scale;
    const uint8_t *scales = header + format.sub_scales_at, *offsets = header + format.sub_offsets_at;
    const bool share_bytes = format.sub_bits == 4;
    for (int span = 0, spans = format.span == kGroup ? 8 : 16; span < spans; ++span) {
      Vec sub_scale = load_bytes(scales + span * kLanes);
      Vec sub_offset = HasOffset ? load_bytes(offsets + span * kLanes) : sub_scale;
      if (share_bytes) {
        sub_offset = shift_right(sub_scale, 4) & broadcast_word(15);
        sub_scale = sub_scale & broadcast_word(15);
      }
      store(scale[span], block_scale * to_floats(sub_scale));
      if (HasOffset) store(offset[span], block_offset * to_floats(sub_offset));
    }
  }
};

// Each kind of code has `read`, which gives the codes of a group's `quad`. Float codes take a vector
// for each input, of which `word` picks one.
template <int Bits, bool Table = false>
struct IntegerCodes {
  static constexpr int kBytes = Bits * 64;

  // The plane of `Width` bits, if there is one, moved to its place in the code.
  template <int Width>
  static INLINE Vec plane(const uint8_t* group, int quad) {
    if constexpr (!(Bits & Width)) return broadcast_word(0);
    constexpr int kBelow = Bits & -(2 * Width);
    const Vec bytes = load(group + (kBelow + quad * Width / 8) * 64);
    const int shift = quad * Width % 8 - kBelow;
    const Vec moved = shift >= 0 ? shift_right(bytes, shift) : shift_left(bytes, -shift);
    return moved & broadcast_word((((1u << Width) - 1) << kBelow) * 0x01010101);
  }

  static STEP Vec read(const Format& format, const uint8_t* group, int quad, int) {
    if constexpr (Bits == 8) return load(group + quad * 64);
    const Vec codes = plane<4>(group, quad) | plane<2>(group, quad) | plane<1>(group, quad);
    return Table ? look_up(format.table, codes) : codes;
  }
};

template <FloatType Type, int Bits>
struct FloatCodes {
  static constexpr int kBytes = Bits * 64;
  static STEP Vec read(const Format&, const uint8_t* group, int quad, int word) {
    if constexpr (Type == FloatType::kFloat8) return load_float8_over_256(group + (4 * quad + word) * kLanes);
    return load_floats(Type, group, 4 * quad + word);
  }
};

// Calls `visit(codes, dot)` with the two types that read and multiply the format.
template <class Visit>
INLINE auto with_kernel(const Format& format, Visit visit) {
  switch (format.float_codes) {
    case FloatType::kFloat8: return visit(FloatCodes<FloatType::kFloat8, 8>{}, FloatDot{});
    case FloatType::kFloat16: return visit(FloatCodes<FloatType::kFloat16, 16>{}, FloatDot{});
    case FloatType::kBfloat16: return visit(FloatCodes<FloatType::kBfloat16, 16>{}, FloatDot{});
    case FloatType::kFloat32: return visit(FloatCodes<FloatType::kFloat32, 32>{}, FloatDot{});
    case FloatType::kNone: break;
  }
  if (format.span == 16) {
    if (format.bits == 2) return visit(IntegerCodes<2>{}, NarrowDot<4, 32>{});
    if (format.bits == 3) return visit(IntegerCodes<3>{}, NarrowDot<4, 32>{});
    return visit(IntegerCodes<6>{}, NarrowDot<4, 32>{});
  }
  if (format.reach > 16) {
    if (format.has_table) return visit(IntegerCodes<4, true>{}, WideDot{});
    if (format.bits == 8) return visit(IntegerCodes<8>{}, WideDot{});
    return visit(IntegerCodes<5>{}, NarrowDot<8, 32>{});
  }
  if (format.has_table) return visit(IntegerCodes<4, true>{}, NarrowDot<8, 16>{});
  if (format.bits == 2) return visit(IntegerCodes<2>{}, NarrowDot<8, 16>{});
  if (format.bits == 3) return visit(IntegerCodes<3>{}, NarrowDot<8, 16>{});
  if (format.bits == 4) return visit(IntegerCodes<4>{}, NarrowDot<8, 16>{});
  return visit(IntegerCodes<5>{}, NarrowDot<8, 16>{});
}

// Writes the token's row of a quantised table, as `embed` does.
void embed_quantized(const WeightView& table, int token, float scale, bool add, float* out) {
  const Side& side = table.sides[token / kLanes % 2];
  const Format& format = *side.format;
  const uint8_t* at = side.panel(token / kLanes);
  const int lane = token % kLanes;
  with_kernel(format, [&](auto codes, auto dot) {
    constexpr bool kFloats = std::is_same_v<decltype(dot), FloatDot>;
    Factors factors;
    for (int group = 0; group < table.groups(); ++group, at += codes.kBytes) {
      if (group % kStripGroups == 0) factors.read(format, at), at += format.header_bytes;
      uint32_t words[kLanes];
      for (int i = 0; i < kGroup; ++i) {
        if (kFloats || i % 4 == 0) store(words, codes.read(format, at, i / 4, i % 4));
        float level = static_cast<int>(words[lane] >> i % 4 * 8 & 255) - format.zero;
        if (kFloats) std::memcpy(&level, words + lane, sizeof level);
        const int column = group * kGroup + i, span = column % kStrip / (4 * dot.kSpanQuads);
        float value = factors.scale[span][lane] * level;
        if (format.offset != Offset::kNone) value += factors.offset[span][lane];
        const int input = side.order ? side.order[column] : column;
        if (input >= 0) out[input] = add ? out[input] + value * scale : value * scale;
      }
    }
  });
}

}  // namespace
}  // namespace kvrelay
