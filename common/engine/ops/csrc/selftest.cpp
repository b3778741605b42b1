// Prints a digest of every op's output for each instruction set that this processor can run.
// It needs no Python, so it can be cross-compiled and run under an emulator.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "compressor.h"
#include "dispatch.h"
#include "stream.h"

using namespace kvrelay;

namespace {

struct Noise {
  uint64_t state = 1;
  float next() {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return static_cast<float>(state >> 40) * 0x1p-23f - 1.0f;
  }
  void fill(Rows& rows) {
    for (int r = 0; r < rows.capacity; ++r) {
      for (int c = 0; c < rows.view.width; ++c) rows.view.row(r)[c] = next();
    }
  }
};

struct NoisyWeight {
  NoisyWeight(Noise& noise, int outputs, int inputs)
      : words(outputs * inputs / 2), view{words.data(), outputs / kLanes, inputs / kLanes} {
    for (uint32_t& word : words) {
      const float pair[2] = {noise.next() / 2, noise.next() / 2};
      uint32_t bits[2];
      std::memcpy(bits, pair, sizeof bits);
      word = bits[0] >> 16 | (bits[1] & 0xffff0000u);
    }
    codes.resize(compressed_words(view));
    view.compressed = compress(view, codes.data(), whole);
  }
  std::vector<uint32_t> words, codes, whole;
  WeightView view;
};

struct Digest {
  uint64_t value = 14695981039346656037u;
  void add(const void* data, size_t bytes) {
    for (size_t i = 0; i < bytes; ++i) {
      value = (value ^ static_cast<const unsigned char*>(data)[i]) * 1099511628211u;
    }
  }
};

// `unusual` turns on what a Llama lacks: layer norm, a bias and scale, head norms, int8 KV, a
// sliding window, experts and GELU.
uint64_t digest_of(const Kernels& kernels, int threads, bool unusual, bool float32_inputs,
                   bool exact_gelu = false) {
  constexpr int kWidth = 96, kHeads = 6, kKvHeads = 2, kDim = 32, kMlp = 112, kVocab = 1024;
  constexpr int kRows = 290, kPages = 24, kQkv = (kHeads + 2 * kKvHeads) * kDim;
  Noise noise;
  NoisyWeight table(noise, kVocab, kWidth), to_qkv(noise, kQkv, kWidth),
      to_out(noise, kWidth, kHeads * kDim), up(noise, 2 * kMlp, kWidth), down(noise, kWidth, kMlp);
  NoisyWeight plain_up(noise, 128, kWidth);
  up.view.activation = Activation::kSwiglu;
  plain_up.view.activation = exact_gelu ? Activation::kGeluErf : Activation::kGelu;
  Experts experts(std::vector(kWidth, up.view), std::vector(kWidth, down.view),
                  {3, true, 0.5f, true, 4, 2}, std::vector<float>(kWidth));
  Rows head_gain(1, kDim);
  noise.fill(head_gain);
  Rows x(kRows, kWidth), gain(2, kWidth), qkv(kRows, kQkv), logits(kRows, kVocab);
  Rows rope(kPages * kBlockTokens, kDim);
  noise.fill(gain);
  noise.fill(rope);
  if (unusual) to_out.view.bias = gain.view.data, to_out.view.scale = 0.7f;
  Stream stream(kernels, threads, float32_inputs);
  Operand normed = stream.operand(kRows, kWidth), attended = stream.operand(kRows, kHeads * kDim),
          gated = stream.operand(kRows, kMlp);
  Pages pages(1, kPages, kKvHeads, kDim, unusual ? KvKind::kInt8 : KvKind::kPlain);
  std::vector<int> page_table(kPages);
  std::iota(page_table.rbegin(), page_table.rend(), 0);

  std::vector<int32_t> history(kVocab);
  for (int i = 0; i < kVocab; ++i) history[i] = i * i % kVocab;

  Digest digest;
  int position = 0;
  for (int rows : {kRows, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 1}) {
    std::vector<int> tokens;
    std::vector<SamplingParams> params;
    for (int i = position; i < position + rows; ++i) {
      tokens.push_back(i * 37 % kVocab);
      params.push_back({i % 4 * 0.7f, i % 3 * 20, i % 2 ? 0.9 : 1.0, i % 97 / 97.0, 2, {i}});
      if (i % 5) continue;
      params.back().min_p = 0.01f;
      params.back().adjustments =
          LogitAdjustments{{{i + 1, 2.5f}}, history.data(), i, i / 2, 1.3f, 0.2f, 0.4f};
    }
    const Batch batch({position}, {rows}, {page_table}, {true});
    stream.embed(table.view, tokens, 1.5f, false, x);
    stream.norm(x, gain, unusual, 1e-5f, normed, rows);
    stream.linear(normed, to_qkv.view, qkv, rows, Finish::kStore);
    if (unusual) stream.norm_heads(qkv, head_gain, 1e-5f, 0, kHeads, rows);
    stream.rope_and_store(qkv, rope, pages, 0, batch);
    stream.attend(qkv, pages, 0, batch, 0.5f, unusual ? 40 : 0, attended);
    stream.linear(attended, to_out.view, x, rows, Finish::kAdd);
    stream.norm(x, gain, unusual, 1e-5f, normed, rows);
    if (unusual) stream.add_experts(normed, x, experts, x, rows);
    stream.activate(normed, (unusual ? plain_up : up).view, gated, rows);
    stream.linear(gated, down.view, x, rows, Finish::kAdd);
    stream.norm(x, gain, unusual, 1e-5f, normed, rows);
    stream.linear(normed, table.view, logits, rows, Finish::kStore);
    for (const Sample& sample : stream.sample(logits, params)) {
      require(sample.token >= 0 && std::isfinite(sample.logprob), "logits are not finite");
      digest.add(&sample.token, sizeof sample.token);
      digest.add(&sample.logprob, sizeof sample.logprob);
    }
    digest.add(logits.view.data, sizeof(float) * rows * kVocab);
    position += rows;
  }
  return digest.value;
}

// Runs the convolution, both recurrences, every combination, attention with sinks, and the
// activations that the first digest lacks.
uint64_t digest_of_hybrid(const Kernels& kernels, int threads) {
  constexpr int kRows = 70, kWidth = 192, kHeads = 4, kDim = 24, kValues = kHeads * kDim;
  constexpr int kHistory = 3 * 176, kState = kHistory + kHeads * 18 * 32;
  Noise noise;
  Rows x(kRows, kWidth), out(kRows, kValues), taps(5, 168), constants(3, kHeads), rope(kRows, kDim), sinks(1, kHeads);
  for (Rows* rows : {&taps, &constants, &rope, &sinks}) noise.fill(*rows);
  Stream stream(kernels, threads, false);
  Digest digest;
  const auto add = [&](const Rows& rows) {
    stream.run();
    require(std::all_of(rows.view.data, rows.view.row(kRows), [](float value) { return std::isfinite(value); }),
            "a result is not finite");
    digest.add(rows.view.data, sizeof(float) * kRows * rows.view.stride);
  };

  Pages states(1, 2, 1, kState, KvKind::kState);
  const std::vector<Legs> legs{{{0, 1, -1, 0}, {1, kRows - 1, 0, 1}}};
  for (int strengths : {172, -1}) {
    noise.fill(x);
    stream.convolve(x, 0, taps, true, states, 0, legs);
    stream.recur(x, {kHeads, 2, 18, kDim, 0, 36, 72, 168, strengths, kHistory, 0, 9}, constants, states, 0, legs, out);
    add(out);
  }
  for (int how = 0; how <= static_cast<int>(Combine::kSoftCap); ++how) {
    stream.combine(static_cast<Combine>(how), out, 1, 37, x, how, 37, kRows);
    add(out);
  }

  Pages pages(1, 5, 2, kDim);
  const Batch batch({0}, {kRows}, {{0, 1, 2, 3, 4}}, {true});
  Operand attended = stream.operand(kRows, kValues), activated = stream.operand(kRows, kValues);
  stream.rope_and_store(x, rope, pages, 0, batch);
  stream.attend(x, pages, 0, batch, 0.5f, 20, attended, &sinks);
  for (Activation activation : {Activation::kRelu2, Activation::kGeglu, Activation::kClampedSwiglu}) {
    NoisyWeight up(noise, kValues * (activation == Activation::kRelu2 ? 1 : 2), kValues);
    up.view.activation = activation, up.view.gate_slope = 1.7f, up.view.gate_limit = 0.3f;
    stream.activate(attended, up.view, activated, kRows);
    stream.to_rows(activated, out, kRows);
    add(out);
  }
  return digest.value;
}

// Looks rows up in a weight of random bytes, and multiplies by it.
uint64_t digest_of(const Kernels& kernels, int threads, const Format& format) {
  constexpr int kOutputs = 96, kInputs = 608, kGroups = kInputs / kGroup, kRows = 37;
  Noise noise;
  const size_t panel_bytes = format.panel_bytes(kGroups);
  const size_t strip_bytes = format.panel_bytes(kStripGroups);
  std::vector<uint8_t> bytes(kOutputs / kLanes * panel_bytes);
  for (size_t at = 0; at < bytes.size(); ++at) {
    const uint8_t byte = static_cast<int>(noise.next() * 0x1p20f);
    const bool is_float = format.float_codes != FloatType::kNone ||
                          at % panel_bytes % strip_bytes < static_cast<size_t>(format.sub_scales_at);
    bytes[at] = is_float ? (byte & 0x8f) | 0x30 : byte;  // a finite size, in any float type
  }
  WeightView weight{nullptr, kOutputs / kLanes, kInputs / kLanes};
  for (int side = 0; side < 2; ++side) {
    weight.sides[side] = {&format, bytes.data() + side * bytes.size() / 2, panel_bytes};
  }
  Stream stream(kernels, threads, false);
  Rows x(kRows, kInputs), out(kRows, kOutputs);
  Operand operand = stream.operand(kRows, kInputs);
  noise.fill(x);
  stream.embed(weight, {5, 90}, 1, false, x);
  stream.to_operand(x, operand, kRows);
  Digest digest;
  for (int rows : {1, 2, 3, 5, 7, 21, kRows}) {
    stream.linear(operand, weight, out, rows, Finish::kStore);
    stream.run();
    require(std::isfinite(out.view.data[0]) && out.view.data[0] != 0, "a product is not a number");
    digest.add(out.view.data, sizeof(float) * rows * kOutputs);
  }
  return digest.value;
}

// One format for each kernel in codes.h, and for each kind of header.
std::vector<Format> formats() {
  constexpr FloatType kNone = FloatType::kNone, kHalf = FloatType::kFloat16;
  constexpr int kWide[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  constexpr int kNarrow[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return {
      {2, kNone, 0, nullptr, 256, kHalf, Offset::kMinimum, 16, 4},
      {2, kNone, 2, nullptr, 64, FloatType::kFloat32, Offset::kNone, 0, 8},
      {3, kNone, 4, nullptr, 256, kHalf, Offset::kNone, 16, 8},
      {3, kNone, 0, nullptr, 128, kHalf, Offset::kZeroPoint, 0, 8},
      {4, kNone, 8, nullptr, 32, kHalf, Offset::kNone, 0, 8},
      {4, kNone, 0, nullptr, 256, kHalf, Offset::kMinimum, 32, 8},
      {4, kNone, 0, kWide, 256, kHalf, Offset::kNone, 32, 8},
      {4, kNone, 0, kNarrow, 32, FloatType::kBfloat16, Offset::kNone, 0, 8},
      {5, kNone, 16, nullptr, 32, kHalf, Offset::kNone, 0, 8},
      {5, kNone, 0, nullptr, 32, kHalf, Offset::kMinimum, 0, 8},
      {6, kNone, 32, nullptr, 256, kHalf, Offset::kNone, 16, 8},
      {8, kNone, 128, nullptr, 32, kHalf, Offset::kNone, 0, 8},
      {8, kNone, 128, nullptr, 128, kHalf, Offset::kZeroPoint, 0, 8},
      {8, FloatType::kFloat8, 0, nullptr, 128, FloatType::kFloat32, Offset::kNone, 0, 8},
      {16, kHalf, 0, nullptr, 256, kNone, Offset::kNone, 0, 8},
      {16, FloatType::kBfloat16, 0, nullptr, 256, kNone, Offset::kNone, 0, 8},
      {32, FloatType::kFloat32, 0, nullptr, 256, kNone, Offset::kNone, 0, 8},
  };
}

}  // namespace

int main() {
  for (const Kernels* kernels : runnable_kernels()) {
    for (int threads : {1, 3}) {
      unsigned long long digest = digest_of(*kernels, threads, false, false) ^
                                  digest_of(*kernels, threads, true, false) ^
                                  digest_of(*kernels, threads, true, true) ^
                                  digest_of(*kernels, threads, true, true, true) ^
                                  digest_of_hybrid(*kernels, threads);
      for (const Format& format : formats()) digest ^= digest_of(*kernels, threads, format);
      std::printf("%s %d %016llx\n", kernels->name, threads, digest);
    }
  }
}
