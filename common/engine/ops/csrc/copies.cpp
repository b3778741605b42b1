#include "copies.h"

#include <cstring>

#include "checksum.h"

namespace kvrelay {
namespace {

// Linux maps this much around a page that is read, but only the one page that is written.
constexpr size_t kFaultAroundBytes = 64 << 10;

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

}  // namespace

char* StagedPieces::find(int layer, int page) const {
  const size_t offset = (static_cast<size_t>(page) * layers + layer - first_layer) * each_bytes;
  require(page >= 0 && first_layer <= layer && layer < first_layer + layers &&
              offset + each_bytes <= bytes,
          "no such piece");
  return start + offset;
}

void StagedPieces::read(int layer, int page, char* piece) const {
  std::memcpy(piece, find(layer, page), each_bytes);
}

void StagedPieces::write(int layer, int page, const char* piece) {
  std::memcpy(find(layer, page), piece, each_bytes);
}

template <class Kv>
std::vector<uint64_t> copy_out(const Kv& kv, const Copy& copy) {
  const size_t bytes = kv.piece_bytes();
  check(copy, bytes);
  std::vector<char> own(bytes);
  std::vector<uint64_t> checksums;
  checksums.reserve(copy.pages.size() * copy.layers);
  for (size_t block = 0; block < copy.pages.size(); ++block) {
    char* piece = copy.memory + copy.offsets[block];
    for (size_t at = 0; at < copy.layers * bytes; at += kFaultAroundBytes) {
      static_cast<void>(*static_cast<volatile char*>(piece + at));
    }
    for (int layer = copy.first_layer; layer < copy.first_layer + copy.layers; ++layer) {
      kv.read(layer, copy.pages[block], own.data());
      checksums.push_back(checksum(own.data(), bytes, copy.seeds[block] ^ layer));
      std::memcpy(piece, own.data(), bytes);
      piece += bytes;
    }
  }
  return checksums;
}

template <class Kv>
std::vector<int> copy_in(Kv& kv, const Copy& copy, const std::vector<uint64_t>& checksums) {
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

template std::vector<uint64_t> copy_out(const Pages&, const Copy&);
template std::vector<uint64_t> copy_out(const StagedPieces&, const Copy&);
template std::vector<int> copy_in(Pages&, const Copy&, const std::vector<uint64_t>&);
template std::vector<int> copy_in(StagedPieces&, const Copy&, const std::vector<uint64_t>&);

}  // namespace kvrelay
