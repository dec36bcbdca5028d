// Which probes attention gets, at which shapes.
#include <set>

#include "core/contract.h"
#include "core/plan.h"
#include "core/tensors.h"
#include "gemm/gemm.h"
#include "numerics/format_traits.h"
#include "ops/attention/contract.h"
#include "ops/attention/operation.h"
#include "ops/attention/probes/parts.h"
#include "ops/attention/tensors.h"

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

// The lengths at which kernels go wrong. A sequence is empty only beside another.
int64_t awkward_length(const AttentionInputBuilder& builder, int64_t turn, Random& random) {
  const int64_t edge = std::max<int64_t>(builder.keys - 2, 0) / 64 * 64;
  const std::array<int64_t, kAwkwardLengths> choices{
      edge + 1, builder.batch > 1 ? 0 : std::max<int64_t>(builder.keys - 1, 1),
      1 + random.below(builder.keys), 1, edge > 0 ? edge : builder.keys};
  return choices[turn % kAwkwardLengths];
}

// Sequence `index` of a contract that has both kinds of length.
Sequence ragged_sequence(const AttentionInputBuilder& builder, Lengths lengths, int64_t index,
                         int64_t turn, Random& random) {
  Sequence sequence{builder.queries, 0, builder.keys, {}};
  if (lengths == Lengths::awkward) {
    const int64_t place = index + builder.pass;
    sequence.keys = awkward_length(builder, place, random);
    const bool idle = builder.batch > 1 && place % kAwkwardLengths == 4;
    sequence.queries = idle ? 0 : 1 + random.below(builder.queries);
  } else if (lengths == Lengths::nearly_whole && index != turn % builder.batch) {
    sequence.queries -= random.below(builder.queries / 4 + 1);
    sequence.keys -= random.below(builder.keys / 4 + 1);
  }
  return sequence;
}

AttentionInputBuilder outline_of(const Case& contract, const Shape& shape, int64_t turn) {
  return {attention_contract(contract, shape[5]),
          granularity_of(contract, turn),
          shape[0],
          shape[1],
          shape[2],
          shape[3],
          shape[4],
          shape[5]};
}

AttentionProbes all_probes(const Case& contract, const Shape& shape, bool ragged_keys, bool nan) {
  const AttentionInputBuilder outline = outline_of(contract, shape, 0);
  const Dtype q = dtype_key(contract, "q_dtype");
  const bool fp8_logits = is_fp8(q) && contract.keys.at("dequantize") == "none";
  const bool ragged = ragged_keys || flag_key(contract, "q_lens");
  AttentionProbes all = operand_probes(outline, q, dtype_key(contract, "k_dtype"), ragged, nan);
  for (const AttentionProbes& more : {softmax_probes(outline, fp8_logits), sum_probes(outline)}) {
    all.insert(all.end(), more.begin(), more.end());
  }
  all.push_back({"realistic", fill_attention_realistically});
  return all;
}

void allocate(AttentionInputBuilder& builder, const Case& contract, bool ragged_keys,
              Lengths lengths, int64_t turn, Random random) {
  builder.q = Tensor(dtype_key(contract, "q_dtype"),
                     {builder.batch, builder.queries, builder.heads, builder.d});
  builder.k = Tensor(dtype_key(contract, "k_dtype"),
                     {builder.batch, builder.keys, builder.kv_heads, builder.d});
  builder.v = Tensor(dtype_key(contract, "v_dtype"), builder.k.shape());
  for (int64_t i = 0; i < builder.batch; ++i) {
    Sequence sequence = ragged_sequence(builder, lengths, i, turn, random);
    if (!flag_key(contract, "q_lens")) sequence.queries = builder.queries;
    if (!ragged_keys) sequence.keys = builder.keys;
    builder.sequences.push_back(sequence);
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
    made.tensors["q_lens"] = integer_tensor(Dtype::int32, {builder.batch}, lengths);
  }
  infer_attention_keys(made);
}

}  // namespace

Probes AttentionOperation::probes_at(const Plan& plan, const Shape& shape) const {
  const bool ragged_keys =
      std::ranges::find(plan.signature.tensors, "k_lens", &TensorDeclaration::name)
          ->is_in(plan.blank);
  const bool poison = plan.supports.nan;
  Probes probes;
  int64_t count = 0;
  for (const AttentionProbe& probe : all_probes(plan.blank, shape, ragged_keys, poison)) {
    for (int64_t pass = 0; pass < probe.passes; ++pass) {
      // The golden files are realistic cases, and must not move with the other probes.
      const int64_t turn = probe.kind == "realistic" ? 0 : count++;
      probes.push_back({probe.kind, shape, [=, this](Case& made, Random random) {
                          AttentionInputBuilder builder = outline_of(made, shape, turn);
                          builder.pass = pass;
                          allocate(builder, made, ragged_keys, probe.lengths, turn, random.fork(0));
                          probe.fill(builder, random.fork(1));
                          store_queries(builder, made);
                          store_context(builder, shape, poison, random.fork(2), made);
                        }});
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
