// Which probes attention gets, at which shapes, and how each becomes a case.
#include "core/orderings.h"
#include "core/pool.h"
#include "core/supports.h"
#include "core/tensors.h"
#include "ops/attention/probes/parts.h"

namespace fp8check {
namespace {

// B, Sq, Sk, Hq, Hkv, D, and the page of a paged cache.
std::vector<ShapeList> attention_shapes() {
  const std::set<std::string> edge{"census",   "lengths",   "lookup",
                                   "dense-qk", "late-peak", "stairs"};
  // Libraries have separate code for decode.
  std::set<std::string> own_code{"subsets", "dense-v", "offset",   "faint", "weights",
                                 "ramp",    "flat",    "end-peak", "lift"};
  own_code.insert(edge.begin(), edge.end());
  const std::set<std::string> small{"census", "offset"};
  const std::set<std::string> model{"census", "realistic"};
  constexpr Level kQuick = Level::quick;
  // clang-format off
  std::vector<ShapeList> all{
      // Each range of Sq and each head size may have its own kernel.
      {{{2, 1, 333, 6, 2, 128, 16}, {1, 2, 4069, 4, 2, 64, 16}, {2, 3, 131, 2, 1, 192, 16},
        {3, 5, 135, 2, 1, 96, 16}, {1, 9, 140, 4, 2, 80, 32}, {1, 17, 131, 2, 1, 64, 16},
        {1, 33, 133, 1, 1, 64, 64}, {1, 35, 33, 1, 1, 256, 32}, {1, 67, 139, 1, 1, 128, 32},
        {1, 130, 130, 1, 1, 64, 16}, {1, 257, 67, 1, 1, 64, 16}}},
      {{{1, 1, 1, 1, 1, 64, 16}}, kQuick, edge},
      {{{2, 1, 4097, 2, 1, 128, 64}}, kQuick, own_code},  // one KV head
      {{{5, 9, 300, 3, 3, 64, 16}}, kQuick, edge},        // every kind of length in one batch
      {{{1, 257, 257, 1, 1, 64, 128}}, kQuick, {"census", "stairs", "late-peak"}},
      {{{1, 70, 1100, 1, 1, 64, 256}}, kQuick, edge},
      {{{1, 1, 16411, 2, 1, 64, 16}}, kQuick, {"census", "lookup", "faint", "running-sum", "flat"}},
      // No ragged edge, whole tiles of several heads, and each ragged edge alone.
      {{{1, 128, 256, 1, 1, 64, 16}}, kQuick, edge},
      {{{2, 64, 128, 4, 2, 64, 16}, {1, 128, 255, 1, 1, 64, 16}, {1, 31, 256, 1, 1, 64, 16}},
       kQuick, small},
      {{{1, 16, 128, 2, 1, 80, 16}}, kQuick, edge},
      // Contexts of about one tile or less.
      {{{1, 2, 2, 2, 1, 64, 16}, {2, 4, 64, 2, 1, 96, 16}, {1, 8, 15, 7, 1, 64, 16},
        {1, 17, 17, 2, 2, 64, 16}, {1, 33, 65, 2, 1, 64, 16}, {1, 64, 64, 1, 1, 128, 16}},
       kQuick, small}};
  // Each range of Sq has a batch and grouped heads. Some have more queries than keys.
  for (const int64_t queries : {2, 4, 7, 13, 24, 67, 130, 260}) {
    all.back().shapes.push_back({2, queries, 33, 4, 2, 64, 16});
  }
  all.insert(all.end(), {
      {{{2, 67, 139, 4, 2, 64, 32}}, Level::standard},  // a chunk of a prompt
      // Decode and prefill, with the heads of Qwen3 and Granite models or a tensor-parallel share.
      {{{1, 1, 8192, 32, 4, 128, 16}, {4, 2, 1024, 16, 8, 128, 64}, {1, 384, 384, 8, 2, 128, 16},
        {1, 96, 640, 4, 4, 192, 64}, {1, 48, 2048, 4, 1, 256, 32}}, Level::standard, model},
      {{{1, 1, 32771, 8, 2, 128, 16}, {3, 300, 1500, 4, 2, 64, 64}}, Level::thorough},
      {{{1, 2048, 2048, 4, 1, 128, 16}}, Level::thorough, model}});
  // clang-format on
  return all;
}

// Shapes that kernels switch on, and that no pair of classes stands for.
std::vector<ShapeList> exempt_attention_shapes(const Plan& plan) {
  // clang-format off
  std::vector<ShapeList> all{
      // Batch times heads is 32,768, with grouped heads and without.
      {{{256, 1, 70, 128, 8, 128, 16}, {256, 1, 19, 128, 128, 64, 16}}},
      // Over 65,535 blocks: by token, by token and head, by tile of 16 queries, and by split.
      {{{5, 16384, 33, 1, 1, 64, 16}, {256, 3, 70, 128, 4, 64, 16}, {256, 17, 33, 128, 2, 64, 16},
        {256, 1, 1100, 128, 1, 64, 16}}},
      // Thousands of pages in a sequence, and over 65,535.
      {{{1, 1, 131072, 8, 1, 128, 16}, {1, 130, 32771, 4, 1, 128, 16}, {2, 1, 70001, 4, 1, 64, 1}}}};
  // Hq, Hkv and D of DeepSeek-V3, Qwen3-235B, -30B and -0.6B and DeepSeek-V4.1, whole and as the
  // share of one GPU in eight.
  const std::vector<Shape> models{{128, 128, 192}, {16, 16, 192}, {64, 4, 128}, {8, 1, 128},
                                  {32, 4, 128}, {4, 1, 128}, {16, 8, 128}, {2, 1, 128},
                                  {64, 1, 512}, {8, 1, 512}};
  // clang-format on
  // A limit on the queries cuts the shape above that has over 65,535 tokens.
  if (!plan.supports.dimensions.at("Sq").at_most.empty())
    all.push_back({{{256, 260, 260, 1, 1, 64, 16}}});
  for (const Shape& heads : models) {
    const int64_t keys = heads[1] > 8 ? 260 : 2100;
    all.push_back({{{3, 1, keys, heads[0], heads[1], heads[2], 16},
                    {1, 130, 260, heads[0], heads[1], heads[2], 64}}});
  }
  return all;
}

// Decode and prefill, with small pages and large ones.
std::vector<ShapeList> attention_pool_shapes() {
  // clang-format off
  return {{{{3, 1, 333, 8, 2, 128, 16}, {2, 130, 333, 4, 1, 128, 16}, {3, 1, 333, 4, 1, 64, 1},
            {3, 1, 1100, 4, 1, 128, 64}, {3, 1, 1100, 4, 1, 64, 256}, {2, 130, 1100, 2, 1, 64, 256}},
           Level::standard, {kBlockIdsProbe, kPool2GbProbe, kPool4GbProbe}}};
  // clang-format on
}

void realistic(AttentionInputBuilder& builder, Random random) {
  constexpr double kDeviation = 16;  // of the bell-shaped values, in a channel that is no outlier
  // Random::normal() is under 3.5, so even an outlier channel fits every FP8 format.
  constexpr double kMostGain = 4;
  // Real values then have a standard deviation near 1, and so do logits under the usual scale.
  const double q_deviation = is_fp8(builder.q.dtype()) ? kDeviation : 1;
  const auto scale = [&](uint64_t tensor, int64_t group) {
    return static_cast<float>((0.6 + 0.6 * random.fork(tensor).fork(group).uniform()) / kDeviation);
  };
  for (int64_t i = 0; i < builder.batch * builder.heads; ++i) {
    builder.q_scales.push_back(q_deviation == 1 ? 1
                                                : scale(0, builder.scale_group(i, builder.heads)));
  }
  for (int64_t i = 0; i < builder.batch * builder.kv_heads; ++i) {
    builder.k_scales.push_back(scale(1, builder.scale_group(i, builder.kv_heads)));
    builder.v_scales.push_back(scale(2, builder.scale_group(i, builder.kv_heads)));
  }
  builder.for_each_head(random.fork(3), [&](KvHead& head) {
    Random& own = head.random;
    std::vector<double> gains(builder.d);
    for (double& gain : gains) gain = own.below(32) == 0 ? kMostGain : 1;
    for (int64_t row = 0; row < builder.rows(); ++row) {
      for (int64_t d = 0, at = builder.row_at(head, row); d < builder.d; ++d) {
        builder.q.set_value(at + d, own.normal() * q_deviation);
      }
    }
    for (int64_t key = 0; key < builder.keys; ++key) {
      const int64_t k = builder.key_at(head, key), v = builder.value_at(head, key);
      for (int64_t d = 0; d < std::max(builder.d, builder.value_d); ++d) {
        if (d < builder.d) builder.k.set_value(k + d, own.normal() * kDeviation * gains[d]);
        if (d < builder.value_d) builder.v.set_value(v + d, own.normal() * kDeviation);
      }
    }
  });
}

// The lengths at which kernels go wrong. A sequence is empty only beside another.
int64_t awkward_length(const AttentionInputBuilder& builder, int64_t place, Random& random) {
  const int64_t edge = std::max<int64_t>(builder.keys - 2, 0) / 64 * 64;
  const std::array<int64_t, kAwkwardLengths> choices{
      edge + 1, builder.batch > 1 ? 0 : std::max<int64_t>(builder.keys - 1, 1),
      1 + random.below(builder.keys), 1, edge > 0 ? edge : builder.keys};
  return choices[place % kAwkwardLengths];
}

// Gives the builder its tensors, with zeros in them, and its sequences.
void allocate(AttentionInputBuilder& builder, const Case& contract, bool ragged_keys,
              Lengths lengths, int64_t case_number, Random random) {
  const int64_t batch = builder.batch;
  builder.granularity = granularity_of(contract, case_number);
  builder.q = Tensor(builder.q_dtype, {batch, builder.queries, builder.heads, builder.d});
  builder.k = Tensor(builder.k_dtype, {batch, builder.keys, builder.kv_heads, builder.d});
  builder.v = Tensor(dtype_key(contract, "v_dtype"),
                     {batch, builder.keys, builder.kv_heads, builder.value_d});
  for (int64_t i = 0; i < batch; ++i) {
    int64_t queries = builder.queries, keys = builder.keys;
    if (lengths == Lengths::awkward) {
      const int64_t place = i + builder.pass;
      keys = awkward_length(builder, place, random);
      queries = batch > 1 && place % kAwkwardLengths == 4 ? 0 : 1 + random.below(queries);
    } else if (lengths == Lengths::nearly_whole && i != case_number % batch) {
      queries -= random.below(queries / 4 + 1);
      keys -= random.below(keys / 4 + 1);
    }
    queries = fit_sequence_length(queries, builder.query_lengths);
    keys = fit_sequence_length(keys, builder.key_lengths);
    builder.sequences.push_back({flag_key(contract, "q_lens") ? queries : builder.queries,
                                 0,
                                 ragged_keys ? keys : builder.keys,
                                 {}});
  }
}

// Holds each sequence to limits such as Sq=1..Sk. Its queries are cut to its keys if `q_lens` can
// say so, and otherwise it gets more keys.
class SequenceOrder {
 public:
  SequenceOrder(const Plan& plan, Shape shape, bool ragged_keys)
      : dimensions_(names_in(plan.signature.dimensions)),
        shape_(std::move(shape)),
        limits_(plan.supports) {
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      Range& range = limits_.dimensions.at(dimensions_[axis]);
      range.max = shape_[axis];
      const bool varies = axis == 1 ? flag_key(plan.blank, "q_lens") : axis == 2 && ragged_keys;
      if (!varies) range.min = shape_[axis];
    }
  }

