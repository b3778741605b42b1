// Each instruction set's way to multiply codes by int8 inputs. Integer sums are exact, so all the
// ways give the same result.
//
// A Dot sums a span, of kSpanQuads quads, in chains of kChainQuads. It takes each quad as kWords
// vectors of weights, made by `widen`, and as many words of inputs. Codes are unsigned, so a chain
// begins at a `start` that takes away their zero. `total` turns a chain's sum into int32.
#pragma once

#include <type_traits>

#include "vec.h"

namespace kvrelay {
namespace {

#if defined(KVRELAY_AVX512)
#define X86(name, ...) (Floats) _mm512_##name(__VA_ARGS__)
using Register = __m512i;
#elif defined(KVRELAY_AVX2)
#define X86(name, ...) (Floats) _mm256_##name(__VA_ARGS__)
using Register = __m256i;
#endif

// Without vector instructions these steps are long, and inlining them takes minutes to compile.
#if defined(X86) || defined(KVRELAY_NEON)
#define STEP INLINE
#else
#define STEP __attribute__((noinline))
#endif

// How many panels a tile of kTileRows rows has the registers for.
constexpr int kQuantizedWidth = kRegisters == 1 ? 2 : 1;

// Loads sixteen int8 values, each into a lane.
STEP Vec load_bytes(const uint8_t* from) {
#if defined(KVRELAY_AVX512)
  return {{X86(cvtepi8_epi32, _mm_loadu_si128((const __m128i*)from))}};
#elif defined(KVRELAY_AVX2)
  EACH_PART(X86(cvtepi8_epi32, _mm_loadl_epi64((const __m128i*)(from + 8 * i))));
#else
  int32_t lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = static_cast<int8_t>(from[i]);
  return load(lanes);
#endif
}

// Stores sixteen inputs, which must fit int8, as a Dot with `Words` words for a quad takes them.
// With two, they are int16: the quad's even inputs, and then its odd ones.
template <int Words>
INLINE void store_inputs(void* to, Vec v) {
#if defined(X86)
#if defined(KVRELAY_AVX512)
  const __m256i halves = _mm512_cvtepi32_epi16((Register)v.part[0]);
#else
  const __m256i packed = _mm256_packs_epi32((Register)v.part[0], (Register)v.part[1]);
  const __m256i halves = _mm256_permute4x64_epi64(packed, 0xd8);
#endif
  if constexpr (Words == 2) {
    _mm256_storeu_si256((__m256i*)to, _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(halves, 0xd8), 0xd8));
  } else {
    const __m128i high = _mm256_extracti128_si256(halves, 1);
    _mm_storeu_si128((__m128i*)to, _mm_packs_epi16(_mm256_castsi256_si128(halves), high));
  }
#else
  uint32_t lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < kLanes; ++i) static_cast<uint8_t*>(to)[i] = static_cast<uint8_t>(lanes[i]);
#endif
}

STEP Vec load_float16(const void* from) {
#if defined(KVRELAY_AVX512)
  return {{_mm512_cvtph_ps((__m256i)load_half_part(from, 0))}};
#elif defined(KVRELAY_AVX2)
  EACH_PART(_mm256_cvtph_ps((__m128i)load_half_part(from, i)));
#elif defined(KVRELAY_NEON)
  EACH_PART(vcvt_f32_f16((float16x4_t)load_half_part(from, i)));
#else
  // Multiplying corrects the exponent's bias, and normalises a subnormal. Files are checked to be finite.
  const Vec halves = load_halves(from);
  const Vec size = shift_left(halves & broadcast_word(0x7fff), 13) * broadcast(0x1p112f);
  return size | shift_left(halves & broadcast_word(0x8000), 16);
#endif
}

// An E4M3 value's bits, moved into place as a float16's, make a 256th of the value.
STEP Vec load_float8_over_256(const uint8_t* from) {
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
#if defined(X86)
  Shorts halves = (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from));
#else
  Shorts halves;
  for (int i = 0; i < kLanes; ++i) halves[i] = static_cast<int8_t>(from[i]);
#endif
  halves = halves * 128 & ~0x4000;
  return load_float16(&halves);
}

// Replaces each byte, which must be under 16, by that entry of `table`.
STEP Vec look_up(const uint8_t* table, Vec codes) {
#if defined(KVRELAY_AVX512)
  const Register entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  EACH_PART(X86(shuffle_epi8, entries, (Register)codes.part[i]));
#elif defined(KVRELAY_AVX2)
  const Register entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  EACH_PART(X86(shuffle_epi8, entries, (Register)codes.part[i]));
#elif defined(KVRELAY_NEON)
  EACH_PART((Floats)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes.part[i]));
#else
  uint8_t bytes[4 * kLanes];
  store(bytes, codes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load(bytes);
#endif
}

// `by_byte` has the sum of a chain's inputs for each place in a quad.
INLINE uint32_t int32_start(int zero, const int32_t* by_byte) {
  return -zero * (by_byte[0] + by_byte[1] + by_byte[2] + by_byte[3]);
}

#if defined(X86) && !defined(KVRELAY_BYTE_DOT)

