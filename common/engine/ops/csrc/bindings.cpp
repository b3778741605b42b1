#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "checksum.h"
#include "compressor.h"
#include "copies.h"
#include "dispatch.h"
#include "stream.h"

namespace nb = nanobind;
using namespace kvrelay;

namespace {

using Squares = nb::ndarray<const uint32_t, nb::shape<-1, -1, kSquareWords>, nb::c_contig>;
using Panels = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig>;
using Writable = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Readable = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Stamps = nb::ndarray<uint64_t, nb::ndim<1>, nb::c_contig>;
using Indices = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig>;
using AdjustmentFields = std::tuple<std::vector<std::pair<int, float>>, std::optional<Indices>, int,
                                    float, float, float, nb::bytes>;
using SamplingFields = std::tuple<float, int, double, double, int, std::vector<int>, float,
                                  std::optional<AdjustmentFields>, int, bool>;
using SampleFields =
    std::tuple<int, float, std::vector<std::pair<int, float>>, std::optional<float>>;

using ByHeadFields = std::tuple<int, int, int, int, int>;
using RoutingFields = std::tuple<int, bool, float, bool, int, int>;
using ColumnsFields = std::tuple<Rows*, int, int>;
using LegFields = std::vector<std::vector<std::tuple<int, int, int, int>>>;
using ShapeFields = std::tuple<int, int, int, int, int, int, int, int, int, int, float, float>;

const std::map<std::string, Activation> kActivations = {
    {"", Activation::kNone},         {"gelu", Activation::kGelu},
    {"gelu_erf", Activation::kGeluErf}, {"relu2", Activation::kRelu2},
    {"swiglu", Activation::kSwiglu}, {"geglu", Activation::kGeglu},
    {"clamped_swiglu", Activation::kClampedSwiglu}};
const std::map<std::string, Combine> kCombinations = {
    {"copy", Combine::kCopy},           {"add", Combine::kAdd},
    {"times", Combine::kTimes},         {"times_sigmoid", Combine::kTimesSigmoid},
    {"times_silu", Combine::kTimesSilu}, {"times_gelu", Combine::kTimesGelu},
    {"soft_cap", Combine::kSoftCap}};

std::vector<Legs> read_legs(const LegFields& fields) {
  std::vector<Legs> sequences(fields.size());
  for (size_t i = 0; i < fields.size(); ++i) {
    for (const auto& [row, tokens, from, to] : fields[i]) sequences[i].push_back({row, tokens, from, to});
  }
  return sequences;
}

// A format, its panels as [panel][byte], and the order of its columns.
using SideFields = std::tuple<const Format*, Panels, std::optional<Indices>>;

void make_format(Format* self, int bits, FloatType float_codes, int zero, std::vector<int> table,
                 int block, FloatType scale_type, Offset offset, int sub_block, int sub_bits) {
  require(table.empty() || table.size() == 16, "a table needs 16 levels");
  new (self) Format(bits, float_codes, zero, table.empty() ? nullptr : table.data(), block,
                    scale_type, offset, sub_block, sub_bits);
}

struct Weight {
  explicit Weight(Squares squares)
      : squares(squares),
        view{squares.data(), static_cast<int>(squares.shape(0)),
             static_cast<int>(squares.shape(1))} {
    require(view.panels % 2 == 0, "a weight needs an even number of panels");
  }

  Weight(std::array<SideFields, 2> fields, int steps) : sides(std::move(fields)), view{} {
    view.panels = 2 * static_cast<int>(std::get<Panels>(sides[0]).shape(0));
    view.steps = steps;
    for (int index = 0; index < 2; ++index) {
      const auto& [format, panels, order] = sides[index];
      const int inputs = view.groups() * kGroup;
      require(2 * static_cast<int>(panels.shape(0)) == view.panels &&
                  panels.shape(1) == format->panel_bytes(view.groups()),
              "panels do not fit their format");
      const auto is_input = [&](int32_t input) { return -1 <= input && input < steps * kLanes; };
      require(!order || (static_cast<int>(order->size()) == inputs &&
                         std::all_of(order->data(), order->data() + inputs, is_input)),
              "an order must have an input for each column");
      view.sides[index] = {format, panels.data(), panels.shape(1), order ? order->data() : nullptr};
    }
  }