  void fit(std::vector<Sequence>& sequences) const {
    // In a paged cache, Sk is the most keys of any sequence, and that must reach the rows of q.
    if (limits_.dimensions.at("Sq").at_most == "Sk") {
      int64_t& keys = std::ranges::max_element(sequences, {}, &Sequence::keys)->keys;
      keys = fit_length(std::max(keys, shape_[1]), limits_.dimensions.at("Sk"));
    }
    for (Sequence& sequence : sequences) {
      Shape own = shape_;
      own[1] = sequence.queries;
      own[2] = sequence.keys;
      if (keeps_orderings(own, dimensions_, limits_)) continue;
      own = fit_shape(own, dimensions_, limits_);
      sequence.queries = own[1];
      sequence.keys = own[2];
    }
  }

 private:
  Names dimensions_;
  Shape shape_;
  Supports limits_;
};

void store_queries(const AttentionInputBuilder& builder, Case& made) {
  const auto scales = [&](const std::vector<float>& values) {
    return scale_tensor(values, builder.granularity, builder.batch, builder.kv_heads);
  };
  made.tensors["q"] = builder.q;
  made.tensors["q_scale"] = scales(builder.q_scales);
  made.tensors["k_scale"] = scales(builder.k_scales);
  made.tensors["v_scale"] = scales(builder.v_scales);
  std::vector<int64_t> lengths;
  for (const Sequence& sequence : builder.sequences) lengths.push_back(sequence.queries);
  if (flag_key(made, "q_lens")) {
    made.tensors["q_lens"] = tensor_from(Dtype::int32, {builder.batch}, lengths);
  }
}

bool has_key_lengths(const Plan& plan) {
  return std::ranges::find(plan.signature.tensors, "k_lens", &TensorDeclaration::name)
      ->is_in(plan.blank);
}

// A case's place in this list decides the shapes of its scales, so new kinds go into the next.
AttentionProbes kinds_at_listed_shapes(const Plan& plan, const AttentionInputBuilder& outline) {
  const bool ragged = has_key_lengths(plan) || flag_key(plan.blank, "q_lens");
  AttentionProbes all = operand_probes(outline, ragged, plan.supports.nan);
  std::ranges::copy(softmax_probes(outline), std::back_inserter(all));
  std::ranges::copy(sum_probes(outline), std::back_inserter(all));
  all.push_back({"realistic", realistic});
  return all;
}

AttentionProbes kinds_at_few_shapes(const Plan& /*plan*/, const AttentionInputBuilder& outline) {
  AttentionProbes all{{"survey", survey}};
  std::ranges::copy(extreme_scale_probes(outline), std::back_inserter(all));
  return all;
}

// The design takes one case of a kind. Most kinds need several columns to spell their logits.
AttentionProbes kinds_at_any_shape(const Plan& plan, const AttentionInputBuilder& outline) {
  constexpr int64_t kLeastColumns = 5, kMostChoices = 8;
  AttentionProbes all = kinds_at_few_shapes(plan, outline);
  for (AttentionProbe& probe : kinds_at_listed_shapes(plan, outline)) {
    probe.passes = std::min(probe.passes, kMostChoices);
    if (outline.d >= kLeastColumns || probe.kind == "realistic") all.push_back(std::move(probe));
  }
  return all;
}

// A plain cache has no Page.
std::vector<ShapeList> with_dimensions_of(const Plan& plan, std::vector<ShapeList> lists) {
  for (ShapeList& list : lists) {
    for (Shape& shape : list.shapes) shape.resize(plan.signature.dimensions.size());
  }
  return lists;
}

}  // namespace

