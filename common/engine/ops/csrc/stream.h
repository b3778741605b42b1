// Ops are checked and queued, then run together, so a whole step needs no Python between ops.
// Whatever an op is given must stay alive until `run` returns.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "adapters.h"
#include "buffers.h"
#include "experts.h"
#include "pool.h"
#include "sampler.h"

namespace kvrelay {

class Stream {
 public:
  Stream(const Kernels& kernels, int threads, bool float32_inputs);

  Operand operand(int capacity, int width) const {
    return Operand(kernels, capacity, width, float32_inputs_);
  }

  void embed(WeightView table, std::vector<int> tokens, float scale, bool add, Rows& out);
  // For a layer norm, `gain` has the bias as a second row.
  void norm(const Rows& x, const Rows& gain, bool centred, float eps, Operand& out, int rows);
  void layer_norm_in_place(Rows& x, const Rows& gain, float eps, int rows);
  void norm_heads(Rows& x, const Rows& gain, float eps, int first_column, int heads, int rows);
  void to_operand(const Rows& x, Operand& out, int rows);
  void to_rows(const Operand& x, Rows& out, int rows);
  void linear(const Operand& x, WeightView weight, Rows& out, int rows, Finish finish);
  void activate(const Operand& x, WeightView weight, Operand& out, int rows);
  // The second half of `activate`, for a product that was stored with no activation.
  void apply_activation(const Rows& x, WeightView weight, Operand& out, int rows);
  void add_terms(const Operand& x, const AdapterBatch& batch, int site, Rows& out);
  void add_experts(const Operand& x, const Rows& scores, Experts& experts, Rows& out, int rows);
  // For a sharded layer. Writes each row's chosen experts to `chosen`. Writes the weighted results
  // of the experts that this process holds to consecutive rows of `terms`, in the same order.
  void expert_terms(const Operand& x, const Rows& scores, Experts& experts, Rows& chosen,
                    Rows& terms, int rows);
  void rope_and_store(Rows& qkv, const Rows& rope, Pages& pages, int layer, const Batch& batch);
  void rope_rows_and_store(Rows& qkv, const Rows& rope, Pages& pages, int layer, const Batch& batch);
  void attend(const Rows& qkv, const Pages& pages, int layer, const Batch& batch, float scale,
              int window, Operand& out, const Rows* sinks = nullptr);
  void rotate(Rows& x, const Rows& rope, int head_dim, const Batch& batch);
  // If `y_width` is 1, one column of `y` serves all of x's. If `y` has one row, that serves all rows.
  void combine(Combine how, Rows& x, int x_first, int width, const Rows& y, int y_first, int y_width,
               int rows);
  void scale_by_position(Rows& x, int width, const Rows& factors, const Batch& batch);
  void convolve(Rows& x, int first_column, const Rows& weights, bool silu, Pages& states, int layer,
                std::vector<Legs> sequences);
  void recur(const Rows& x, RecurrenceShape shape, const Rows& constants, Pages& states, int layer,
             std::vector<Legs> sequences, Rows& out);
  void keep_rows(Rows& x, std::vector<int> rows);

  void run();
  // Runs the queued ops, then samples one row of `logits` for each of `params`.
  std::vector<Sample> sample(Rows& logits, const std::vector<SamplingParams>& params);

  const Kernels& kernels;
  CoreShare cores;
  // Cores left to other work, since a thread that is preempted holds up a whole op. Any thread may
  // set it.
  std::atomic<int> spared_cores{0};

 private:
  // Attention for one run on one kv head. If `segment` is negative the task covers all the keys.
  // Otherwise it covers that segment, and leaves its result at `partials_[partial]`.
  struct AttentionTask {
    Run run;
    int kv_head, segment, partial;
  };

  struct Product {
    LinearArgs args;
    // How the product is cut into tasks.
    int band_rows = 0, columns = 0, end_task = 0;
  };
  // Tokens' rows, grouped by expert.
  struct Slots {
    Operand inputs, activated;
    Rows results;
  };

  void check(const Operand& operand, int rows, int steps) const;
  void check(const Operand& x, const Rows& scores, const Experts&, const Rows& out, int rows) const;
  int query_heads(const Rows& qkv, const Pages& pages, const Batch& batch) const;
  // A view of `operand` that starts at `row` and `column`. `row` must be a multiple of tile_rows,
  // and `column` of 16.
  OperandView part_of(OperandView operand, int row, int column) const;
  void queue_linear(const Operand& x, const LinearArgs& args, int output_columns);
  LinearArgs head_of(const LinearArgs& args, int head, int input_steps, int output_columns) const;
  template <class Body>
  void run_tasks(const std::vector<Product>& products, const Body& body);
  void prepare_inputs(std::vector<Product>& products);
  void run_products(std::vector<Product>& products);
  std::vector<int> group_by_expert(Experts& experts, std::vector<int>& counts);
  // Routes the rows and runs their experts. Returns the unweighted results, indexed by
  // Choice::slot.
  RowsView run_experts(const Operand& x, RowsView scores, Experts& experts, int rows);
  // Queues `body(row, position)` for each of a batch's tokens.
  template <class Body>
  void queue_by_token(const Batch& batch, Body body);
  template <class Body>
  void queue_by_page(const Batch& batch, Body body);
  void run_attention(const AttentionArgs& args, const Batch& batch);

  const bool float32_inputs_;
  Pool pool_;
  int threads_ = 1;  // how many threads the current op may use
  std::vector<std::function<void()>> queue_;
  std::vector<AttentionTask> attention_tasks_, merge_tasks_;
  std::vector<Partial> partials_;
  std::vector<Choice> choices_;
  std::vector<float> gates_;
  std::unique_ptr<Memory> quantized_inputs_, term_scratch_;
  std::unique_ptr<Slots> slots_;
  std::vector<Sampler> samplers_;
};

}  // namespace kvrelay
