// Measures one thread's peak multiply rate and read bandwidth, with the kernels' own vector type.
#include "vec.h"

using namespace kvrelay;

// Returns the floating-point operations done.
extern "C" double multiply(long rounds, float* out) {
  constexpr int kSums = kTileRows * tile_width(kTileRows);
  Vec sums[kSums];
  UNROLL for (int i = 0; i < kSums / 2; ++i) sums[2 * i] = sums[2 * i + 1] = load(out);
  const Vec factor = load(out);
  for (long round = 0; round < rounds; ++round) {
    _Pragma("GCC unroll 32") for (Vec& sum : sums) {
#if defined(KVRELAY_BF16_DOT)
      sum = dot_pairs(factor, factor, sum);
#else
      accumulate(factor, factor, sum);
#endif
#if defined(__aarch64__)
      UNROLL for (Floats& part : sum.part) asm volatile("" : "+w"(part));
#endif
    }
  }
  _Pragma("GCC unroll 32") for (int i = 0; i < kSums; ++i) store(out + i * kLanes, sums[i]);
  return (kPairedOperand ? 4.0 : 2.0) * kLanes * kSums * rounds;
}

// Reads eight streams at once: one alone cannot keep enough requests in flight.
extern "C" double read_memory(const char* data, long bytes, float* out) {
  const long stream = bytes / 8 / 4096 * 4096 - 64 * 9;
  Vec seen = broadcast(0);
  for (long at = 0; at < stream; at += 64) {
    UNROLL for (int i = 0; i < 8; ++i) seen = seen | load(data + i * stream + at);
  }
  store(out, seen);
  return 8.0 * stream;
}
