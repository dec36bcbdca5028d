#include "ops/attention/operation.h"

#include <fmt/format.h>

#include <atomic>
#include <cmath>

#include "core/contract.h"
#include "core/tensors.h"
#include "fast/parallel.h"
#include "numerics/format_traits.h"
#include "ops/attention/any_p_scale.h"
#include "ops/attention/contract.h"
#include "ops/attention/judge.h"
#include "ops/attention/tensors.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

// Calls visit(head, query) for every row, from several threads.
template <class Visit>
void for_each_row(const Attention& attention, const Visit& visit) {
  if (attention.q.size() == 0) return;
  fast::parallel_for(std::ssize(attention.sequences) * attention.kv_heads(), [&](int64_t index) {
    const Head head(attention, index);
    fast::parallel_for(head.rows(), [&](int64_t row) { visit(head, head.query(row)); });
  });
}

}  // namespace

Signature AttentionOperation::declare_queries(const Case& contract) {
  const AttentionContract read = attention_contract(contract, 1);
  logit_units(contract);  // throws if the arch lacks the unit that is demanded
  // The queries of a KV head may share its scale.
  const Shape q = given_shape(contract, "q").value_or(Shape{});
  const Shape q_scale = given_shape(contract, "q_scale").value_or(Shape{});
  const bool shared = q.size() == 4 && q_scale.size() == 2 && q_scale[1] != q[2];
  Signature declared{
      .dimensions =
          {{"B", 2, 256, "sequence", 2},
           {"Sq", 40, 16384, "row", 1},
           {"Sk", 200, 131072, "", 1024},
           {.name = "Hq",
            .small = 4,
            .production = 128,
            .label = "head",
            .usual = 2,
            .may_be_empty = false,
            .multiple_of = "Hkv"},
           {.name = "Hkv", .small = 2, .production = 128, .usual = 2, .may_be_empty = false},
           {.name = "D",
            .small = 160,
            .production = 256,
            .label = "column",
            .usual = 128,
            .may_be_empty = false}},
      .tensors = {{"q", {dtype_key(contract, "q_dtype")}, {"B", "Sq", "Hq", "D"}, kStrided},
                  broadcast(contract, "q_scale", float_dtypes(), {"B", shared ? "Hkv" : "Hq"}),
                  broadcast(contract, "k_scale", float_dtypes(), {"B", "Hkv"}),
                  broadcast(contract, "v_scale", float_dtypes(), {"B", "Hkv"}),
                  {"q_lens", index_dtypes(), {"B"}, false, KeyValue{"q_lens", "true"}},
                  {"out", {read.out}, {"B", "Sq", "Hq", "D"}, kStrided}},
      .work_dimensions = {"B", "Sq", "Sk", "Hq", "D"},
      .work_factor = 2,
      .units = UnitUse::wide_halves};
  if (read.any_p_scale) declared.settled_keys["p_scale"] = fmt::to_string(read.p_scale);
  return declared;
}

Attention AttentionOperation::read(const Case& from) const {
  const Tensor& q = from.tensors.at("q");
  const int64_t batch = q.shape()[0];
  Context context = read_context(from);
  const Cache::Size& size = context.k.size();
  const std::vector<int64_t> queries =
      flag_key(from, "q_lens") ? read_lengths(from, "q_lens", q.shape()[1], "the length of 'q'")
                               : std::vector<int64_t>(batch, q.shape()[1]);
  for (int64_t i = 0; i < batch; ++i) context.sequences[i].queries = queries[i];
  return {q,
          context.k,
          context.v,
          std::move(context.sequences),
          read_scales(from, "q_scale", batch, q.shape()[2]),
          read_scales(from, "k_scale", batch, size.heads),
          read_scales(from, "v_scale", batch, size.heads),
          attention_contract(from, size.d)};
}

// Only the keys that a query sees cost anything. In a paged cache, no tensor has the length Sk.
CaseSize AttentionOperation::size_of_case(const Case& inputs) const {
  CaseSize size{Operation::size_of_case(inputs).lengths, 0};
  const Attention attention = read(inputs);
  int64_t& keys = size.lengths[2];
  if (!inputs.tensors.contains("k")) keys = 0;
  for (const Sequence& sequence : attention.sequences) {
    keys = std::max(keys, sequence.keys);
    for (int64_t query = 0; query < sequence.queries; ++query) {
      size.multiply_adds += visible_keys(attention.contract, sequence, query).size();
    }
  }
  size.multiply_adds *= 2 * attention.heads() * attention.d();
  return size;
}

std::optional<Case> AttentionOperation::crop(const Case& inputs, const Slice& slice) const {
  const Attention whole = read(inputs);
  const int64_t kv_heads = whole.kv_heads();
  Case part = inputs;
  if (slice.dimension == "Hq") {  // each KV head keeps the same part of its group
    if (slice.first % kv_heads != 0 || slice.length % kv_heads != 0) return std::nullopt;
    const int64_t group = slice.length / kv_heads;
    std::vector<int64_t> heads;
    for (int64_t i = 0; i < slice.length; ++i) {
      heads.push_back(i / group * whole.group() + slice.first / kv_heads + i % group);
    }
    keep_indices(part, {{"Hq", heads}});
  } else if (slice.dimension == "Hkv") {  // and their query heads go with them
    keep_indices(part,
                 {{"Hkv", consecutive(slice.first, slice.length)},
                  {"Hq", consecutive(slice.first * whole.group(), slice.length * whole.group())}});
  } else {
    std::optional<Case> cut = Operation::crop(inputs, slice);
    if (cut && slice.dimension == "Sq") shift_lengths(*cut, "q_lens", slice);
    if (cut && slice.dimension == "Sk") shift_lengths(*cut, "k_lens", slice);
    return cut;
  }
  return part;
}

std::string AttentionOperation::reference(Case& filled) const {
  filled.keys = keys_for_kernel(filled);
  const Attention attention = read(filled);
  std::optional<Unit> unit = logit_units(filled).demanded;
  if (unit && !is_narrow(*unit)) unit.reset();
  Tensor& out = filled.tensors.at("out");
  for_each_row(attention, [&](const Head& head, const Query& query) {
    int64_t index = query.row * attention.d();
    for (const double x : attend(head, query, head.dots(query, unit))) out.set_value(index++, x);
  });
  return fmt::format("no tiles, weights cast to {}, {}all else in f64",
                     name_of(attention.contract.weights),
                     unit ? "q.k by " + unit->name + ", " : "");
}

Verdict AttentionOperation::judge(const Case& judged) const {
  const Attention attention = read(judged);
  const auto judge = attention.contract.any_p_scale ? judge_any_p_scale : judge_attention;
  return judge(attention, judged.tensors.at("out"), logit_units(judged));
}

bool AttentionOperation::agrees_with_oracle(const Case& computed) const {
  const Attention attention = read(computed);
  const Tensor& out = computed.tensors.at("out");
  std::atomic<bool> agrees = true;
  for_each_row(attention, [&](const Head& /*head*/, const Query& query) {
    int64_t index = query.row * attention.d();
    for (const double x : oracle::attention_row(attention, query.row, true)) {
      if (round_to(out.dtype(), x) != out.value(index++)) agrees = false;
    }
  });
  return agrees;
}

Attention read_attention(const Case& from) {
  return dynamic_cast<const AttentionOperation&>(find_operation(from.kernel)).read(from);
}

}  // namespace fp8check
