// Follows the section on large inputs in xxHash's doc/xxhash_spec.md, whose constants these are.
#include "checksum.h"

#include <cstring>

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace kvrelay {
namespace {

constexpr int kSecretWords = 24, kSecretBytes = 8 * kSecretWords;
constexpr uint64_t kSecret[kSecretWords] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af,
};
constexpr uint64_t kPrime32 = 0x9e3779b1, kPrime64 = 0x9e3779b185ebca87;
constexpr size_t kStripeBytes = 64, kRoundStripes = 16;

// Two of the eight sums. Every x86-64 and Arm processor has registers of this width.
typedef uint64_t Pair __attribute__((vector_size(16)));

Pair pair_at(const char* bytes) {
  Pair pair;
  std::memcpy(&pair, bytes, sizeof pair);
  return pair;
}

// Multiplies the two halves of each word. Compilers would multiply all 64 bits instead.
Pair multiply_halves(Pair words) {
#if defined(__SSE2__)
  return (Pair)_mm_mul_epu32((__m128i)words, (__m128i)(words >> 32));
#elif defined(__aarch64__)
  return (Pair)vmull_u32(vmovn_u64((uint64x2_t)words), vshrn_n_u64((uint64x2_t)words, 32));
#else
  return (words & 0xffffffff) * (words >> 32);
#endif
}

// Adds `count` stripes. The secret moves on by one word with each.
inline void add_stripes(Pair* sums, const char* stripe, size_t count, const char* secret) {
  // A word is added to its neighbour's sum. Sums commute, so one swap at the end does for all.
  Pair products[4] = {}, plain[4] = {};
  for (; count > 0; --count, stripe += kStripeBytes, secret += 8) {
    for (int i = 0; i < 4; ++i) {
      const Pair words = pair_at(stripe + 16 * i);
      plain[i] += words;
      products[i] += multiply_halves(words ^ pair_at(secret + 16 * i));
    }
  }
  for (int i = 0; i < 4; ++i) sums[i] += products[i] + Pair{plain[i][1], plain[i][0]};
}

}  // namespace

uint64_t checksum(const char* piece, size_t bytes, uint64_t seed) {
  uint64_t seeded[kSecretWords];
  for (int i = 0; i < kSecretWords; ++i) seeded[i] = kSecret[i] + (i % 2 ? -seed : seed);
  const char* secret = reinterpret_cast<const char*>(seeded);
  const char* secret_end = secret + kSecretBytes - kStripeBytes;
  Pair sums[4] = {{0xc2b2ae3d, kPrime64},
                  {0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9},
                  {0x85ebca77c2b2ae63, 0x85ebca77},
                  {0x27d4eb2f165667c5, kPrime32}};

  // The last stripe is added apart, and may overlap the one before it.
  size_t stripes = (bytes - 1) / kStripeBytes;
  const char* next = piece;
  for (; stripes >= kRoundStripes; stripes -= kRoundStripes, next += kRoundStripes * kStripeBytes) {
    add_stripes(sums, next, kRoundStripes, secret);
    for (int i = 0; i < 4; ++i) {
      sums[i] = (sums[i] ^ sums[i] >> 47 ^ pair_at(secret_end + 16 * i)) * kPrime32;
    }
  }
  add_stripes(sums, next, stripes, secret);
  add_stripes(sums, piece + bytes - kStripeBytes, 1, secret_end - 7);

  uint64_t hash = bytes * kPrime64;
  for (int i = 0; i < 4; ++i) {
    const Pair keyed = sums[i] ^ pair_at(secret + 11 + 16 * i);
    const unsigned __int128 product = static_cast<unsigned __int128>(keyed[0]) * keyed[1];
    hash += static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }
  hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
  return hash ^ hash >> 32;
}

}  // namespace kvrelay
