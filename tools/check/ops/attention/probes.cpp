// Which probes attention gets, at which shapes, and how each becomes a case.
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
    builder.sequences.push_back({flag_key(contract, "q_lens") ? queries : builder.queries,
                                 0,
                                 ragged_keys ? keys : builder.keys,
                                 {}});
  }
}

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

}  // namespace

Probes AttentionOperation::probes_at(const Plan& plan, const Shape& shape) const {
  const bool ragged_keys =
      std::ranges::find(plan.signature.tensors, "k_lens", &TensorDeclaration::name)
          ->is_in(plan.blank);
  const bool poison = plan.supports.nan;
  const AttentionInputBuilder outline{attention_contract(plan.blank, shape[5]),
                                      dtype_key(plan.blank, "q_dtype"),
                                      dtype_key(plan.blank, "k_dtype"),
                                      shape[0],
                                      shape[1],
                                      shape[2],
                                      shape[3],
                                      shape[4],
                                      shape[5]};
  const bool ragged = ragged_keys || flag_key(plan.blank, "q_lens");
  Probes probes;
  for (const AttentionProbes& part :
       {operand_probes(outline, ragged, poison), softmax_probes(outline), sum_probes(outline),
        AttentionProbes{{"realistic", realistic}}}) {
    for (const AttentionProbe& probe : part) {
      for (int64_t pass = 0; pass < probe.passes; ++pass) {
        // The golden files are realistic cases, and must not move with the other probes.
        const int64_t number = probe.kind == "realistic" ? 0 : std::ssize(probes);
        const auto fill = [=, this](Case& made, Random random) {
          AttentionInputBuilder builder = outline;
          builder.pass = pass;
          allocate(builder, made, ragged_keys, probe.lengths, number, random.fork(0));
          probe.fill(builder, random.fork(1));
          store_queries(builder, made);
          infer_keys(made);
          store_context(builder, shape, poison, random.fork(2), made);
        };
        probes.push_back({probe.kind, shape, fill});
      }
    }
  }
  return probes;
}

ProbeTable AttentionOperation::probes(const Plan& plan) const {
  std::vector<ShapeList> lists = attention_shapes();
  for (ShapeList& list : lists) {
    for (Shape& shape : list.shapes) shape.resize(plan.signature.dimensions.size());
  }
  return {{{[this, plan](const Shape& shape) { return probes_at(plan, shape); }, lists}}};
}

}  // namespace fp8check
