// The AVX-512 VNNI kernels, but with AMX for the integer sums of a quantised product of many rows.
// AMX's bf16 product is not used, since it does not add in the fixed order.
#include "amx_inputs.h"
#include "quantized_matmul.h"

namespace kvrelay {

extern const Kernels avx512_vnni_kernels;

namespace {

// Tiles 0 to 3 hold dot products, 4 and 5 hold inputs, and 6 and 7 hold weights.
constexpr int kInFlight = 4, kInputTile = 4, kWeightTile = 6;

void configure_tiles(int span) {
  struct alignas(64) {
    uint8_t palette = 1, unused[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 0, 0, 64, 64};
    uint8_t rows[16] = {kAmxRows, kAmxRows, kAmxRows, kAmxRows, kAmxRows, kAmxRows};
  } wanted, found;
  wanted.row_bytes[kInputTile] = wanted.row_bytes[kInputTile + 1] = span;
  wanted.rows[kWeightTile] = wanted.rows[kWeightTile + 1] = span / 4;
  // Loading is slow, and another library may have used this thread's tiles since the last time.
  asm volatile("sttilecfg %0" : "=m"(found));
  if (std::memcmp(&wanted, &found, sizeof found)) asm volatile("ldtilecfg %0" : : "m"(wanted));
}

// GCC's intrinsics for tiles do not tell it that they touch memory. `tile` must become a constant.
INLINE void start_dots(int tile, const int8_t* inputs, const uint32_t* weights) {
#define START(dots, x, w)                                                            \
  asm volatile("tileloadd (%0,%1), %%tmm" #x "\n\ttileloadd (%2,%3), %%tmm" #w "\n\t" \
               "tilezero %%tmm" #dots "\n\ttdpbssd %%tmm" #w ", %%tmm" #x ", %%tmm" #dots \
               : : "r"(inputs), "r"(long{kGroup}), "r"(weights), "r"(64L) : "memory")
  if (tile == 0) START(0, 4, 6);
  if (tile == 1) START(1, 5, 7);
  if (tile == 2) START(2, 4, 6);
  if (tile == 3) START(3, 5, 7);
}

INLINE void store_dots(int tile, void* to) {
#define STORE(dots) asm volatile("tilestored %%tmm" #dots ", (%0,%1)" : : "r"(to), "r"(64L) : "memory")
  if (tile == 0) STORE(0);
  if (tile == 1) STORE(1);
  if (tile == 2) STORE(2);
  if (tile == 3) STORE(3);
}

// A strip of one panel: its signed levels, as quads, and their factors.
struct alignas(64) Levels {
  uint32_t quads[kStrip / 4][kLanes];
  Factors factors;
};

template <class Codes>
__attribute__((noinline)) void unpack_levels(const Format& format, const uint8_t* strip, int groups, Levels& out) {
  out.factors.read(format, strip);
  strip += format.header_bytes;
  const Register zero = _mm512_set1_epi8(static_cast<char>(format.zero));
  for (int group = 0; group < groups; ++group, strip += Codes::kBytes) {
    Vec codes[8];
    UNROLL for (int quad = 0; quad < 8; ++quad) codes[quad] = Codes::read(format, strip, quad, 0);
    UNROLL for (int quad = 0; quad < 8; ++quad) {
      store(out.quads[8 * group + quad], {{X86(sub_epi8, (Register)codes[quad].part[0], zero)}});
    }
  }
}

// While AMX works, only one port multiplies floats, and converting an integer needs that port too.
// Added to kRoundingShift's bits, an integer is a float already, and the FMA that scales it takes
// the shift away again. That is exact if the scale has at most 22 bits, as a float16 times a byte has.
template <bool ShortScale>
INLINE Vec scaled(Vec dots, Vec scale) {
  if constexpr (!ShortScale) return to_floats(dots) * scale;
  return fma(add_words(dots, broadcast_word(kRoundingShiftBits)), scale, scale * broadcast(-kRoundingShift));
}

struct StripWork {
  const InputTile* x;
  const Levels* levels;
  int tiles, panels, spans;
  const uint8_t* next[2];  // each span prefetches `lines` of each panel from here
  int lines;
  float* totals;
};

// Where AMX has got to. It runs two turns of kInFlight spans ahead of the floats, since its results
// are slow to come.
template <int Span>
struct Lead {
  const InputTile* x;
  const Levels* levels;
  int tiles, panels, spans;
  int panel = 0, first = 0;

