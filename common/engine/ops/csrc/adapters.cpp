// The Stream's ops for LoRA. A task takes a few rows of one adapter through both of its products.
#include <algorithm>

#include "stream.h"

namespace kvrelay {
namespace {

constexpr int kBandTiles = 4;    // of rows, in one task
constexpr int kTermPanels = 24;  // a term is added in parts of this width, which stay in cache

}  // namespace

void Stream::add_terms(const Operand& x, const AdapterBatch& batch, int site, Rows& out) {
  struct Band {
    const Term* term;
    const int* rows;
    int count;
  };
  const int band_rows = kBandTiles * kernels.tile_rows;
  std::vector<Band> bands;
  int rank_steps = 0;
  for (const auto& [adapter, rows] : batch.groups) {
    const std::optional<Term>& term = adapter->terms.at(site);
    if (!term || term->ups.empty() || rows.empty()) continue;
    const auto [first, last] = std::minmax_element(rows.begin(), rows.end());
    check(x, *last + 1, term->down.steps);
    require(*first >= 0 && *last < out.capacity && term->end_panel * kLanes <= out.view.stride,
            "rows have the wrong shape");
    rank_steps = std::max(rank_steps, term->rank_steps);
    const int count = static_cast<int>(rows.size());
    for (int at = 0; at < count; at += band_rows) {
      bands.push_back({&*term, rows.data() + at, std::min(band_rows, count - at)});
    }
  }
  queue_.push_back([this, bands = std::move(bands), x = x.view, out = out.view, band_rows, rank_steps] {
    const size_t step_bytes = static_cast<size_t>(band_rows) * kLanes * kernels.operand_bytes;
    const size_t input_bytes = x.steps * step_bytes, inner_bytes = rank_steps * step_bytes;
    const size_t bytes = input_bytes + inner_bytes + sizeof(float) * band_rows * kTermPanels * kLanes;
    if (!term_scratch_ || term_scratch_->size() < bytes * pool_.size()) {
      term_scratch_ = std::make_unique<Memory>(bytes * pool_.size());
    }
    pool_.run(static_cast<int>(bands.size()), threads_, [&](int task, int thread) {
      const auto [term, rows, count] = bands[task];
      char* room = static_cast<char*>(term_scratch_->data()) + thread * bytes;
      const OperandView inputs{room, x.steps, x.float32};
      const OperandView inner{room + input_bytes, term->rank_steps, x.float32};
      const RowsView sums{reinterpret_cast<float*>(room + input_bytes + inner_bytes),
                          kTermPanels * kLanes, kTermPanels * kLanes};
      for (int at = 0; at < count; ++at) kernels.copy_row(x, rows[at], inputs, at);
      kernels.linear({inputs, term->down, Finish::kActivate, {}, inner, count}, 0, count, 0,
                     term->rank_steps);
      for (const UpBlock& up : term->ups) {
        const OperandView ranks = part_of(inner, 0, up.first_step * kLanes);
        for (int first = 0; first < up.panels; first += kTermPanels) {
          const WeightView part{up.weight.panel(first), std::min(kTermPanels, up.weight.panels - first),
                                up.weight.steps};
          kernels.linear({ranks, part, Finish::kStore, sums, {}, count}, 0, count, 0, part.panels);
          // Adjacent panels are added in one call.
          const int panels = std::min(kTermPanels, up.panels - first), run = up.stride == 1 ? panels : 1;
          for (int at = 0; at < count; ++at) {
            float* row = out.row(rows[at]) + (up.first_panel + first * up.stride) * kLanes;
            for (int panel = 0; panel < panels; panel += run) {
              kernels.add_scaled(sums.row(at) + panel * kLanes, 1, row + panel * up.stride * kLanes,
                                 run * kLanes);
            }
          }
        }
      }
    });
  });
}

void Stream::apply_activation(const Rows& x, WeightView weight, Operand& out, int rows) {
  const int steps = out.view.steps;
  check(out, rows, steps);
  require(rows <= x.capacity && x.view.stride == weight.panels * kLanes &&
              weight.panels == (weight.is_gated() ? 2 * steps : steps + steps % 2),
          "rows have the wrong shape");
  weight.bias = nullptr, weight.scale = 1;  // the product has had both
  queue_.push_back([this, args = LinearArgs{{}, weight, Finish::kActivate, x.view, out.view, rows}] {
    pool_.run(args.rows, threads_, [&](int row, int) { kernels.activate_row(args, row); });
  });
}

}  // namespace kvrelay