Probes AttentionOperation::probes_at(const Plan& plan, Kinds kinds, const Shape& shape) const {
  const bool ragged_keys = has_key_lengths(plan);
  const bool poison = plan.supports.nan;
  const AttentionInputBuilder outline{attention_contract(plan.blank, shape[5]),
                                      dtype_key(plan.blank, "q_dtype"),
                                      dtype_key(plan.blank, "k_dtype"),
                                      shape[0],
                                      shape[1],
                                      shape[2],
                                      shape[3],
                                      shape[4],
                                      shape[5],
                                      plan.supports.dimensions.at("Sq"),
                                      plan.supports.dimensions.at("Sk")};
  const auto order = std::make_shared<const SequenceOrder>(plan, shape, ragged_keys);
  Probes probes;
  for (const AttentionProbe& probe : kinds(plan, outline)) {
    for (int64_t pass = 0; pass < probe.passes; ++pass) {
      // The golden files are realistic cases, and must not move with the other probes.
      const int64_t number = probe.kind == "realistic" ? 0 : std::ssize(probes);
      const auto fill = [=, this](Case& made, Random random) {
        AttentionInputBuilder builder = outline;
        builder.pass = pass;
        allocate(builder, made, ragged_keys, probe.lengths, number, random.fork(0));
        order->fit(builder.sequences);
        probe.fill(builder, random.fork(1));
        store_queries(builder, made);
        infer_keys(made);
        store_context(builder, shape, poison, random.fork(2), made);
      };
      probes.push_back({probe.kind, shape, fill});
    }
  }
  return probes;
}

