// How quantised weights lie in memory. common/model/quantization/formats.py says what their fields
// mean, and ops/quantized_packing.py writes this layout.
//
// A panel is a run of strips, each for 256 inputs. A strip is a header, and then the codes of each
// group of 32 inputs. The last strip has a whole header, but only as many groups as it needs.
//
// The header has, of those that the format uses: each block's scales, each block's offsets, each
// span's sub-scales, and each span's sub-offsets. Each entry is 16 values, one for each output. A
// span is the 16 or 32 inputs over which none of these changes.
//
// Integer codes are in quads: a vector whose word j holds four inputs of output j, a byte each.
// Codes of under 8 bits are cut into planes of 4, 2 and 1 bits, low bits first, and a plane packs
// consecutive quads into the same bytes, again low bits first. Float codes are [input][output].
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvrelay {

constexpr int kGroup = 32;
constexpr int kStripGroups = 8;
constexpr int kStrip = kStripGroups * kGroup;

enum class FloatType { kNone, kFloat8, kFloat16, kBfloat16, kFloat32 };
enum class Offset { kNone, kMinimum, kZeroPoint };

struct Format {
  // `levels` is the table of 4-bit codes, or null. Throws if no kernel takes the format.
  Format(int bits, FloatType float_codes, int zero, const int* levels, int block,
         FloatType scale_type, Offset offset, int sub_block, int sub_bits);
  size_t panel_bytes(int groups) const;

  int bits;
  FloatType float_codes;
  int zero;  // a level is its code, or the code's entry in `table`, less this
  bool has_table;
  uint8_t table[16] = {};
  int reach;  // no level is further from 0
  int block, span;
  FloatType scale_type;
  Offset offset;
  int sub_bits;  // 0 without sub-scales. With 4, a byte has a sub-scale and above it a sub-offset.
  int offsets_at, sub_scales_at, sub_offsets_at, header_bytes;
};

// A weight's even panels, or its odd ones. The two sides of a swiglu weight are its gate and up
// matrices, which a file may quantise differently.
struct Side {
  const Format* format = nullptr;
  const uint8_t* data = nullptr;
  size_t panel_bytes = 0;
  // The input that each column of codes takes, or -1 for padding. Null if each takes its own.
  const int32_t* order = nullptr;
  const uint8_t* panel(int index) const { return data + index / 2 * panel_bytes; }
};

}  // namespace kvrelay
