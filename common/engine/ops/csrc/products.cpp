// The Stream's linear ops: how their products are checked, and cut into tasks.
#include <algorithm>

#include "stream.h"

namespace kvrelay {
namespace {

// A task's input is kept this small so that it stays in L2 while the weights stream past.
constexpr int kInputBytesPerTask = 300 << 10;
// However wide the input, a band has this many tiles, among which to share reading the weights.
// Quantised weights are also unpacked for each band.
constexpr int kLeastTiles = 8, kLeastQuantizedTiles = 16;

int distinct_sides(const WeightView& weight) {
  return !weight.is_quantized() ? 0 : weight.sides_are_alike() ? 1 : 2;
}

// The rows are cut into equal bands, each of which is multiplied by all the panels in turn.
int band_rows(const Kernels& kernels, const LinearArgs& args) {
  const WeightView& weight = args.weight;
  const int tile = weight.is_quantized() ? kernels.quantized_tile_rows : kernels.tile_rows;
  const int tiles = divide_up(args.rows, tile);
  if (tiles <= kLeastTiles) return tiles * tile;
  int most = kInputBytesPerTask / (tile * weight.steps * kLanes * kernels.operand_bytes);
  if (weight.is_quantized()) {
    most = kInputBytesPerTask / kernels.input_bytes(*weight.sides[0].format, weight.groups(), tile);
    most = std::clamp(most, kLeastQuantizedTiles, kMostBandRows / tile);
  }
  return divide_up(tiles, divide_up(tiles, std::max(kLeastTiles, most))) * tile;
}

}  // namespace

void Stream::linear(const Operand& x, WeightView weight, Rows& out, int rows, Finish finish) {
  require(rows <= out.capacity && weight.activation == Activation::kNone &&
              (weight.by_head.heads || out.view.stride == weight.panels * kLanes),
          "rows have the wrong shape");
  queue_linear(x, {x.view, weight, finish, out.view, {}, rows}, out.view.stride);
}

void Stream::activate(const Operand& x, WeightView weight, Operand& out, int rows) {
  const int steps = out.view.steps;
  const bool gated = weight.is_gated();
  check(out, rows, steps);
  require(gated ? weight.panels == 2 * steps && !weight.by_head.heads
                : weight.panels == steps + steps % 2,
          "operand has the wrong shape");
  queue_linear(x, {x.view, weight, Finish::kActivate, {}, out.view, rows}, steps * kLanes);
}

OperandView Stream::part_of(OperandView operand, int row, int column) const {
  const size_t before = static_cast<size_t>(row) * operand.steps * kLanes + column * kernels.tile_rows;
  operand.data = static_cast<char*>(operand.data) + before * kernels.operand_bytes;
  return operand;
}

LinearArgs Stream::head_of(const LinearArgs& all, int head, int input_steps, int output_columns) const {
  LinearArgs args = all;
  WeightView& weight = args.weight;
  const ByHead cut = weight.by_head;
  weight.panels /= cut.heads;
  const int input = cut.input_first + head * cut.input_stride;
  const int output = cut.output_first + head * cut.output_stride;
  const int outputs = weight.link_outputs ? weight.link_outputs : weight.panels * kLanes;
  require(weight.link_outputs ? args.finish == Finish::kStore : output % kLanes == 0 && !weight.bias,
          "a weight cannot be cut in this way");
  require(weight.panels % 2 == 0 && input % kLanes == 0 && (input | output) >= 0 &&
              input / kLanes + weight.steps <= input_steps && output + outputs <= output_columns,
          "a head's columns do not fit");
  const size_t squares = static_cast<size_t>(head) * weight.panels * weight.steps;
  if (weight.is_quantized()) {
    for (Side& side : weight.sides) side.data = side.panel(head * weight.panels);
  } else {
    weight.data += squares * kSquareWords;
  }
  if (weight.compressed.codes) {
    weight.compressed.codes += squares * kCodeWords;
    weight.compressed.headers += squares;
  }
  args.x = part_of(args.x, 0, input);
  if (args.finish == Finish::kActivate) {
    args.activated = part_of(args.activated, 0, output);
  } else {
    args.out.data += output;
  }
  return args;
}

void Stream::queue_linear(const Operand& x, const LinearArgs& args, int output_columns) {
  const bool is_cut = args.weight.by_head.heads;
  check(x, args.rows, is_cut ? x.view.steps : args.weight.steps);
  std::vector<Product> products;
  if (!is_cut) products.push_back({args});
  for (const WeightView* link = &args.weight; is_cut && link; link = link->rest) {
    LinearArgs own = args;
    own.weight = *link;
    for (int head = 0; head < link->by_head.heads; ++head) {
      products.push_back({head_of(own, head, x.view.steps, output_columns)});
    }
  }
  if (args.rows <= 0) return;
  queue_.push_back([this, products = std::move(products)]() mutable { run_products(products); });
}

// Calls `body(product, task)` for each product's tasks, which its `end_task` counts.
template <class Body>
void Stream::run_tasks(const std::vector<Product>& products, const Body& body) {
  pool_.run(products.empty() ? 0 : products.back().end_task, threads_, [&](int task, int) {
    const auto is_before = [&](const Product& product) { return product.end_task <= task; };
    const auto found = std::partition_point(products.begin(), products.end(), is_before);
    body(*found, found == products.begin() ? task : task - found[-1].end_task);
  });
}

void Stream::prepare_inputs(std::vector<Product>& products) {
  const auto bytes_for = [&](const LinearArgs& args, int side) {
    const Format& format = *args.weight.sides[side].format;
    return (kernels.input_bytes(format, args.weight.groups(), args.rows) + 63) / 64 * 64;
  };
  size_t bytes = 0;
  for (const Product& product : products) {
    for (int side = 0; side < distinct_sides(product.args.weight); ++side) bytes += bytes_for(product.args, side);
  }
  if (!bytes) return;
  if (!quantized_inputs_ || quantized_inputs_->size() < bytes) {
    quantized_inputs_ = std::make_unique<Memory>(2 * bytes);  // so that it seldom grows again
  }
  char* room = static_cast<char*>(quantized_inputs_->data());
  int tasks = 0;
  for (Product& product : products) {
    LinearArgs& args = product.args;
    for (int side = 0; side < distinct_sides(args.weight); room += bytes_for(args, side++)) {
      std::fill(args.inputs + side, args.inputs + 2, room);
    }
    product.end_task = tasks += args.weight.is_quantized() ? divide_up(args.rows, kernels.tile_rows) : 0;
  }
  run_tasks(products, [&](const Product& product, int tile) {
    const LinearArgs& args = product.args;
    const int row = tile * kernels.tile_rows, end = std::min(args.rows, row + kernels.tile_rows);
    for (int side = 0; side < distinct_sides(args.weight); ++side) kernels.prepare_inputs(args, side, row, end);
  });
}

void Stream::run_products(std::vector<Product>& products) {
  prepare_inputs(products);
  int all_panels = 0, tasks = 0;
  for (Product& product : products) {
    product.band_rows = band_rows(kernels, product.args);
    all_panels += divide_up(product.args.rows, product.band_rows) * product.args.weight.panels;
  }
  const int bf16_panels = all_panels >= 6 * threads_ ? 6 : 2;
  for (Product& product : products) {
    const LinearArgs& args = product.args;
    const int task_panels = !args.weight.is_quantized() ? bf16_panels : args.rows == 1 ? 4 : 2;
    product.columns = divide_up(args.weight.panels, task_panels);
    product.end_task = tasks += divide_up(args.rows, product.band_rows) * product.columns;
  }
  run_tasks(products, [&](const Product& product, int task) {
    const LinearArgs& args = product.args;
    const int row = task / product.columns * product.band_rows, column = task % product.columns;
    const int end_row = std::min(args.rows, row + product.band_rows);
    if (args.weight.is_quantized()) {
      if (args.rows > 1) return kernels.linear_quantized(args, row, end_row, 2 * column);
      // A pair from each half of the weight, so that all four streams run on into the next task.
      const int second = 2 * (column + product.columns);
      return kernels.linear_quantized_row(args, 2 * column, second < args.weight.panels ? second : 2 * column);
    }
    const int panel = column * bf16_panels, end_panel = std::min(args.weight.panels, panel + bf16_panels);
    if (args.rows <= kernels.compressed_rows && args.weight.compressed.codes) {
      return kernels.linear_compressed(args, args.rows, panel, end_panel);
    }
    kernels.linear(args, row, end_row, panel, end_panel);
  });
}

}  // namespace kvrelay
