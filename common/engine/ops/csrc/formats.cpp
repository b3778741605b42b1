#include "formats.h"

#include <algorithm>
#include <cstdlib>

#include "buffers.h"

namespace kvrelay {
namespace {

int bytes_of(FloatType type) {
  constexpr int kBytes[] = {0, 1, 2, 2, 4};
  return kBytes[static_cast<int>(type)];
}

// Whether codes.h can read the format.
bool has_kernel(const Format& format) {
  if (format.sub_bits && (format.block != kStrip || format.scale_type != FloatType::kFloat16 ||
                          format.offset == Offset::kZeroPoint)) {
    return false;
  }
  if (format.float_codes != FloatType::kNone) {
    return format.bits == 8 * bytes_of(format.float_codes) && format.span == kGroup &&
           format.offset == Offset::kNone;
  }
  if (format.has_table) return format.bits == 4 && format.span == kGroup && format.reach <= 128;
  if (format.span == 16) return (format.bits == 2 || format.bits == 3 || format.bits == 6) && format.reach <= 32;
  if (format.bits == 8) return format.zero == 128;
  if (format.bits == 5 && format.zero == 0) return true;
  return 2 <= format.bits && format.bits <= 5 && format.reach <= 16;
}

}  // namespace

Format::Format(int bits, FloatType float_codes, int level_zero, const int* levels, int block,
               FloatType scale_type, Offset offset, int sub_block, int sub_scale_bits)
    : bits(bits),
      float_codes(float_codes),
      zero(level_zero),
      has_table(levels),
      reach(0),
      block(block),
      span(sub_block ? sub_block : kGroup),
      scale_type(scale_type),
      offset(offset),
      sub_bits(sub_block ? sub_scale_bits : 0) {
  if (levels) {
    for (int code = 0; code < 16; ++code) reach = std::max(reach, std::abs(levels[code]));
    zero = reach <= 16 ? 16 : 128;
    for (int code = 0; code < 16; ++code) table[code] = levels[code] + zero;
  } else if (bits <= 8) {
    reach = std::max(zero, (1 << bits) - 1 - zero);
  }
  require(block >= kGroup && kStrip % block == 0 && (span == 16 || span == kGroup) &&
              scale_type != FloatType::kFloat8 && has_kernel(*this) &&
              (offset == Offset::kNone || zero == 0 || bits == 8),
          "there is no kernel for this quantised format");
  const int blocks = kStrip / block * kLanes, spans = kStrip / span * kLanes;
  const int offset_bytes = offset == Offset::kMinimum ? bytes_of(scale_type) : 1;
  offsets_at = blocks * bytes_of(scale_type);
  sub_scales_at = offsets_at + (offset == Offset::kNone ? 0 : blocks * offset_bytes);
  sub_offsets_at = sub_scales_at + (sub_bits == 8 ? spans : 0);
  const bool has_last = sub_bits == 4 || (sub_bits == 8 && offset != Offset::kNone);
  // Padded, so that no vector of codes straddles two cache lines.
  header_bytes = divide_up(sub_offsets_at + (has_last ? spans : 0), 64) * 64;
}

size_t Format::panel_bytes(int groups) const {
  return static_cast<size_t>(divide_up(groups, kStripGroups)) * header_bytes + groups * bits * 64;
}

}  // namespace kvrelay
