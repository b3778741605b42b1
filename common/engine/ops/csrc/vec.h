// A vector of 16 floats, made of as many registers as the instruction set needs.
// Only this file and dots.h know which instruction set they are compiled for.
#pragma once

#include <cstring>

#include "kernels.h"

#if defined(KVRELAY_AVX512) || defined(KVRELAY_AVX2)
#include <immintrin.h>
#elif defined(KVRELAY_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

// The namespace is unnamed so that the linker never substitutes one instruction set's copy of an
// inline function for another's.
namespace kvrelay {
namespace {

// A matmul tile is kTileRows rows by tile_width(rows) vectors: what the registers can hold.
#if defined(KVRELAY_AVX512)
constexpr int kRegisterLanes = 16, kTileRows = 8;
constexpr int tile_width(int rows) { return rows <= 3 ? 6 : rows <= 6 ? 4 : 3; }
#elif defined(KVRELAY_AVX2)
constexpr int kRegisterLanes = 8, kTileRows = 6;
constexpr int tile_width(int rows) { return rows == 1 ? 6 : rows == 2 ? 2 : 1; }
#elif defined(KVRELAY_NEON)
constexpr int kRegisterLanes = 4, kTileRows = 6;
constexpr int tile_width(int rows) { return rows == 1 ? 4 : rows <= 3 ? 2 : 1; }
#else
constexpr int kRegisterLanes = 4, kTileRows = 2;
constexpr int tile_width(int rows) { return rows == 1 ? 2 : 1; }
#endif

// A product of up to this many rows is so bound by memory bandwidth that reading compressed weights
// saves more time than expanding them costs.
#if defined(KVRELAY_BF16_DOT)
constexpr int kCompressedRows = 8;
#elif defined(KVRELAY_AVX512)
constexpr int kCompressedRows = 4;
#elif defined(KVRELAY_AVX2)
constexpr int kCompressedRows = 2;
#else
constexpr int kCompressedRows = 0;
#endif

// kPairedOperand says whether matmul inputs are stored as bf16 pairs, or as float32. vdpbf16ps
// needs pairs. The portable kernels use them too, so that the layout is tested on every machine.
#if defined(KVRELAY_BF16_DOT) || defined(KVRELAY_PORTABLE)
constexpr bool kPairedOperand = true;
using Element = uint16_t;
#else
constexpr bool kPairedOperand = false;
using Element = float;
#endif

constexpr int kRegisters = kLanes / kRegisterLanes;
typedef float Floats __attribute__((vector_size(kRegisterLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kRegisterLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kRegisterLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kRegisterLanes * 2)));

INLINE Floats splat(float x) { return x - Floats{}; }

INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(KVRELAY_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(KVRELAY_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(KVRELAY_NEON)
  return vfmaq_f32(c, a, b);
#else
  UNROLL for (int i = 0; i < kRegisterLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

struct Vec {
  Floats part[kRegisters];
};

// sum = fma(a, b, sum). On x86 the compiler is told to keep the sum in place: left to choose
// among the three forms of FMA, it shuffles a tile's sums between registers.
INLINE void accumulate(Vec a, Vec b, Vec& sum) {
  UNROLL for (int i = 0; i < kRegisters; ++i) {
#if defined(KVRELAY_AVX512) || defined(KVRELAY_AVX2)
    Floats part = sum.part[i];
    asm("vfmadd231ps %2, %1, %0" : "+v"(part) : "v"(a.part[i]), "v"(b.part[i]));
    sum.part[i] = part;
#else
    sum.part[i] = fused(a.part[i], b.part[i], sum.part[i]);
#endif
  }
}

#define EACH_PART(expression)                                              \
  Vec result;                                                              \
  UNROLL for (int i = 0; i < kRegisters; ++i) result.part[i] = expression; \
  return result

INLINE Floats load_part(const void* from, int index) {
  Floats part;
  std::memcpy(&part, static_cast<const char*>(from) + index * sizeof part, sizeof part);
  return part;
}

INLINE Vec load(const void* from) { EACH_PART(load_part(from, i)); }
INLINE Vec broadcast(float x) { EACH_PART(splat(x)); }
INLINE Vec broadcast_word(uint32_t x) { EACH_PART((Floats)(x + Words{})); }
INLINE Vec operator+(Vec a, Vec b) { EACH_PART(a.part[i] + b.part[i]); }
INLINE Vec operator-(Vec a, Vec b) { EACH_PART(a.part[i] - b.part[i]); }
INLINE Vec operator*(Vec a, Vec b) { EACH_PART(a.part[i] * b.part[i]); }
INLINE Vec operator/(Vec a, Vec b) { EACH_PART(a.part[i] / b.part[i]); }
INLINE Vec operator&(Vec a, Vec b) { EACH_PART((Floats)((Words)a.part[i] & (Words)b.part[i])); }
INLINE Vec operator|(Vec a, Vec b) { EACH_PART((Floats)((Words)a.part[i] | (Words)b.part[i])); }
INLINE Vec add_words(Vec a, Vec b) { EACH_PART((Floats)((Words)a.part[i] + (Words)b.part[i])); }
INLINE Vec shift_left(Vec a, int bits) { EACH_PART((Floats)((Words)a.part[i] << bits)); }
INLINE Vec shift_right(Vec a, int bits) { EACH_PART((Floats)((Words)a.part[i] >> bits)); }
INLINE Vec fma(Vec a, Vec b, Vec c) { EACH_PART(fused(a.part[i], b.part[i], c.part[i])); }
// `max` and `min` return `b` when either argument is NaN.
INLINE Vec max(Vec a, Vec b) { EACH_PART(a.part[i] > b.part[i] ? a.part[i] : b.part[i]); }
INLINE Vec min(Vec a, Vec b) { EACH_PART(a.part[i] < b.part[i] ? a.part[i] : b.part[i]); }
// Lanes where a < b, comparing their bits as integers, come from `yes`; others from `no`.
INLINE Vec where_less(Vec a, Vec b, Vec yes, Vec no) {
  EACH_PART((Ints)a.part[i] < (Ints)b.part[i] ? yes.part[i] : no.part[i]);
}

INLINE Halves load_half_part(const void* from, int index) {
  Halves part;
  std::memcpy(&part, static_cast<const char*>(from) + index * sizeof part, sizeof part);
  return part;
}

// Loads sixteen 16-bit values, and zero-extends each into a lane.
INLINE Vec load_halves(const void* from) {
#if defined(KVRELAY_AVX512)
  return {{(Floats)_mm512_cvtepu16_epi32((__m256i)load_half_part(from, 0))}};
#else
  EACH_PART((Floats) __builtin_convertvector(load_half_part(from, i), Words));
#endif
}
INLINE Vec to_floats(Vec ints) { EACH_PART(__builtin_convertvector((Ints)ints.part[i], Floats)); }
INLINE Vec top_byte_as_float(Vec a) {
  EACH_PART(__builtin_convertvector((Ints)a.part[i] >> 24, Floats));
}

INLINE Vec high_half(Vec pairs) { return pairs & broadcast_word(0xffff0000u); }
INLINE Vec low_half(Vec pairs) { return shift_left(pairs, 16); }

INLINE void store(void* to, Vec v) {
  UNROLL for (int i = 0; i < kRegisters; ++i) {
    std::memcpy(static_cast<char*>(to) + i * sizeof(Floats), &v.part[i], sizeof(Floats));
  }
}

INLINE Vec load_elements(const Element* from) {
  return kPairedOperand ? shift_left(load_halves(from), 16) : load(from);
}

// Stores `v` as matmul input. If an Element is 16 bits, `v` must already be rounded to bf16.
INLINE void store_elements(Element* to, Vec v) {
  if constexpr (kPairedOperand) {
    UNROLL for (int i = 0; i < kRegisters; ++i) {
      const Halves halves = __builtin_convertvector((Words)v.part[i] >> 16, Halves);
      std::memcpy(to + i * kRegisterLanes, &halves, sizeof halves);
    }
  } else {
    store(to, v);
  }
}

// Adds the product of the high halves, then of the low ones: vdpbf16ps's documented order.
// A product of two bf16 values is exact in float32, so fusing it or not makes no difference.
INLINE Vec dot_pairs(Vec a, Vec b, Vec sum) {
#if defined(KVRELAY_BF16_DOT)
  Floats part = sum.part[0];  // kept in place, as in `accumulate`
  asm("vdpbf16ps %2, %1, %0" : "+v"(part) : "v"(a.part[0]), "v"(b.part[0]));
  return {{part}};
#else
  return (sum + high_half(a) * high_half(b)) + low_half(a) * low_half(b);
#endif
}

INLINE float max_lane(Vec v) {
#if defined(KVRELAY_AVX512)
  return _mm512_reduce_max_ps(v.part[0]);
#else
  Floats best = v.part[0];
  UNROLL for (int i = 1; i < kRegisters; ++i) best = v.part[i] > best ? v.part[i] : best;
  float result = best[0];
  UNROLL for (int i = 1; i < kRegisterLanes; ++i) result = best[i] > result ? best[i] : result;
  return result;
#endif
}

}  // namespace
}  // namespace kvrelay
