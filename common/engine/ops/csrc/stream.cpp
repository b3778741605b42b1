#include "stream.h"

#include <algorithm>
#include <cstring>

#include "dispatch.h"

namespace kvrelay {
namespace {

constexpr int kRowsPerTask = 16;
// With this many tasks each, the threads that finish first do not wait long for the last one.
constexpr int kTasksPerThread = 8;
constexpr int kQueriesPerTask = 256;  // of attention, unless one block has more

}  // namespace

Stream::Stream(const Kernels& kernels, int threads, bool float32_inputs)
    : kernels(float32_inputs ? with_float32_inputs(kernels) : kernels),
      float32_inputs_(float32_inputs),
      pool_(std::max(threads, 1)),
      samplers_(pool_.size()) {}

void Stream::check(const Operand& operand, int rows, int steps) const {
  require(&operand.kernels == &kernels && operand.view.float32 == float32_inputs_,
          "operand was made for other kernels");
  require(rows <= operand.capacity && operand.view.steps == steps, "operand has the wrong shape");
}

void Stream::embed(WeightView table, std::vector<int> tokens, float scale, bool add, Rows& out) {
  require(static_cast<int>(tokens.size()) <= out.capacity, "too many rows");
  require(table.steps * kLanes <= out.view.stride, "rows are too narrow");
  for (int token : tokens) require(0 <= token && token < table.panels * kLanes, "no such token");
  queue_.push_back([this, table, tokens = std::move(tokens), scale, add, out = out.view] {
    const auto embed = table.is_quantized() ? kernels.embed_quantized : kernels.embed;
    pool_.run(static_cast<int>(tokens.size()), threads_,
              [&](int row, int) { embed(table, tokens[row], scale, add, out.row(row)); });
  });
}

void Stream::norm(const Rows& x, const Rows& gain, bool centred, float eps, Operand& out, int rows) {
  require(rows <= x.capacity && gain.view.width == x.view.width && gain.capacity > centred,
          "rows have the wrong shape");
  check(out, rows, divide_up(x.view.width, kLanes));
  const float* bias = centred ? gain.view.row(1) : nullptr;
  queue_.push_back([this, x = x.view, gain = gain.view.data, bias, eps, out = out.view, rows] {
    pool_.run(divide_up(rows, kRowsPerTask), threads_, [&](int task, int) {
      const int first = task * kRowsPerTask;
      kernels.norm(x, gain, bias, eps, out, first, std::min(rows, first + kRowsPerTask));
    });
  });
}

void Stream::layer_norm_in_place(Rows& x, const Rows& gain, float eps, int rows) {
  require(rows <= x.capacity && gain.view.width == x.view.width && gain.capacity > 1,
          "rows have the wrong shape");
  queue_.push_back([this, x = x.view, gain = gain.view, eps, rows] {
    pool_.run(rows, threads_, [&](int row, int) {
      kernels.norm_in_place(x.row(row), gain.row(0), gain.row(1), x.width, eps);
    });
  });
}

void Stream::norm_heads(Rows& x, const Rows& gain, float eps, int first_column, int heads, int rows) {
  require(rows <= x.capacity && first_column >= 0 &&
              first_column + heads * gain.view.width <= x.view.width,
          "rows have the wrong shape");
  queue_.push_back([this, x = x.view, gain = gain.view, eps, first_column, heads, rows] {
    pool_.run(rows, threads_, [&](int row, int) {
      for (int head = 0; head < heads; ++head) {
        kernels.norm_head(x.row(row) + first_column + head * gain.width, gain.data, gain.width, eps);
      }
    });
  });
}

void Stream::to_operand(const Rows& x, Operand& out, int rows) {
  require(rows <= x.capacity, "too many rows");
  check(out, rows, divide_up(x.view.width, kLanes));
  queue_.push_back([this, x = x.view, out = out.view, rows] {
    pool_.run(rows, threads_, [&](int row, int) { kernels.to_operand(x, out, row); });
  });
}

void Stream::to_rows(const Operand& x, Rows& out, int rows) {
  require(rows <= out.capacity, "too many rows");
  check(x, rows, divide_up(out.view.width, kLanes));
  queue_.push_back([this, x = x.view, out = out.view, rows] {
    pool_.run(rows, threads_, [&](int row, int) { kernels.to_rows(x, out, row); });
  });
}

void Stream::combine(Combine how, Rows& x, int x_first, int width, const Rows& y, int y_first,
                     int y_width, int rows) {
  require(rows <= x.capacity && (rows <= y.capacity || y.capacity == 1) && x_first >= 0 && y_first >= 0 &&
              x_first + width <= x.view.width && y_first + y_width <= y.view.width &&
              (y_width == width || y_width == 1),
          "rows have the wrong shape");
  RowsView other = y.view;
  if (y.capacity == 1) other.stride = 0;
  queue_.push_back([this, how, x = x.view, x_first, width, other, y_first, y_width, rows] {
    pool_.run(rows, threads_, [&](int row, int) {
      kernels.combine(how, x.row(row) + x_first, other.row(row) + y_first, y_width == 1, width);
    });
  });
}

template <class Body>
void Stream::queue_by_token(const Batch& batch, Body body) {
  queue_.push_back([this, &batch, body] {
    pool_.run(static_cast<int>(batch.runs.size()), threads_, [&](int task, int) {
      const Run& run = batch.runs[task];
      for (int t = 0; t < run.tokens; ++t) body(run.row + t, run.position + t);
    });
  });
}

void Stream::scale_by_position(Rows& x, int width, const Rows& factors, const Batch& batch) {
  require(batch.rows <= x.capacity && width <= x.view.width && batch.end_position <= factors.view.width,
          "rows have the wrong shape");
  queue_by_token(batch, [this, x = x.view, width, factors = factors.view.data](int row, int position) {
    kernels.combine(Combine::kTimes, x.row(row), factors + position, true, width);
  });
}

void Stream::rotate(Rows& x, const Rows& rope, int head_dim, const Batch& batch) {
  require(batch.rows <= x.capacity && batch.end_position <= rope.capacity && rope.view.width <= head_dim,
          "rows have the wrong shape");
  queue_by_token(batch, [this, x = x.view, rope = rope.view, head_dim](int row, int position) {
    kernels.rotate_heads(x.row(row), x.width / head_dim, head_dim, rope.row(position), rope.width / 2);
  });
}

int Stream::query_heads(const Rows& qkv, const Pages& pages, const Batch& batch) const {
  require(batch.rows <= qkv.capacity, "too many rows");
  require(batch.end_page <= pages.count(), "no such page");
  const PagesView shape = pages.layer(0);
  require(shape.kind != KvKind::kState, "these pages have no keys");
  const int parts = shape.kind == KvKind::kLatent ? 1 : 2;
  const int heads = qkv.view.width / shape.head_dim - parts * shape.kv_heads;
  require(heads > 0 && heads % shape.kv_heads == 0, "rows do not fit these pages");
  return heads;
}

// Two tokens' values share a word of their page, so one task takes all the runs in a page. A page
// has several runs where a bidirectional tile begins or ends.
template <class Body>
void Stream::queue_by_page(const Batch& batch, Body body) {
  queue_.push_back([this, &runs = batch.runs, body] {
    const int count = static_cast<int>(runs.size());
    const auto page = [&](int at) { return runs[at].pages[runs[at].position / kBlockTokens]; };
    pool_.run(count, threads_, [&](int task, int) {
      if (task > 0 && page(task - 1) == page(task)) return;
      for (int at = task; at < count && page(at) == page(task); ++at) body(runs[at]);
    });
  });
}

void Stream::rope_and_store(Rows& qkv, const Rows& rope, Pages& pages, int layer,
                            const Batch& batch) {
  const int heads = query_heads(qkv, pages, batch);
  const PagesView view = pages.layer(layer);
  require(batch.end_position <= rope.capacity && rope.view.width <= view.head_dim,
          "position is beyond the rope table");
  queue_by_page(batch, [this, qkv = qkv.view, rope = rope.view, heads, view](const Run& run) {
    kernels.rope_and_store(qkv, rope, heads, view, run);
  });
}

void Stream::rope_rows_and_store(Rows& qkv, const Rows& rope, Pages& pages, int layer,
                                 const Batch& batch) {
  const int heads = query_heads(qkv, pages, batch);
  const PagesView view = pages.layer(layer);
  require(batch.rows <= rope.capacity && rope.view.width <= view.head_dim, "rows have the wrong shape");
  queue_by_page(batch, [this, qkv = qkv.view, rope = rope.view, heads, view](const Run& run) {
    for (int row = run.row; row < run.row + run.tokens; ++row) {
      kernels.rotate_heads(qkv.row(row), heads + view.kv_heads, view.head_dim, rope.row(row),
                           rope.width / 2);
    }
    kernels.rope_and_store(qkv, RowsView{}, heads, view, run);  // an empty rope only stores
  });
}

void Stream::attend(const Rows& qkv, const Pages& pages, int layer, const Batch& batch,
                    float scale, int window, Operand& out, const Rows* sinks) {
  require(window >= 0, "no such window");
  const AttentionArgs args{qkv.view, pages.layer(layer), query_heads(qkv, pages, batch), scale,
                           window, out.view, sinks ? sinks->view.data : nullptr};
  require(!sinks || sinks->view.width == args.heads, "each head needs a sink");
  check(out, batch.rows, divide_up(args.heads * args.pages.head_dim, kLanes));
  queue_.push_back([this, args, &batch] { run_attention(args, batch); });
}

void Stream::run_attention(const AttentionArgs& args, const Batch& batch) {
  const int kv_heads = args.pages.kv_heads, group = args.heads / kv_heads;
  // Each thread's scratch, measured in Partials, has one for each of a run's queries. After those
  // comes room for an expanded segment, and for the queries as an operand.
  const int expanded = divide_up(args.expanded_words(), sizeof(Partial) / sizeof(uint32_t));
  const int queries = std::max(kBlockTokens * group, kQueriesPerTask);
  const int scratch_per_thread = 2 * queries + kernels.tile_rows + expanded;
  // If there are too few runs to keep every thread busy, cut them finer: a run of many tokens by
  // token, and a run of one token by segment.
  const bool few_runs =
      threads_ > 1 && static_cast<int>(batch.runs.size()) * kv_heads < kTasksPerThread * threads_;
  // Otherwise a sequence's runs are joined, so that many queries share each segment's keys.
  const int spare = threads_ > 1 ? batch.rows * kv_heads / (kTasksPerThread * threads_) : batch.rows;
  int most_tokens = few_runs ? kBlockTokens / 2 : kBlockTokens;
  while (!few_runs && 2 * most_tokens <= std::min(spare, queries / group)) most_tokens *= 2;
  int partials = pool_.size() * scratch_per_thread;
  attention_tasks_.clear();
  merge_tasks_.clear();
  for (int head = 0; head < kv_heads; ++head) {
    for (const Run& run : batch.runs) {
      if (few_runs && run.tokens == 1 && run.position >= kSegmentTokens && !run.all_keys) {
        merge_tasks_.push_back({run, head, -1, partials});
        const int last = run.position / kSegmentTokens;
        for (int segment = args.first_segment(run.position); segment <= last; ++segment) {
          attention_tasks_.push_back({run, head, segment, partials});
          partials += group;
        }
        continue;
      }
      // A sequence's runs after its first begin at a block, so a joined run stays in one segment.
      if (run.position % most_tokens && run.row > 0 && (&run)[-1].pages == run.pages &&
          attention_tasks_.back().segment < 0) {
        attention_tasks_.back().run.tokens += run.tokens;
        continue;
      }
      for (int t = 0; t < run.tokens; t += most_tokens) {
        const Run part{run.row + t, run.position + t, std::min(most_tokens, run.tokens - t),
                       run.pages, run.all_keys};
        attention_tasks_.push_back({part, head, -1, -1});
      }
    }
  }
  if (static_cast<int>(partials_.size()) < partials) partials_.resize(partials);
  pool_.run(static_cast<int>(attention_tasks_.size()), threads_, [&](int index, int thread) {
    const AttentionTask& task = attention_tasks_[index];
    Partial* scratch = &partials_[thread * scratch_per_thread];
    if (task.segment < 0) {
      kernels.attend(args, task.run, task.kv_head, scratch + queries, scratch);
    } else {
      kernels.attend_segment(args, task.run, task.kv_head, task.segment, scratch + queries,
                             &partials_[task.partial]);
    }
  });
  pool_.run(static_cast<int>(merge_tasks_.size()), threads_, [&](int index, int) {
    const AttentionTask& task = merge_tasks_[index];
    kernels.merge_segments(args, task.run, task.kv_head, &partials_[task.partial]);
  });
}

void Stream::keep_rows(Rows& x, std::vector<int> rows) {
  for (size_t i = 0; i < rows.size(); ++i) {
    require(rows[i] >= static_cast<int>(i) && rows[i] < x.capacity, "no such row");
  }
  queue_.push_back([x = x.view, rows = std::move(rows)] {
    for (size_t i = 0; i < rows.size(); ++i) {
      std::memmove(x.row(static_cast<int>(i)), x.row(rows[i]), sizeof(float) * x.stride);
    }
  });
}

void Stream::run() {
  std::vector<std::function<void()>> ops;
  ops.reserve(queue_.size());
  ops.swap(queue_);
  for (const auto& op : ops) {
    threads_ = cores.claim(std::max(1, pool_.size() - spared_cores.load()));
    op();
  }
}

std::vector<Sample> Stream::sample(Rows& logits, const std::vector<SamplingParams>& params) {
  run();
  const int count = logits.view.width;
  require(static_cast<int>(params.size()) <= logits.capacity, "too many rows");
  for (const SamplingParams& row_params : params) {
    for (int token : row_params.suppress) require(0 <= token && token < count, "no such token");
  }
  std::vector<Sample> samples(params.size());
  pool_.run(static_cast<int>(params.size()), threads_, [&](int row, int thread) {
    samples[row] = samplers_[thread].sample(kernels, logits.view.row(row), count, params[row]);
  });
  return samples;
}

}  // namespace kvrelay
