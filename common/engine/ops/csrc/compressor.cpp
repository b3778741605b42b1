#include "compressor.h"

#include <algorithm>
#include <cstring>

#include "buffers.h"

namespace kvrelay {
namespace {

constexpr int kValues = 2 * kSquareWords, kVectorValues = 2 * kLanes;
constexpr uint32_t kUnusual = 1u << 31;

size_t squares_in(WeightView weight) { return static_cast<size_t>(weight.panels) * weight.steps; }

// Writes a square's codes to `words`, and returns its header. If the square has to be kept whole,
// the caller must still add its index in `whole` to that header.
uint32_t compress_square(const uint32_t* square, uint32_t* words) {
  uint16_t values[kValues], codes[2 * kCodeWords], largest = 0, misfits = 0;
  std::memcpy(values, square, sizeof values);
  for (uint16_t value : values) largest = std::max<uint16_t>(largest, value & 0x7f80);
  const uint16_t base = std::max(largest, uint16_t{15 << 7}) - (15 << 7);
  const auto misfit = [&](uint16_t value) { return (value & 0x7f80) < base; };
  for (uint16_t value : values) misfits += misfit(value);
  if (misfits > 1) return kUnusual | kKeptWhole << 23;

  uint32_t header = base * 0x10001u;
  if (misfits) {
    uint16_t* found = std::find_if(values, values + kValues, misfit);
    header = kUnusual | base << 16 | static_cast<uint32_t>(found - values) << 15 | (*found & 0x7fff);
    *found = (*found & 0x8000) | base;
  }
  for (uint16_t& value : values) value -= base;
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < kVectorValues; ++i) {
      const int first = 3 * half * kVectorValues + i;
      const uint16_t spread = values[(6 + half) * kVectorValues + i];
      const int spare[3] = {spread << 4 & 0x7800, spread << 8 & 0x7800,
                            (spread << 11 & 0x3800) | (spread >> 1 & 0x4000)};
      for (int k = 0; k < 3; ++k) {
        codes[first + k * kVectorValues] = values[first + k * kVectorValues] | spare[k];
      }
    }
  }
  std::memcpy(words, codes, sizeof codes);
  return header;
}

}  // namespace

size_t compressed_words(WeightView weight) {
  return (squares_in(weight) * (kCodeWords + 1) + kLanes - 1) / kLanes * kLanes;
}

CompressedView compress(WeightView weight, uint32_t* room, std::vector<uint32_t>& whole) {
  uint32_t* headers = room + squares_in(weight) * kCodeWords;
  for (size_t index = 0; index < squares_in(weight); ++index) {
    const uint32_t* square = weight.data + index * kSquareWords;
    headers[index] = compress_square(square, room + index * kCodeWords);
    if (headers[index] == (kUnusual | kKeptWhole << 23)) {
      headers[index] |= static_cast<uint32_t>(whole.size() / kSquareWords);
      whole.insert(whole.end(), square, square + kSquareWords);
    }
  }
  // If over an eighth of the squares are kept whole, as in a pruned model, the uncompressed weight
  // is faster.
  if (whole.size() / kSquareWords > std::min<size_t>(squares_in(weight) / 8, 0x7fffff)) {
    whole = std::vector<uint32_t>();
    return {};
  }
  return {room, headers, whole.data()};
}

}  // namespace kvrelay
