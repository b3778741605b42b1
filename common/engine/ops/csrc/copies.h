// Copies many pieces between pages and memory that other processes may write to at any time.
// So a piece is always checksummed in a private buffer, which is small enough to stay in cache.
#pragma once

#include "buffers.h"

namespace kvrelay {

// The same layers of several blocks. A block's pieces lie end to end from its offset in `memory`.
struct Copy {
  int first_layer, layers;
  std::vector<int> pages;
  std::vector<uint64_t> seeds;  // of each block's checksums, before the layer is mixed in
  std::vector<size_t> offsets;
  char* memory;
  size_t memory_bytes;
};

// Pieces that lie end to end, on their way to or from a GPU. A "page" is a block's place among them.
struct StagedPieces {
  char* start;
  size_t bytes, each_bytes;
  int first_layer, layers;

  size_t piece_bytes() const { return each_bytes; }
  void read(int layer, int page, char* piece) const;
  void write(int layer, int page, const char* piece);

 private:
  char* find(int layer, int page) const;
};

// `Kv` is Pages or StagedPieces. Returns the pieces' checksums, block by block.
template <class Kv>
std::vector<uint64_t> copy_out(const Kv& kv, const Copy& copy);

// Returns the places in `copy.pages` of blocks that have a corrupt piece. No such piece is written.
template <class Kv>
std::vector<int> copy_in(Kv& kv, const Copy& copy, const std::vector<uint64_t>& checksums);

}  // namespace kvrelay
