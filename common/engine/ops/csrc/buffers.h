// The memory that ops read and write.
#pragma once

#include <vector>

#include "kernels.h"

namespace kvrelay {

constexpr int divide_up(int count, int size) { return (count + size - 1) / size; }

// Throws std::invalid_argument unless `holds`.
void require(bool holds, const char* problem);

// An anonymous mapping: it starts zeroed, and takes no physical memory until it is touched.
class Memory {
 public:
  explicit Memory(size_t bytes);
  Memory(const Memory&) = delete;
  ~Memory();
  void* data() const { return data_; }
  size_t size() const { return bytes_; }

 private:
  size_t bytes_;
  void* data_;
};

struct Rows {
  Rows(int capacity, int width);
  const int capacity;
  Memory memory;
  const RowsView view;
};

struct Operand {
  Operand(const Kernels& kernels, int capacity, int width, bool float32);
  const Kernels& kernels;
  const int capacity;
  Memory memory;
  const OperandView view;
};

// Paged KV for every layer. `read` and `write` convert pieces to and from the wire's layout, which
// common/kv/layout.py defines. For kState, `head_dim` is the number of floats in a layer's state.
class Pages {
 public:
  Pages(int layers, int count, int kv_heads, int head_dim, KvKind kind = KvKind::kPlain);
  PagesView layer(int index) const;
  int count() const { return count_; }
  size_t piece_bytes() const;
  void read(int layer, int page, char* piece) const;
  void write(int layer, int page, const char* piece);

 private:
  PagesView checked(int layer, int page) const;

  const int layers_, count_;
  const PagesView shape_;
  const size_t layer_words_;
  Memory memory_;
};

// The tokens of one step: for each sequence, where they start, how many, its pages, and whether
// each of them attends only to earlier ones or to them all.
struct Batch {
  Batch(const std::vector<int>& starts, const std::vector<int>& counts,
        std::vector<std::vector<int>> page_tables, const std::vector<bool>& causal);
  Batch(const Batch&) = delete;
  const std::vector<std::vector<int>> tables;
  std::vector<Run> runs;
  int rows = 0, end_position = 0, end_page = 0;
};

}  // namespace kvrelay
