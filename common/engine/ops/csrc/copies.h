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

// Returns the pieces' checksums, block by block.
std::vector<uint64_t> copy_out(const Pages& kv, const Copy& copy);

// Returns the places in `copy.pages` of blocks that have a corrupt piece. No such piece is written.
std::vector<int> copy_in(Pages& kv, const Copy& copy, const std::vector<uint64_t>& checksums);

}  // namespace kvrelay