// The sum stays in its register, as in `accumulate`.
#define MULTIPLY_ADD(multiply, add)                                            \
  UNROLL for (int i = 0; i < kRegisters; ++i) {                                \
    Floats part = sum.part[i], product;                                        \
    asm(multiply " %3, %2, %1\n\t" add " %1, %0, %0"                           \
        : "+v"(part), "=&v"(product) : "v"(weights.part[i]), "v"(inputs.part[i])); \
    sum.part[i] = part;                                                        \
  }

// For levels within 32 of zero. Each lane keeps two int16 sums. They may wrap on the way, but a
// chain is short enough that they end in range: 16 * 16 * 127 and 8 * 32 * 127 are under 2^15.
template <int SpanQuads, int Reach>
struct NarrowDot {
  static constexpr int kSpanQuads = SpanQuads, kChainQuads = Reach <= 16 ? SpanQuads : 4, kWords = 1;
  static constexpr bool kCanSkipStart = true;  // a start of 0 would cost an addition
  static INLINE Vec widen(Vec codes, int) { return codes; }
  static INLINE uint32_t start(int zero, const int32_t* by_byte) {
    const uint32_t low = -zero * (by_byte[0] + by_byte[1]), high = -zero * (by_byte[2] + by_byte[3]);
    return (low & 0xffff) | high << 16;
  }
  static INLINE Vec multiply(Vec weights, Vec inputs) {
    EACH_PART(X86(maddubs_epi16, (Register)weights.part[i], (Register)inputs.part[i]));
  }
  static INLINE void add(Vec weights, Vec inputs, Vec& sum) { MULTIPLY_ADD("vpmaddubsw", "vpaddw") }
  static INLINE Vec total(Vec sum) {
    EACH_PART(X86(madd_epi16, (Register)sum.part[i], (Register)(0x10001 + Words{})));
  }
};

// Products of whole bytes would saturate vpmaddubsw, so both sides are widened to int16. That takes
// as many instructions as moving the weights' signs to the inputs does, and fewer multiplier slots.
struct WideDot {
  static constexpr int kSpanQuads = 8, kChainQuads = 8, kWords = 2;
  static constexpr bool kCanSkipStart = false;
  static INLINE Vec widen(Vec codes, int word) {
    if (word == 0) return codes & broadcast_word(0x00ff00ff);
    EACH_PART(X86(srli_epi16, (Register)codes.part[i], 8));
  }
  static INLINE uint32_t start(int zero, const int32_t* by_byte) { return int32_start(zero, by_byte); }
  static INLINE void add(Vec weights, Vec inputs, Vec& sum) { MULTIPLY_ADD("vpmaddwd", "vpaddd") }
  static INLINE Vec total(Vec sum) { return sum; }
};

#else

// Four products of bytes are added to an int32 at once. Arm's bytes are signed on both sides, so
// there `Wide` codes are moved down by 128 first.
template <int SpanQuads, bool Wide>
struct ByteDot {
  static constexpr int kSpanQuads = SpanQuads, kChainQuads = SpanQuads, kWords = 1;
  static constexpr bool kCanSkipStart = false;
#if defined(KVRELAY_NEON)
  static constexpr uint32_t kMoved = Wide ? 128 : 0;
#else
  static constexpr uint32_t kMoved = 0;
#endif
  static INLINE Vec widen(Vec codes, int) { EACH_PART((Floats)((Words)codes.part[i] ^ kMoved * 0x01010101)); }
  static INLINE uint32_t start(int zero, const int32_t* by_byte) {
    return int32_start(zero - static_cast<int>(kMoved), by_byte);
  }
  static STEP void add(const Vec& weights, const Vec& inputs, Vec& sum) {
    UNROLL for (int i = 0; i < kRegisters; ++i) {
      Ints part = (Ints)sum.part[i];
#if defined(X86)
      asm("vpdpbusd %2, %1, %0" : "+v"(part) : "v"(weights.part[i]), "v"(inputs.part[i]));
#elif defined(KVRELAY_BYTE_DOT)
      part = vdotq_s32(part, (int8x16_t)weights.part[i], (int8x16_t)inputs.part[i]);
#elif defined(KVRELAY_NEON)
      const int8x16_t a = (int8x16_t)weights.part[i], b = (int8x16_t)inputs.part[i];
      const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
      part = vpadalq_s16(part, vpaddq_s16(low, vmull_high_s8(a, b)));
#else
      UNROLL for (int bit = 0; bit < 32; bit += 8) {
        part += (Ints)((Words)weights.part[i] >> bit & 255) * ((Ints)((Words)inputs.part[i] << (24 - bit)) >> 24);
      }
#endif
      sum.part[i] = (Floats)part;
    }
  }
  static INLINE Vec total(Vec sum) { return sum; }
};

template <int SpanQuads, int Reach>
using NarrowDot = ByteDot<SpanQuads, false>;
using WideDot = ByteDot<8, true>;

#endif

// Float codes take the inputs as they are, and add their products in order.
struct FloatDot {
  static constexpr int kSpanQuads = 8, kChainQuads = 8, kWords = 4;
  static constexpr bool kCanSkipStart = false;
  static INLINE Vec widen(Vec codes, int) { return codes; }
  static STEP void add(const Vec& weights, const Vec& inputs, Vec& sum) { accumulate(inputs, weights, sum); }
  static INLINE Vec total(Vec sum) { return sum; }
};

}  // namespace
}  // namespace kvrelay
