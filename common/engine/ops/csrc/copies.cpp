#include "copies.h"

#include <algorithm>
#include <cstring>

#include "checksum.h"

namespace kvrelay {
namespace {

// Linux maps this much around a page that is read, but only the one page that is written.
constexpr size_t kFaultAroundBytes = 64 << 10;
// A smaller share of a copy does not repay waking a thread.
constexpr size_t kThreadBytes = 512 << 10;

void check(const Copy& copy, size_t piece_bytes) {
  require(piece_bytes >= kMinChecksumBytes, "these pieces are too small to checksum here");
  require(copy.layers >= 0 && copy.seeds.size() == copy.pages.size() &&
              copy.offsets.size() == copy.pages.size(),
          "a block needs a page, a seed and an offset");
  for (size_t offset : copy.offsets) {
    require(offset <= copy.memory_bytes && copy.layers * piece_bytes <= copy.memory_bytes - offset,
            "a piece lies outside the memory");
  }
}

void map_by_reading(const char* start, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kFaultAroundBytes) {
    static_cast<void>(*static_cast<const volatile char*>(start + at));
  }
}

// Calls `move(own, shared)` with each piece's two places, and returns the checksums of its own.
template <class Move>
std::vector<uint64_t> move_staged(const StagedPieces& staged, const Copy& copy, const Move& move) {
  const size_t bytes = staged.piece_bytes;
  check(copy, bytes);
  for (int page : copy.pages) {
    require(page >= 0 && (page + size_t{1}) * copy.layers <= staged.bytes / bytes, "no such piece");
  }
  std::vector<uint64_t> checksums(copy.pages.size() * copy.layers);
  const auto task = [&](int piece, int) {
    const size_t block = piece / copy.layers, nth = piece % copy.layers;
    char* own = staged.start + (static_cast<size_t>(copy.pages[block]) * copy.layers + nth) * bytes;
    move(own, copy.memory + copy.offsets[block] + nth * bytes);
    checksums[piece] = checksum(own, bytes, copy.seeds[block] ^ (copy.first_layer + nth));
  };
  Pool& pool = staged.copiers->pool;
  const size_t threads = std::clamp<size_t>(checksums.size() * bytes / kThreadBytes, 1, pool.size());
  std::lock_guard lock(staged.copiers->in_use);
  pool.run(static_cast<int>(checksums.size()), static_cast<int>(threads), task);
  return checksums;
}

}  // namespace

std::vector<uint64_t> copy_out(const Pages& kv, const Copy& copy) {
  const size_t bytes = kv.piece_bytes();
  check(copy, bytes);
  std::vector<char> own(bytes);
  std::vector<uint64_t> checksums;
  checksums.reserve(copy.pages.size() * copy.layers);
  for (size_t block = 0; block < copy.pages.size(); ++block) {
    char* piece = copy.memory + copy.offsets[block];
    map_by_reading(piece, copy.layers * bytes);
    for (int layer = copy.first_layer; layer < copy.first_layer + copy.layers; ++layer) {
      kv.read(layer, copy.pages[block], own.data());
      checksums.push_back(checksum(own.data(), bytes, copy.seeds[block] ^ layer));
      std::memcpy(piece, own.data(), bytes);
      piece += bytes;
    }
  }
  return checksums;
}

std::vector<int> copy_in(Pages& kv, const Copy& copy, const std::vector<uint64_t>& checksums) {
  const size_t bytes = kv.piece_bytes();
  check(copy, bytes);
  require(checksums.size() == copy.pages.size() * copy.layers, "a piece needs a checksum");
  std::vector<char> own(bytes);
  std::vector<int> corrupt;
  for (size_t block = 0; block < copy.pages.size(); ++block) {
    for (int nth = 0; nth < copy.layers; ++nth) {
      const int layer = copy.first_layer + nth;
      std::memcpy(own.data(), copy.memory + copy.offsets[block] + nth * bytes, bytes);
      const uint64_t found = checksum(own.data(), bytes, copy.seeds[block] ^ layer);
      if (found != checksums[block * copy.layers + nth]) {
        corrupt.push_back(static_cast<int>(block));
        break;
      }
      kv.write(layer, copy.pages[block], own.data());
    }
  }
  return corrupt;
}

std::vector<uint64_t> copy_out(const StagedPieces& staged, const Copy& copy) {
  return move_staged(staged, copy, [&](const char* own, char* shared) {
    map_by_reading(shared, staged.piece_bytes);
    std::memcpy(shared, own, staged.piece_bytes);
  });
}

std::vector<int> copy_in(StagedPieces& staged, const Copy& copy,
                         const std::vector<uint64_t>& checksums) {
  require(checksums.size() == copy.pages.size() * copy.layers, "a piece needs a checksum");
  const auto found = move_staged(staged, copy, [&](char* own, const char* shared) {
    std::memcpy(own, shared, staged.piece_bytes);
  });
  std::vector<int> corrupt;
  for (size_t block = 0; block < copy.pages.size(); ++block) {
    const auto first = found.begin() + block * copy.layers;
    if (!std::equal(first, first + copy.layers, checksums.begin() + block * copy.layers)) {
      corrupt.push_back(static_cast<int>(block));
    }
  }
  return corrupt;
}

}  // namespace kvrelay