  INLINE void start(int at) const {
    constexpr unsigned kSpans = kGroup / Span;
    if (tiles <= 0) return;
    const int8_t* inputs = x[first / kSpans + at / kSpans].codes[0] + at % kSpans * Span;
    start_dots(at, inputs, levels[panel].quads[first * (Span / 4)] + at * (Span / 4) * kLanes);
  }
  INLINE void next_turn() {
    if ((first += kInFlight) < spans) return;
    first = 0;
    if (++panel == panels) panel = 0, x += kStripGroups, --tiles;
  }
};

template <int Span, bool HasOffset, bool ShortScale>
__attribute__((noinline)) void multiply_tiles(const StripWork& work) {
  constexpr unsigned kSpans = kGroup / Span;
  const int spans = work.spans, lines = work.lines;
  alignas(64) int32_t dots[kInFlight][kAmxRows][kLanes];
  Lead<Span> lead{work.x, work.levels, work.tiles, work.panels, spans};
  UNROLL for (int at = 0; at < kInFlight; ++at) lead.start(at);
  lead.next_turn();
  UNROLL for (int at = 0; at < kInFlight; ++at) store_dots(at, dots[at]), lead.start(at);

  for (int tile = 0; tile < work.tiles; ++tile) {
    const InputTile* x = work.x + tile * kStripGroups;
    for (int panel = 0; panel < work.panels; ++panel) {
      const Factors& factors = work.levels[panel].factors;
      const uint8_t* fetched = work.next[panel] + tile * spans * lines * 64;
      float* const kept = work.totals + (4 * tile + panel) * kTileStep;
      const auto place = [](int r) { return r / kTileRows * 2 * kTileStep + r % kTileRows * kLanes; };
      Vec totals[kAmxRows];
      UNROLL for (int r = 0; r < kAmxRows; ++r) totals[r] = load(kept + place(r));
      for (int first = 0; first < spans; first += kInFlight) {
        lead.next_turn();
        UNROLL for (int at = 0; at < kInFlight; ++at) {
          if (first + at < spans) {
            for (int line = 0; line < lines; ++line, fetched += 64) __builtin_prefetch(fetched, 0, 2);
            const InputTile& inputs = x[first / kSpans + at / kSpans];
            const Vec scale = load(factors.scale[first + at]), offset = load(factors.offset[first + at]);
            UNROLL for (int r = 0; r < kAmxRows; ++r) {
              totals[r] = fma(scaled<ShortScale>(load(dots[at][r]), scale), broadcast(inputs.scales[r]), totals[r]);
              if (HasOffset) totals[r] = fma(offset, broadcast(inputs.sums[at % kSpans][r]), totals[r]);
            }
          }
          store_dots(at, dots[at]), lead.start(at);
        }
      }
      UNROLL for (int r = 0; r < kAmxRows; ++r) store(kept + place(r), totals[r]);
    }
  }
}

template <bool HasOffset>
auto tiles_kernel(const Format& format) {
  if (format.scale_type != FloatType::kFloat16) return multiply_tiles<kGroup, HasOffset, false>;
  return format.span == kGroup ? multiply_tiles<kGroup, HasOffset, true> : multiply_tiles<16, HasOffset, true>;
}

void multiply_panels_with_amx(const LinearArgs& args, int row, int rows, int panel, int panels, float* totals) {
  const Side* sides = args.weight.sides + panel % 2;
  const Format& format = *sides->format;
  const auto unpack = with_kernel(format, [](auto codes, auto) { return unpack_levels<decltype(codes)>; });
  const auto multiply = format.offset == Offset::kNone ? tiles_kernel<false>(format) : tiles_kernel<true>(format);
  const int strip_bytes = format.header_bytes + kStripGroups * format.bits * 64;
  configure_tiles(format.span);
  Levels levels[2];
  StripWork work{static_cast<const InputTile*>(args.inputs[panel % 2]), levels, amx_tiles(rows), panels};
  work.x += row / kAmxRows * kStripGroups, work.totals = totals;
  std::memset(totals, 0, sizeof(float) * 4 * kTileStep * work.tiles);
  for (int first = 0; first < args.weight.groups(); first += kStripGroups) {
    const int groups = smaller(kStripGroups, args.weight.groups() - first);
    for (int c = 0; c < panels; ++c) {
      const uint8_t* strip = sides[c].panel(panel) + first / kStripGroups * strip_bytes;
      unpack(format, strip, groups, levels[c]);
      work.next[c] = strip + format.header_bytes + groups * format.bits * 64 + kPrefetchLead;
    }
    work.spans = groups * kGroup / format.span;
    work.lines = (strip_bytes / 64 + work.spans * work.tiles - 1) / (work.spans * work.tiles);
    multiply(work);
    work.x += amx_tiles(args.rows) * kStripGroups;
  }
}

// With fewer rows, filling AMX's pipeline for each strip costs more than it saves.
bool suits_amx(const LinearArgs& args) {
  const auto has_integers = [&](int side) { return args.weight.sides[side].format->float_codes == FloatType::kNone; };
  return args.rows >= 2 * kAmxRows && has_integers(0) && has_integers(1);
}

}  // namespace

// A function, since a table that was filled at start-up would run AVX-512 on every processor.
const Kernels& avx512_amx_kernels() {
  static const Kernels kernels = [] {
    Kernels own = avx512_vnni_kernels;
    own.name = "avx512_amx";
    own.quantized_tile_rows = kAmxRows;
    own.input_bytes = [](const Format& format, int groups, int rows) {
      const size_t plain = avx512_vnni_kernels.input_bytes(format, groups, rows);
      const size_t tiled = sizeof(InputTile) * amx_tiles(rows) * padded_groups(groups);
      return plain > tiled ? plain : tiled;
    };
    own.prepare_inputs = [](const LinearArgs& args, int side, int row, int end_row) {
      suits_amx(args) ? prepare_tile(args, side, row) : avx512_vnni_kernels.prepare_inputs(args, side, row, end_row);
    };
    own.linear_quantized = [](const LinearArgs& args, int row, int end_row, int panel) {
      const auto linear = suits_amx(args) ? linear_quantized<multiply_panels_with_amx> : avx512_vnni_kernels.linear_quantized;
      linear(args, row, end_row, panel);
    };
    return own;
  }();
  return kernels;
}

}  // namespace kvrelay
