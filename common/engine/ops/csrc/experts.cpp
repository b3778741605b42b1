#include "experts.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "stream.h"

namespace kvrelay {
namespace {

constexpr int kMostExperts = 1024;

// Returns the index of the largest value that is still `open`, and closes that index. It returns a
// valid index even if the values are NaN.
int take_best(const float* values, bool* open, int count) {
  int best = -1;
  for (int i = 0; i < count; ++i) {
    if (open[i] && (best < 0 || values[i] > values[best])) best = i;
  }
  open[best] = false;
  return best;
}

// Grouped routing: leaves open only the experts of the best `groups_per_token` groups. A group's
// score is that of its best expert, or with sigmoid routing the sum of its best two.
void close_worse_groups(const Routing& routing, const float* biased_scores, bool* open, int count) {
  const int size = count / routing.groups;
  float scores[kMostExperts];
  bool worse[kMostExperts];
  for (int group = 0; group < routing.groups; ++group) {
    const float* members = biased_scores + group * size;
    std::fill_n(worse, size, true);
    scores[group] = members[take_best(members, worse, size)];
    if (routing.sigmoid && size > 1) scores[group] += members[take_best(members, worse, size)];
  }
  std::fill_n(worse, routing.groups, true);
  for (int i = 0; i < routing.groups_per_token; ++i) take_best(scores, worse, routing.groups);
  for (int expert = 0; expert < count; ++expert) open[expert] = !worse[expert / size];
}

}  // namespace

Experts::Experts(std::vector<WeightView> all_ups, std::vector<WeightView> all_downs, Routing routing,
                 std::vector<float> all_biases, int first)
    : first(first),
      ups(std::move(all_ups)),
      downs(std::move(all_downs)),
      routing(routing),
      bias(std::move(all_biases)),
      routed(bias.size()) {
  require(count() > 0 && count() <= kMostExperts, "a layer must have 1 to 1,024 experts");
  require(downs.size() == ups.size() && !ups.empty() && first >= 0 && !has(count()), "ragged experts");
  require(0 < routing.groups_per_token && routing.groups_per_token <= routing.groups &&
              count() % routing.groups == 0,
          "the experts do not divide into these groups");
  require(0 < routing.per_token &&
              routing.per_token <= count() / routing.groups * routing.groups_per_token,
          "a token has more experts than there are to choose from");
  for (size_t i = 0; i < ups.size(); ++i) {
    const int inner = downs[0].steps, panels = ups[i].is_gated() ? 2 * inner : inner + inner % 2;
    require(ups[i].steps == ups[0].steps && ups[i].panels == panels && downs[i].steps == inner &&
                downs[i].panels == downs[0].panels,
            "experts have the wrong shape");
  }
}

void Experts::choose(const Kernels& kernels, const float* logits, Choice* out) const {
  const int experts = count(), padded = divide_up(experts, kLanes) * kLanes;
  float scores[kMostExperts], biased_scores[kMostExperts], total = 0;
  if (routing.sigmoid) {
    kernels.exp_logits(logits, padded, 0, -1, scores);
    for (int i = 0; i < experts; ++i) scores[i] = 1 / (1 + scores[i]);
  } else {
    kernels.exp_logits(logits, padded, *std::max_element(logits, logits + experts), 1, scores);
    for (int i = 0; i < experts; ++i) total += scores[i];
    for (int i = 0; i < experts; ++i) scores[i] /= total;
  }
  bool open[kMostExperts];
  for (int i = 0; i < experts; ++i) biased_scores[i] = scores[i] + bias[i], open[i] = true;
  if (routing.groups > 1) close_worse_groups(routing, biased_scores, open, experts);
  total = 0;
  for (int rank = 0; rank < routing.per_token; ++rank) {
    out[rank].expert = take_best(biased_scores, open, experts);
    total += out[rank].weight = scores[out[rank].expert];
  }
  const float factor = routing.normalize ? routing.scale / (total + 1e-20f) : routing.scale;
  for (int rank = 0; rank < routing.per_token; ++rank) out[rank].weight *= factor;
}

void Stream::check(const Operand& x, const Rows& scores, const Experts& experts, const Rows& out,
                   int rows) const {
  check(x, rows, experts.ups[0].steps);
  require(rows <= scores.capacity && scores.view.width == experts.count() && rows <= out.capacity &&
              out.view.stride == experts.downs[0].panels * kLanes,
          "rows have the wrong shape");
}

void Stream::add_experts(const Operand& x, const Rows& scores, Experts& experts, Rows& out,
                         int rows) {
  check(x, scores, experts, out, rows);
  require(experts.has(0) && experts.has(experts.count() - 1), "some experts are elsewhere");
  queue_.push_back([this, &x, scores = scores.view, &experts, out = out.view, rows] {
    const RowsView results = run_experts(x, scores, experts, rows);
    const int per_token = experts.routing.per_token;
    // A token's results are added in the order in which it chose its experts, so the other tokens
    // in the batch cannot change the sum.
    pool_.run(rows, threads_, [&](int row, int) {
      for (int rank = 0; rank < per_token; ++rank) {
        const Choice& choice = choices_[row * per_token + rank];
        kernels.add_scaled(results.row(choice.slot), choice.weight, out.row(row), out.stride);
      }
    });
  });
}

void Stream::expert_terms(const Operand& x, const Rows& scores, Experts& experts, Rows& chosen,
                          Rows& terms, int rows) {
  const int per_token = experts.routing.per_token;
  check(x, scores, experts, terms, rows);
  require(rows <= chosen.capacity && chosen.view.width == per_token &&
              rows * per_token <= terms.capacity,
          "rows have the wrong shape");
  queue_.push_back([this, &x, scores = scores.view, &experts, chosen = chosen.view,
                    terms = terms.view, rows] {
    const RowsView results = run_experts(x, scores, experts, rows);
    for (int i = 0, made = 0; i < rows * chosen.width; ++i) {
      const Choice& choice = choices_[i];
      chosen.row(i / chosen.width)[i % chosen.width] = static_cast<float>(choice.expert);
      if (!experts.has(choice.expert)) continue;
      const float* result = results.row(choice.slot);
      std::transform(result, result + terms.width, terms.row(made++),
                     [&](float value) { return value * choice.weight; });
    }
  });
}

// Gives each choice a slot, such that an expert's rows are adjacent and start on a tile boundary.
// Returns each expert's first slot, followed by the end of the last expert's slots.
std::vector<int> Stream::group_by_expert(Experts& experts, std::vector<int>& counts) {
  for (Choice& choice : choices_) {
    if (experts.has(choice.expert)) choice.slot = counts[choice.expert]++;
  }
  std::vector<int> firsts{0};
  for (int expert = 0; expert < experts.count(); ++expert) {
    firsts.push_back(firsts.back() + divide_up(counts[expert], kernels.tile_rows) * kernels.tile_rows);
    experts.routed[expert].fetch_add(counts[expert], std::memory_order_relaxed);
  }
  for (Choice& choice : choices_) {
    if (experts.has(choice.expert)) choice.slot += firsts[choice.expert];
  }
  return firsts;
}

RowsView Stream::run_experts(const Operand& x, RowsView scores, Experts& experts, int rows) {
  const int per_token = experts.routing.per_token, steps = x.view.steps;
  const int inner_steps = experts.downs[0].steps, stride = experts.downs[0].panels * kLanes;
  const int most_slots = x.capacity * per_token + experts.count() * kernels.tile_rows;
  if (!slots_ || slots_->results.capacity != most_slots || slots_->inputs.view.steps != steps ||
      slots_->activated.view.steps != inner_steps || slots_->results.view.stride != stride) {
    slots_.reset(new Slots{operand(most_slots, steps * kLanes),
                           operand(most_slots, inner_steps * kLanes),
                           Rows(most_slots, stride)});
  }
  choices_.resize(rows * per_token);
  pool_.run(rows, threads_, [&](int row, int) {
    experts.choose(kernels, scores.row(row), &choices_[row * per_token]);
  });
  std::vector<int> counts(experts.count());
  const std::vector<int> firsts = group_by_expert(experts, counts);
  pool_.run(rows, threads_, [&](int row, int) {
    for (int rank = 0; rank < per_token; ++rank) {
      const Choice& choice = choices_[row * per_token + rank];
      if (experts.has(choice.expert)) kernels.copy_row(x.view, row, slots_->inputs.view, choice.slot);
    }
  });

  std::vector<Product> ups, downs;
  const RowsView results = slots_->results.view;
  for (int expert = 0; expert < experts.count(); ++expert) {
    if (counts[expert] == 0) continue;
    const OperandView inputs = part_of(slots_->inputs.view, firsts[expert], 0);
    const OperandView activated = part_of(slots_->activated.view, firsts[expert], 0);
    const RowsView out{results.row(firsts[expert]), results.width, results.stride};
    const int held = expert - experts.first;
    ups.push_back({{inputs, experts.ups[held], Finish::kActivate, {}, activated, counts[expert]}});
    downs.push_back({{activated, experts.downs[held], Finish::kStore, out, {}, counts[expert]}});
  }
  run_products(ups);
  run_products(downs);
  return results;
}

}  // namespace kvrelay
