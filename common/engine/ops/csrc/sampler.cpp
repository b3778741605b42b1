#include "sampler.h"

#include <algorithm>
#include <cmath>

#include "buffers.h"

namespace kvrelay {
namespace {

// Probabilities are summed as integers, in units of 2^-40 of the likeliest token's, so that the
// order of a sum does not matter. A token 28 nats down has no mass.
constexpr float kMassOfBest = 0x1p40f;
constexpr float kNatsWithMass = 28.0f;
constexpr int kNoLimit = -1;  // in place of the last token that is kept, if none is cut off

uint64_t mass_of(float weight) { return static_cast<int64_t>(weight * kMassOfBest); }

uint64_t share_of(uint64_t mass, double share) {
  return std::min(mass, static_cast<uint64_t>(share * static_cast<double>(mass)));
}

// Stands in for std::log, whose last bit differs between C libraries.
double natural_log(double x) {
  int exponent;
  const double fraction = 2 * std::frexp(x, &exponent);
  const double z = (fraction - 1) / (fraction + 1);
  double series = 0;
  for (int odd = 31; odd > 0; odd -= 2) series = series * z * z + 1.0 / odd;
  return 2 * z * series + (exponent - 1) * 0.6931471805599453;
}

int index_of(const float* logits, float value) {
  for (int first = 0;; first += kLanes) {
    int hits = 0;
    for (int i = 0; i < kLanes; ++i) hits += logits[first + i] == value;
    if (!hits) continue;
    return static_cast<int>(std::find(logits + first, logits + first + kLanes, value) - logits);
  }
}

std::vector<std::pair<int, float>> likeliest(const float* logits, int count, size_t wanted) {
  std::vector<std::pair<int, float>> top;
  float floor = -INFINITY;
  for (int token = 0; wanted > 0 && token < count; ++token) {
    if (!(logits[token] > floor)) continue;
    const auto lower = [&](const auto& entry) { return entry.second < logits[token]; };
    top.insert(std::find_if(top.begin(), top.end(), lower), {token, logits[token]});
    if (top.size() > wanted) top.pop_back();
    if (top.size() == wanted) floor = top.back().second;
  }
  return top;
}

}  // namespace

Sample Sampler::sample(const Kernels& kernels, float* logits, int count,
                       const SamplingParams& params) {
  const int padded = divide_up(count, kLanes) * kLanes;
  std::fill(logits + count, logits + padded, -INFINITY);
  weights_.resize(padded);
  const float raw_max = kernels.max_logit(logits, padded);
  if (!std::isfinite(raw_max)) return {};

  Sample result;
  const bool processed = params.processed && params.top_logprobs >= 0;
  double log_total = 0;
  if (params.top_logprobs >= 0) {
    const float total = kernels.exp_logits(logits, padded, raw_max, 1.0f, weights_.data());
    log_total = raw_max + natural_log(total);
    if (!processed) result.top = likeliest(logits, count, params.top_logprobs);
    for (auto& entry : result.top) entry.second = static_cast<float>(entry.second - log_total);
  }

  const auto note_raw_logprob = [&] {
    if (params.top_logprobs >= 0) result.logprob = static_cast<float>(logits[result.token] - log_total);
  };
  const bool forced = params.forced_token >= 0;
  if (forced) {
    result.token = params.forced_token;
    note_raw_logprob();
    if (!processed) return result;
  }
  float* scores = logits;
  if (params.adjustments) {  // adjust a copy, since raw logprobs come from the logits
    adjusted_.assign(logits, logits + padded);
    scores = adjusted_.data();
    adjust(scores, count, *params.adjustments);
  }
  for (int token : params.suppress) scores[token] = -INFINITY;
  const bool changed = params.adjustments || !params.suppress.empty();
  const float max = changed ? kernels.max_logit(scores, padded) : raw_max;
  if (forced && max == -INFINITY) return {result.token, result.logprob, {}, -INFINITY};
  if (!std::isfinite(max)) return {max < 0 ? kNothingAllowed : kNotFinite, 0, {}};

  Prefix kept = {kNoLimit, 0};
  if (params.temperature != 0) {
    kernels.exp_logits(scores, padded, max, 1.0f / params.temperature, weights_.data());
    kept = truncate(scores, count, max, params);
  }
  if (!forced) {
    const uint64_t drawn = std::min(kept.mass, share_of(kept.mass, params.uniform) + 1);
    result.token = params.temperature == 0 ? index_of(scores, max)
                                           : shortest_prefix(scores, count, drawn).last;
    note_raw_logprob();
  }
  if (processed) describe_processed(kernels, scores, count, max, kept, params, result);
  return result;
}

// As in vLLM, a greedy choice's logprobs are those of the adjusted logits, with nothing cut off.
void Sampler::describe_processed(const Kernels& kernels, const float* scores, int count, float max,
                                 const Prefix& kept, const SamplingParams& params, Sample& result) {
  const bool greedy = params.temperature == 0;
  const int padded = static_cast<int>(weights_.size());
  const double log_total =
      natural_log(greedy ? kernels.exp_logits(scores, padded, max, 1.0f, weights_.data())
                         : static_cast<double>(kept.mass) / kMassOfBest);
  const auto logprob = [&](int token) {
    const double score = scores[token];
    if (kept.last != kNoLimit) {
      const float least = scores[kept.last];
      if (score < least || (score == least && token > kept.last)) return -INFINITY;
    }
    if (greedy) return static_cast<float>(score - (max + log_total));
    return static_cast<float>((score - max) / params.temperature - log_total);
  };
  result.processed_logprob = logprob(result.token);
  for (const auto& entry : likeliest(scores, count, params.top_logprobs)) {
    const float value = logprob(entry.first);
    if (value > -INFINITY) result.top.emplace_back(entry.first, value);
  }
}

void Sampler::adjust(float* logits, int count, const LogitAdjustments& adjustments) {
  for (const auto& [token, bias] : adjustments.bias) logits[token] += bias;

  uses_.resize(count);
  for (int at = 0; at < adjustments.history_tokens; ++at) {
    int& uses = uses_[adjustments.history[at]];
    uses = std::max(uses, 1) + (at >= adjustments.prompt_tokens);
  }
  for (int at = 0; at < adjustments.history_tokens; ++at) {
    const int token = adjustments.history[at], uses = std::exchange(uses_[token], 0) - 1;
    if (uses < 0) continue;  // each token is penalised once
    float& logit = logits[token];
    logit = logit < 0 ? logit * adjustments.repetition_penalty
                      : logit / adjustments.repetition_penalty;
    if (uses > 0) logit -= uses * adjustments.frequency_penalty + adjustments.presence_penalty;
  }

  for (int first = 0; adjustments.allowed && first < count; first += 8) {
    const int bits = adjustments.allowed[first / 8];
    for (int i = 0; bits != 0xff && i < 8; ++i) {
      logits[first + i] = bits >> i & 1 ? logits[first + i] : -INFINITY;
    }
  }
}

// Top-k, top-p, min-p and the random choice itself each keep a prefix of the tokens in order of
// likelihood. Tokens are counted into buckets by logit, which finds a prefix without a full sort.
// This returns what the first three keep.
Sampler::Prefix Sampler::truncate(const float* logits, int count, float max,
                                  const SamplingParams& params) {
  bucket_of_.resize(count);
  const float buckets_per_logit = (kBuckets - 1) / kNatsWithMass / params.temperature;
  for (int token = 0; token < count; ++token) {
    const float bucket = (max - logits[token]) * buckets_per_logit;
    bucket_of_[token] = static_cast<int>(bucket < kBuckets - 1 ? bucket : kBuckets - 1);
  }
  std::fill_n(counts_, kBuckets, 0);
  std::fill_n(masses_, kBuckets, 0);
  Prefix kept = {kNoLimit, 0};
  for (int token = 0; token < count; ++token) {
    const uint64_t mass = mass_of(weights_[token]);
    if (mass == 0) continue;
    ++counts_[bucket_of_[token]];
    masses_[bucket_of_[token]] += mass;
    kept.mass += mass;
  }
  if (params.top_k > 0) kept = shortest_prefix(logits, params.top_k, kept.mass);
  if (params.top_p < 1) kept = shortest_prefix(logits, count, share_of(kept.mass, params.top_p));
  if (params.min_p > 0) {
    const auto likely = [&](float weight) { return weight >= params.min_p; };
    const auto tokens = std::count_if(weights_.begin(), weights_.begin() + count, likely);
    kept = shortest_prefix(logits, static_cast<int>(tokens), kept.mass);
  }
  return kept;
}

// The likeliest tokens, up to the point where they number `most_tokens` or have `enough_mass`. Only
// the bucket in which that point lies is sorted.
Sampler::Prefix Sampler::shortest_prefix(const float* logits, int most_tokens,
                                         uint64_t enough_mass) {
  int bucket = 0, tokens = 0;
  uint64_t mass = 0;
  while (tokens + counts_[bucket] < most_tokens && mass + masses_[bucket] < enough_mass) {
    tokens += counts_[bucket];
    mass += masses_[bucket++];
  }
  members_.clear();
  const int count = static_cast<int>(bucket_of_.size());
  for (int first = 0; first < count; first += 64) {
    const int end = std::min(first + 64, count);
    uint16_t hits = 0;
    for (int token = first; token < end; ++token) hits += bucket_of_[token] == bucket;
    for (int token = first; hits && token < end; ++token) {
      if (bucket_of_[token] == bucket && mass_of(weights_[token])) members_.push_back(token);
    }
  }
  std::sort(members_.begin(), members_.end(),
            [&](int a, int b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; });
  for (int token : members_) {
    mass += mass_of(weights_[token]);
    if (++tokens >= most_tokens || mass >= enough_mass) return {token, mass};
  }
  return {members_.back(), mass};
}

}  // namespace kvrelay