  void finish_with(std::vector<float> bias_values, float scale, const std::string& activation,
                   ByHeadFields by_head, std::pair<float, float> clamp) {
    view.scale = scale;
    view.activation = kActivations.at(activation);
    std::tie(view.gate_slope, view.gate_limit) = clamp;
    view.by_head = std::apply([](auto... fields) { return ByHead{fields...}; }, by_head);
    if (bias_values.empty()) return;
    const size_t half = bias_values.size() / 2;
    require(bias_values.size() <= static_cast<size_t>(view.panels) * kLanes, "the bias is too long");
    bias.resize(view.panels * kLanes);
    for (size_t i = 0; i < bias_values.size(); ++i) {
      // A gated weight's panels alternate between the two halves of its outputs.
      const size_t at = view.is_gated() ? (i % half / kLanes * 2 + i / half) * kLanes + i % half % kLanes : i;
      bias.at(at) = bias_values[i];
    }
    view.bias = bias.data();
  }

  Squares squares;
  std::array<SideFields, 2> sides;
  std::vector<float> bias;
  WeightView view;
  std::shared_ptr<Memory> compressed;
  std::vector<uint32_t> kept_whole;
};

using TermFields = std::pair<Weight*, std::vector<std::tuple<Weight*, int, int, int, int>>>;

void make_adapter(Adapter* self, const std::vector<std::optional<TermFields>>& sites) {
  Adapter adapter;
  for (const auto& fields : sites) {
    auto& term = adapter.terms.emplace_back();
    if (!fields) continue;
    term = Term{fields->first->view};
    for (const auto& [weight, first_step, first_panel, panels, stride] : fields->second) {
      require(!term->down.is_quantized() && !weight->view.is_quantized() && first_step >= 0 &&
                  first_step + weight->view.steps <= term->down.panels && first_panel >= 0 &&
                  panels <= weight->view.panels && stride > 0,
              "a term's matrices do not fit each other");
      term->ups.push_back({weight->view, first_step, first_panel, panels, stride});
      term->rank_steps = std::max(term->rank_steps, first_step + weight->view.steps);
      term->end_panel = std::max(term->end_panel, first_panel + (panels - 1) * stride + 1);
    }
  }
  new (self) Adapter(std::move(adapter));
}

// Gives each weight a compressed copy, and returns how many compressed well enough to use it. The
// copies share one mapping, so that small weights are in huge pages too.
int compress_weights(const std::vector<Weight*>& weights) {
  nb::gil_scoped_release released;
  size_t words = kLanes;
  for (const Weight* weight : weights) words += compressed_words(weight->view);
  const auto memory = std::make_shared<Memory>(sizeof(uint32_t) * words);
  uint32_t* room = static_cast<uint32_t*>(memory->data());
  int compressed_count = 0;
  for (Weight* weight : weights) {
    weight->compressed = memory;
    weight->view.compressed = compress(weight->view, room, weight->kept_whole);
    if (!weight->view.compressed.codes) continue;
    room += compressed_words(weight->view);
    ++compressed_count;
  }
  return compressed_count;
}

void make_experts(Experts* self, const std::vector<Weight*>& ups, const std::vector<Weight*>& downs,
                  RoutingFields routing, std::vector<float> bias, int first) {
  const auto views = [](const std::vector<Weight*>& weights) {
    std::vector<WeightView> found;
    for (const Weight* weight : weights) found.push_back(weight->view);
    return found;
  };
  const auto read = [](auto... fields) { return Routing{fields...}; };
  new (self) Experts(views(ups), views(downs), std::apply(read, routing), std::move(bias), first);
}

auto rows_array(Rows& rows) {
  return nb::ndarray<nb::numpy, float, nb::ndim<2>>(
      rows.view.data, {static_cast<size_t>(rows.capacity), static_cast<size_t>(rows.view.width)},
      nb::handle(), {rows.view.stride, 1});
}

nb::bytes read_pieces(const Pages& kv, const std::vector<int>& layers,
                      const std::vector<int>& pages) {
  require(layers.size() == pages.size(), "a piece needs a layer and a page");
  PyObject* empty = PyBytes_FromStringAndSize(nullptr, layers.size() * kv.piece_bytes());
  if (!empty) throw nb::python_error();
  nb::bytes data = nb::steal<nb::bytes>(empty);
  char* first = PyBytes_AsString(empty);
  {
    nb::gil_scoped_release released;
    for (size_t i = 0; i < layers.size(); ++i) {
      kv.read(layers[i], pages[i], first + i * kv.piece_bytes());
    }
  }
  return data;
}

void write_pieces(Pages& kv, const std::vector<int>& layers, const std::vector<int>& pages,
                  nb::bytes data) {
  require(layers.size() == pages.size() && data.size() == layers.size() * kv.piece_bytes(),
          "pieces have the wrong size");
  const char* first = data.c_str();
  nb::gil_scoped_release released;
  for (size_t i = 0; i < layers.size(); ++i) {
    kv.write(layers[i], pages[i], first + i * kv.piece_bytes());
  }
}

template <class Kv>
nb::bytes copy_pieces_out(const Kv& kv, int first_layer, int layers, std::vector<int> pages,
                          std::vector<uint64_t> seeds, std::vector<size_t> offsets, Writable to) {
  std::vector<uint64_t> checksums;
  {
    nb::gil_scoped_release released;
    checksums = copy_out(kv, {first_layer, layers, std::move(pages), std::move(seeds),
                              std::move(offsets), reinterpret_cast<char*>(to.data()), to.size()});
  }
  return nb::bytes(checksums.data(), sizeof(uint64_t) * checksums.size());
}

template <class Kv>
std::vector<int> copy_pieces_in(Kv& kv, int first_layer, int layers, std::vector<int> pages,
                                std::vector<uint64_t> seeds, std::vector<size_t> offsets,
                                Readable from, nb::bytes packed_checksums) {
  std::vector<uint64_t> checksums(packed_checksums.size() / sizeof(uint64_t));
  std::memcpy(checksums.data(), packed_checksums.data(), sizeof(uint64_t) * checksums.size());
  char* memory = reinterpret_cast<char*>(const_cast<uint8_t*>(from.data()));
  nb::gil_scoped_release released;
  return copy_in(kv, {first_layer, layers, std::move(pages), std::move(seeds), std::move(offsets),
                      memory, from.size()},
                 checksums);
}

LogitAdjustments read_adjustments(AdjustmentFields& fields, int vocabulary) {
  auto& [bias, history, prompt_tokens, repetition, frequency, presence, allowed] = fields;
  LogitAdjustments adjustments{std::move(bias), nullptr, 0, prompt_tokens,
                               repetition, frequency, presence};
  const auto check = [&](int token) { require(0 <= token && token < vocabulary, "no such token"); };
  for (const auto& entry : adjustments.bias) check(entry.first);
  if (history) {
    adjustments.history = history->data();
    adjustments.history_tokens = static_cast<int>(history->size());
    for (int at = 0; at < adjustments.history_tokens; ++at) check(adjustments.history[at]);
  }
  if (allowed.size()) {
    require(static_cast<int>(allowed.size()) >= divide_up(vocabulary, 8), "the mask is too short");
    adjustments.allowed = static_cast<const uint8_t*>(allowed.data());
  }
  return adjustments;
}

std::vector<SampleFields> sample(Stream& stream, Rows& logits, std::vector<SamplingFields> fields) {
  std::vector<SamplingParams> params;
  for (auto& [temperature, top_k, top_p, uniform, top, suppress, min_p, adjustments, forced_token,
              processed] : fields) {
    require(forced_token < logits.view.width, "no such token");
    params.push_back({temperature, top_k, top_p, uniform, top, std::move(suppress), min_p});
    params.back().forced_token = forced_token;
    params.back().processed = processed;
    if (adjustments) params.back().adjustments = read_adjustments(*adjustments, logits.view.width);
  }
  nb::gil_scoped_release released;
  std::vector<SampleFields> samples;
  for (Sample& sampled : stream.sample(logits, params)) {
    samples.emplace_back(sampled.token, sampled.logprob, std::move(sampled.top),
                         sampled.processed_logprob);
  }
  return samples;
}

}  // namespace