ProbeTable AttentionOperation::probes(const Plan& plan) const {
  const auto at = [&](Kinds kinds) {
    return std::bind_front(&AttentionOperation::probes_at, this, plan, kinds);
  };
  const std::vector<ShapeList> few{{{{2, 1, 131, 4, 2, 64, 16}, {1, 17, 70, 2, 1, 64, 16}}}};
  Covering covering{.lead = {"survey"},
                    .ordinary = {{"Sk", {.min = 130}}},
                    .intermediates = {{"B", "Sq", "Sk", "Hq"}},
                    .exempt = with_dimensions_of(plan, exempt_attention_shapes(plan)),
                    .thorough_cap = 0x1p28};
  cover_heads_and_pages(plan, at(kinds_at_any_shape), covering);
  if (plan.signature.pool) {
    // A cache holds the keys, and at least one page for each sequence.
    covering.intermediates.push_back({"B", "Sk", "Hkv", "D"});
    covering.intermediates.push_back({"B", "Page", "Hkv", "D"});
    add_pool_probes(plan, attention_pool_shapes(), covering);
  }
  return {.groups = {{at(kinds_at_listed_shapes), with_dimensions_of(plan, attention_shapes())},
                     {at(kinds_at_few_shapes), with_dimensions_of(plan, few)}},
          .covering = covering};
}

}  // namespace fp8check
