// Copies many pieces between pages and memory that other processes may write to at any time.
// So a piece is always checksummed in private memory, while it is still in cache.
#pragma once

#include "buffers.h"
#include "pool.h"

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

// One core copies and checksums far less than a GPU's bus carries, so these threads share a copy.
struct Copiers {
  explicit Copiers(int threads) : pool(threads) {}
  Pool pool;
  std::mutex in_use;
};

// Pieces that lie end to end, on their way to or from a GPU. A "page" is a block's place among them.
struct StagedPieces {
  char* start;
  size_t bytes, piece_bytes;
  Copiers* copiers;
};

std::vector<uint64_t> copy_out(const StagedPieces& staged, const Copy& copy);

// Corrupt pieces are staged too, so the caller must leave their blocks out.
std::vector<int> copy_in(StagedPieces& staged, const Copy& copy,
                         const std::vector<uint64_t>& checksums);

}  // namespace kvrelay
