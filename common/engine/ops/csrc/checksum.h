// A piece's checksum: the seeded 64-bit XXH3 that common/kv/pieces.py takes from the xxhash package.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvrelay {

// XXH3 has other algorithms for shorter inputs, which no real model's pieces need.
constexpr size_t kMinChecksumBytes = 241;

uint64_t checksum(const char* piece, size_t bytes, uint64_t seed);

}  // namespace kvrelay
