#include "buffers.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>

namespace kvrelay {
namespace {

int padded(int width) { return divide_up(width, 2 * kLanes) * 2 * kLanes; }

typedef uint32_t FourWords __attribute__((vector_size(16)));

// Transposes four rows of four words. The strides are in bytes.
inline void transpose(const char* from, int from_stride, char* to, int to_stride) {
  FourWords in[4];
  for (int row = 0; row < 4; ++row) std::memcpy(&in[row], from + row * from_stride, 16);
  const auto low = [](FourWords a, FourWords b) { return FourWords{a[0], b[0], a[1], b[1]}; };
  const auto high = [](FourWords a, FourWords b) { return FourWords{a[2], b[2], a[3], b[3]}; };
  const FourWords a = low(in[0], in[2]), b = low(in[1], in[3]);
  const FourWords c = high(in[0], in[2]), d = high(in[1], in[3]);
  const FourWords out[4] = {low(a, b), high(a, b), low(c, d), high(c, d)};
  for (int row = 0; row < 4; ++row) std::memcpy(to + row * to_stride, &out[row], 16);
}

// Copies one bf16 piece between a page and the wire's layout, in the direction that `move` sets.
// A page has keys as [pair of dimensions][token], so they are transposed, in squares while four
// pairs are left. Values go through `move.pairs`, since a page interleaves those of two tokens.
template <class Move>
void walk_piece(PagesView pages, int page, char* piece, Move move) {
  const int dim = pages.head_dim;
  for (int head = 0; head < pages.kv_heads; ++head, piece += 2 * dim * kBlockTokens) {
    char* keys = reinterpret_cast<char*>(pages.keys(page, head));
    const auto in_page = [&](int pair, int token) { return keys + 4 * (pair * kLanes + token); };
    const auto on_wire = [&](int pair, int token) { return piece + 2 * dim * token + 4 * pair; };
    int pair = 0;
    for (; pair + 4 <= dim / 2; pair += 4) {
      for (int token = 0; token < kBlockTokens; token += 4) {
        move.square(in_page(pair, token), on_wire(pair, token), 2 * dim);
      }
    }
    for (; pair < dim / 2; ++pair) {
      for (int token = 0; token < kBlockTokens; ++token) {
        move(in_page(pair, token), on_wire(pair, token), 4);
      }
    }
  }
  if (pages.kind == KvKind::kLatent) {
    if (!Move::kIntoPage) return;
    piece -= 2 * dim * kBlockTokens * pages.kv_heads;
  }
  for (int head = 0; head < pages.kv_heads; ++head) {
    for (int token = 0; token < kBlockTokens; token += 2, piece += 4 * dim) {
      for (int first = 0; first < dim; first += kLanes) {
        uint32_t* pairs = pages.values(page, head) + first / kLanes * kSquareWords + token * 8;
        char* even = piece + 2 * first;
        const int count = std::min(kLanes, dim - first);
        if (count == kLanes) {
          move.pairs(pairs, even, even + 2 * dim, kLanes);  // a constant, so that it vectorises
        } else {
          move.pairs(pairs, even, even + 2 * dim, count);
        }
      }
    }
  }
}

template <class Move>
void walk_int8_piece(PagesView pages, int page, char* piece, Move move) {
  const int dim = pages.head_dim, rows = pages.kv_heads * kBlockTokens;
  for (int row = 0; row < rows; ++row) {
    const int head = row / kBlockTokens, token = row % kBlockTokens;
    char* keys = reinterpret_cast<char*>(pages.keys(page, head));
    char* values = reinterpret_cast<char*>(pages.values(page, head));
    char *wire_keys = piece + row * dim, *wire_values = wire_keys + rows * dim;
    for (int d = 0; d < dim; d += 2) move(keys + key_index(token, d), wire_keys + d, 2);
    for (int d = 0; d < dim; ++d) move(values + value_index(token, d), wire_values + d, 1);
    // A page holds each bf16 scale as a float, so only the float's high 16 bits go on the wire.
    for (int side = 0; side < 2; ++side) {
      char* scale = reinterpret_cast<char*>(pages.scales(page, head) + side * kLanes + token);
      move(scale + 2, piece + 2 * (rows * dim + side * rows + row), 2);
    }
  }
}

PagesView shape_of(int kv_heads, int head_dim, KvKind kind) {
  if (kind == KvKind::kState) {
    require(kv_heads == 1 && head_dim % kLanes == 0, "a state must be whole vectors");
    return {nullptr, 1, head_dim, 0, kind, 0, head_dim};
  }
  require(head_dim % 2 == 0 && head_dim <= kMaxHeadDim, "head size must be even and at most 576");
  const bool int8 = kind == KvKind::kInt8;
  const int steps = divide_up(head_dim, kLanes), part = steps * kSquareWords / (int8 ? 2 : 1);
  return {nullptr, kv_heads, head_dim, steps, kind, part, 2 * part + (int8 ? 2 * kLanes : 0)};
}

struct ToWire {
  static constexpr bool kIntoPage = false;
  void operator()(const char* in_page, char* wire, int bytes) { std::memcpy(wire, in_page, bytes); }
  void square(const char* in_page, char* wire, int row) { transpose(in_page, 4 * kLanes, wire, row); }
  void pairs(const uint32_t* words, char* even, char* odd, int count) {
    uint16_t low[kLanes], high[kLanes];
    for (int i = 0; i < count; ++i) low[i] = words[i] & 0xffff, high[i] = words[i] >> 16;
    std::memcpy(even, low, 2 * count);
    std::memcpy(odd, high, 2 * count);
  }
};

struct FromWire {
  static constexpr bool kIntoPage = true;
  void operator()(char* in_page, const char* wire, int bytes) { std::memcpy(in_page, wire, bytes); }
  void square(char* in_page, const char* wire, int row) { transpose(wire, row, in_page, 4 * kLanes); }
  void pairs(uint32_t* words, const char* even, const char* odd, int count) {
    uint16_t low[kLanes], high[kLanes];
    std::memcpy(low, even, 2 * count);
    std::memcpy(high, odd, 2 * count);
    for (int i = 0; i < count; ++i) words[i] = low[i] | static_cast<uint32_t>(high[i]) << 16;
  }
};

}  // namespace

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

Memory::Memory(size_t bytes)
    : bytes_(bytes),
      data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  if (data_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Memory::~Memory() { munmap(data_, bytes_); }

// There is one spare row, because kernels read a head 16 floats at a time, and so read past the end
// of a head whose width is no multiple of 16.
Rows::Rows(int capacity, int width)
    : capacity(capacity),
      memory(sizeof(float) * (capacity + 1) * padded(width)),
      view{static_cast<float*>(memory.data()), width, padded(width)} {}

Operand::Operand(const Kernels& kernels, int capacity, int width, bool float32)
    : kernels(kernels),
      capacity(capacity),
      memory(static_cast<size_t>(capacity + kernels.tile_rows) * padded(width) *
             kernels.operand_bytes),
      view{memory.data(), divide_up(width, kLanes), float32} {
  require(!float32 || kernels.operand_bytes == sizeof(float), "these kernels take only bf16");
}

Pages::Pages(int layers, int count, int kv_heads, int head_dim, KvKind kind)
    : layers_(layers),
      count_(count),
      shape_(shape_of(kv_heads, head_dim, kind)),
      layer_words_(static_cast<size_t>(count) * kv_heads * shape_.head_words),
      memory_(sizeof(uint32_t) * std::max<size_t>(layers * layer_words_, 1)) {}

PagesView Pages::layer(int index) const {
  require(0 <= index && index < layers_, "no such layer");
  PagesView view = shape_;
  view.data = static_cast<uint32_t*>(memory_.data()) + index * layer_words_;
  return view;
}

PagesView Pages::checked(int index, int page) const {
  require(0 <= page && page < count_, "no such page");
  return layer(index);
}

size_t Pages::piece_bytes() const {
  if (shape_.kind == KvKind::kState) return sizeof(float) * shape_.head_words;
  const size_t rows = shape_.kv_heads * kBlockTokens, dim = shape_.head_dim;
  if (shape_.kind == KvKind::kInt8) return 2 * rows * (dim + 2);
  return (shape_.kind == KvKind::kLatent ? 2 : 4) * rows * dim;
}

void Pages::read(int layer, int page, char* piece) const {
  if (shape_.kind == KvKind::kState) {
    std::memcpy(piece, checked(layer, page).state(page), piece_bytes());
    return;
  }
  const auto walk = shape_.kind == KvKind::kInt8 ? walk_int8_piece<ToWire> : walk_piece<ToWire>;
  walk(checked(layer, page), page, piece, {});
}

void Pages::write(int layer, int page, const char* piece) {
  if (shape_.kind == KvKind::kState) {
    std::memcpy(checked(layer, page).state(page), piece, piece_bytes());
    return;
  }
  const auto walk = shape_.kind == KvKind::kInt8 ? walk_int8_piece<FromWire> : walk_piece<FromWire>;
  walk(checked(layer, page), page, const_cast<char*>(piece), {});
}

Batch::Batch(const std::vector<int>& starts, const std::vector<int>& counts,
             std::vector<std::vector<int>> page_tables, const std::vector<bool>& causal)
    : tables(std::move(page_tables)) {
  require(starts.size() == tables.size() && counts.size() == tables.size() &&
              causal.size() == tables.size(), "ragged batch");
  for (size_t i = 0; i < tables.size(); ++i) {
    const int end = starts[i] + counts[i];
    require(starts[i] >= 0 && counts[i] > 0, "empty span");
    require(static_cast<int>(tables[i].size()) * kBlockTokens >= end, "too few pages for a span");
    const auto [lowest, highest] = std::minmax_element(tables[i].begin(), tables[i].end());
    require(*lowest >= 0, "no such page");
    end_page = std::max(end_page, *highest + 1);
    end_position = std::max(end_position, end);
    for (int position = starts[i]; position < end;) {
      const int tokens = std::min(end - position, kBlockTokens - position % kBlockTokens);
      runs.push_back({rows, position, tokens, tables[i].data(), causal[i] ? 0 : end});
      rows += tokens;
      position += tokens;
    }
  }
}

}  // namespace kvrelay