NB_MODULE(_native, module) {
  // The engine's thread may still hold its buffers when the interpreter exits.
  nb::set_leak_warnings(false);
  module.def("runnable_kernels", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable_kernels()) names.push_back(kernels->name);
    return names;
  });

  nb::class_<Rows>(module, "Rows")
      .def(nb::init<int, int>())
      .def("numpy", rows_array, nb::rv_policy::reference_internal);
  nb::class_<Operand>(module, "Operand");
  nb::enum_<FloatType>(module, "FloatType")
      .value("NONE", FloatType::kNone)
      .value("FLOAT8_E4M3FN", FloatType::kFloat8)
      .value("FLOAT16", FloatType::kFloat16)
      .value("BFLOAT16", FloatType::kBfloat16)
      .value("FLOAT32", FloatType::kFloat32);
  nb::enum_<Offset>(module, "Offset")
      .value("NONE", Offset::kNone)
      .value("MINIMUM", Offset::kMinimum)
      .value("ZERO_POINT", Offset::kZeroPoint);
  nb::class_<Format>(module, "Format").def("__init__", make_format);
  nb::class_<Weight>(module, "Weight")
      .def(nb::init<Squares>())
      .def(nb::init<std::array<SideFields, 2>, int>(), nb::keep_alive<1, 2>())
      .def("finish_with", &Weight::finish_with)
      .def(
          "link",
          [](Weight& self, int outputs, const Weight* rest) {
            require(0 < outputs && outputs <= self.view.panels * kLanes, "no such outputs");
            self.view.link_outputs = outputs;
            self.view.rest = rest ? &rest->view : nullptr;
          },
          nb::arg(), nb::arg().none(), nb::keep_alive<1, 3>());
  nb::class_<Experts>(module, "Experts")
      .def("__init__", make_experts, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("routed_tokens", [](const Experts& self) {
        return std::vector<uint64_t>(self.routed.begin(), self.routed.end());
      });
  nb::enum_<KvKind>(module, "KvKind")
      .value("PLAIN", KvKind::kPlain)
      .value("LATENT", KvKind::kLatent)
      .value("INT8", KvKind::kInt8)
      .value("STATE", KvKind::kState);
  module.def("compress_weights", compress_weights);
  nb::class_<Pages>(module, "Pages")
      .def(nb::init<int, int, int, int, KvKind>())
      .def("read", read_pieces)
      .def("write", write_pieces)
      .def("can_copy", [](const Pages& self) { return self.piece_bytes() >= kMinChecksumBytes; })
      .def("copy_out", copy_pieces_out<Pages>, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().noconvert())
      .def("copy_in", copy_pieces_in<Pages>);
  nb::class_<Copiers>(module, "Copiers").def("__init__", [](Copiers* self, int threads) {
    require(threads > 0, "a copy needs a thread");
    new (self) Copiers(threads);
  });
  nb::class_<StagedPieces>(module, "StagedPieces")
      .def(
          "__init__",
          [](StagedPieces* self, Writable memory, size_t piece_bytes, Copiers& copiers) {
            new (self) StagedPieces{reinterpret_cast<char*>(memory.data()), memory.size(),
                                    piece_bytes, &copiers};
          },
          nb::arg().noconvert(), nb::arg(), nb::arg(), nb::keep_alive<1, 2>(),
          nb::keep_alive<1, 4>())
      .def("copy_out", copy_pieces_out<StagedPieces>, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().noconvert())
      .def("copy_in", copy_pieces_in<StagedPieces>);
  module.attr("MIN_CHECKSUM_BYTES") = kMinChecksumBytes;
  nb::class_<Adapter>(module, "Adapter").def("__init__", make_adapter, nb::keep_alive<1, 2>());
  nb::class_<AdapterBatch>(module, "AdapterBatch")
      .def(nb::init<decltype(AdapterBatch::groups)>(), nb::keep_alive<1, 2>());
  nb::class_<Batch>(module, "Batch")
      .def(nb::init<const std::vector<int>&, const std::vector<int>&,
                    std::vector<std::vector<int>>, const std::vector<bool>&>());

  nb::class_<Stream>(module, "Stream")
      .def("__init__",
           [](Stream* self, const std::string& kernels, int threads, bool float32_inputs) {
             new (self) Stream(find_kernels(kernels), threads, float32_inputs);
           })
      .def(
          "share_cores",
          [](Stream& self, Stamps stamps, int slot) {
            require(0 <= slot && slot < static_cast<int>(stamps.size()), "no such slot");
            self.cores = CoreShare(stamps.data(), static_cast<int>(stamps.size()), slot);
          },
          nb::keep_alive<1, 2>())
      .def_prop_rw(
          "spared_cores", [](Stream& self) { return self.spared_cores.load(); },
          [](Stream& self, int count) { self.spared_cores = std::max(0, count); })
      .def("compressed_rows", [](Stream& self) { return self.kernels.compressed_rows; })
      .def("rest", [](Stream& self) { self.cores.release(); })
      .def("operand", [](Stream& self, int capacity,
                         int width) { return new Operand(self.operand(capacity, width)); })
      .def("embed", [](Stream& self, const Weight& table, std::vector<int> tokens, float scale,
                       Rows& out) { self.embed(table.view, std::move(tokens), scale, false, out); })
      .def("embed_add", [](Stream& self, const Weight& table, std::vector<int> tokens,
                           Rows& out) { self.embed(table.view, std::move(tokens), 1, true, out); })
      .def("rms_norm", [](Stream& self, const Rows& x, const Rows& gain, float eps, Operand& out,
                          int rows) { self.norm(x, gain, false, eps, out, rows); })
      .def("layer_norm", [](Stream& self, const Rows& x, const Rows& gain, float eps, Operand& out,
                            int rows) { self.norm(x, gain, true, eps, out, rows); })
      .def("layer_norm_in_place", &Stream::layer_norm_in_place)
      .def("norm_heads", &Stream::norm_heads)
      .def("to_operand", &Stream::to_operand)
      .def("to_rows", &Stream::to_rows)
      .def("add_experts", &Stream::add_experts)
      .def("expert_terms", &Stream::expert_terms)
      .def("linear", [](Stream& self, const Operand& x, const Weight& weight, Rows& out,
                        int rows) { self.linear(x, weight.view, out, rows, Finish::kStore); })
      .def("linear_add", [](Stream& self, const Operand& x, const Weight& weight, Rows& out,
                            int rows) { self.linear(x, weight.view, out, rows, Finish::kAdd); })
      .def("activate", [](Stream& self, const Operand& x, const Weight& weight, Operand& out,
                          int rows) { self.activate(x, weight.view, out, rows); })
      .def("preactivate", [](Stream& self, const Operand& x, const Weight& weight, Rows& out, int rows) {
        WeightView plain = weight.view;
        plain.activation = Activation::kNone;
        self.linear(x, plain, out, rows, Finish::kStore);
      })
      .def("apply_activation", [](Stream& self, const Rows& x, const Weight& weight, Operand& out,
                                  int rows) { self.apply_activation(x, weight.view, out, rows); })
      .def("add_terms", &Stream::add_terms)
      .def("rope_and_store", &Stream::rope_and_store)
      .def("rope_rows_and_store", &Stream::rope_rows_and_store)
      .def("attend", &Stream::attend, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg("sinks").none() = nb::none())
      .def("rotate", &Stream::rotate)
      .def("scale_by_position", &Stream::scale_by_position)
      .def("combine", [](Stream& self, const std::string& how, ColumnsFields x, ColumnsFields y, int rows) {
        self.combine(kCombinations.at(how), *std::get<0>(x), std::get<1>(x), std::get<2>(x),
                     *std::get<0>(y), std::get<1>(y), std::get<2>(y), rows);
      })
      .def("convolve", [](Stream& self, Rows& x, int first_column, const Rows& weights, bool silu,
                          Pages& states, int layer, const LegFields& legs) {
        self.convolve(x, first_column, weights, silu, states, layer, read_legs(legs));
      })
      .def("recur", [](Stream& self, const Rows& x, ShapeFields shape, const Rows& constants,
                       Pages& states, int layer, const LegFields& legs, Rows& out) {
        const auto read = [](auto... fields) { return RecurrenceShape{fields...}; };
        self.recur(x, std::apply(read, shape), constants, states, layer, read_legs(legs), out);
      })
      .def("keep_rows", &Stream::keep_rows)
      .def("run", &Stream::run, nb::call_guard<nb::gil_scoped_release>())
      .def("draw", sample);
}
