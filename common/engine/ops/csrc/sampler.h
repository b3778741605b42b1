// Samples a token from a row of logits without sorting the vocabulary.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kernels.h"

namespace kvrelay {

// Changes to the logits before a token is chosen, applied in this order. The caller keeps the
// arrays alive.
struct LogitAdjustments {
  std::vector<std::pair<int, float>> bias;
  const int32_t* history = nullptr;  // the prompt, then the reply so far
  int history_tokens = 0, prompt_tokens = 0;
  float repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;
  const uint8_t* allowed = nullptr;  // a bit for each token, lowest first
};

struct SamplingParams {
  float temperature;  // 0 is greedy
  int top_k;          // 0 is no limit
  double top_p;
  double uniform;    // in [0, 1)
  int top_logprobs;  // negative for no logprobs at all
  std::vector<int> suppress;
  float min_p = 0;
  std::optional<LogitAdjustments> adjustments = {};
  int forced_token = -1;  // a token whose logprob is reported, in place of choosing one
  bool processed = false;  // also report logprobs as they are after all of the above
};

constexpr int kNotFinite = -1, kNothingAllowed = -2;

struct Sample {
  int token = kNotFinite;
  float logprob = 0;                       // under the model itself
  std::vector<std::pair<int, float>> top;  // processed, if that was asked for
  std::optional<float> processed_logprob = {};
};

// A sampler holds scratch space, so each thread needs its own.
class Sampler {
 public:
  // `logits` has room for padding to a multiple of 16, and is overwritten.
  Sample sample(const Kernels& kernels, float* logits, int count, const SamplingParams& params);

 private:
  struct Prefix {
    int last;
    uint64_t mass;
  };
  static constexpr int kBuckets = 1024;

  void adjust(float* logits, int count, const LogitAdjustments& adjustments);
  Prefix truncate(const float* logits, int count, float max, const SamplingParams& params);
  void describe_processed(const Kernels& kernels, const float* scores, int count, float max,
                          const Prefix& kept, const SamplingParams& params, Sample& result);
  Prefix shortest_prefix(const float* logits, int most_tokens, uint64_t enough_mass);

  std::vector<float> weights_, adjusted_;
  // Indexed by token: 0 if the token is not in the history, or else 1 plus its count in the reply.
  // All zero between calls.
  std::vector<int> uses_;
  std::vector<uint16_t> bucket_of_;
  std::vector<int> members_;
  int counts_[kBuckets];
  uint64_t masses_[kBuckets];
};

}  // namespace kvrelay
