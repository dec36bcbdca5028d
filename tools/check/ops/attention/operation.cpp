#include "ops/attention/operation.h"

#include <fmt/format.h>

#include <atomic>
#include <cmath>

#include "core/contract.h"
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

void AttentionOperation::default_lengths(Shape& partial) const {
  int64_t& heads = partial[3];
  int64_t& kv_heads = partial[4];
  if (kv_heads == 0) kv_heads = heads % 2 == 0 ? 2 : 1;
  const Shape defaults{2, 1, 1024, 2 * kv_heads, kv_heads, 128, 16};
  for (size_t axis = 0; axis < partial.size(); ++axis) {
    if (partial[axis] == 0) partial[axis] = defaults[axis];
  }
}

std::vector<Key> AttentionOperation::keys(const Arch& arch) const {
  return attention_keys(arch, holder("k"), holder("v"));
}

void AttentionOperation::infer_keys(Case& partial) const { infer_attention_keys(partial); }

void AttentionOperation::settle_keys(Case& contract) const { settle_attention_keys(contract); }

void AttentionOperation::check_keys(const Case& contract) const {
  attention_contract(contract, 1);
  logit_units(contract);
}

void AttentionOperation::check_shape(const Case& /*contract*/, const Shape& shape) const {
  if (shape[3] % shape[4] != 0) {
    throw Error(fmt::format("Hq={} is not a multiple of Hkv={}", shape[3], shape[4]));
  }
}

Attention AttentionOperation::read(const Case& from) const {
  const Tensor& q = tensor_of_rank(from, "q", 4, "[B,Sq,Hq,D]");
  const int64_t batch = q.shape()[0];
  const int64_t heads = q.shape()[2];
  if (heads == 0 || q.shape()[3] == 0) throw Error("tensor 'q' must have heads, and D above 0");
  Context context = read_context(from, batch);
  const Cache::Size& size = context.k.size();
  if (size.d != q.shape()[3]) {
    throw Error(
        fmt::format("tensor '{}' has D={}, but 'q' has D={}", holder("k"), size.d, q.shape()[3]));
  }
  if (size.heads == 0 || heads % size.heads != 0) {
    throw Error(
        fmt::format("tensor 'q' has {} heads, which is not a multiple of the {} heads of '{}'",
                    heads, size.heads, holder("k")));
  }
  const std::vector<int64_t> queries =
      from.keys.at("q_lens") == "true"
          ? read_lengths(from, "q_lens", batch, q.shape()[1], "the length of 'q'")
          : std::vector<int64_t>(batch, q.shape()[1]);
  for (int64_t i = 0; i < batch; ++i) context.sequences[i].queries = queries[i];
  return {q,
          context.k,
          context.v,
          std::move(context.sequences),
          read_scales(from, "q_scale", batch, heads, size.heads),
          read_scales(from, "k_scale", batch, size.heads, size.heads),
          read_scales(from, "v_scale", batch, size.heads, size.heads),
          attention_contract(from, size.d)};
}

std::map<std::string, TensorSpec> AttentionOperation::outputs(const Case& inputs) const {
  const Attention attention = read(inputs);
  return {{"out", {attention.contract.out, attention.q.shape()}}};
}

Shape AttentionOperation::lengths(const Case& inputs) const {
  const Attention attention = read(inputs);
  const int64_t page = attention.k.size().page;
  int64_t keys = is_paged() ? 0 : page;
  for (const Sequence& sequence : attention.sequences) keys = std::max(keys, sequence.keys);
  Shape shape{std::ssize(attention.sequences),
              attention.queries(),
              keys,
              attention.heads(),
              attention.kv_heads(),
              attention.d()};
  if (is_paged()) shape.push_back(page);
  return shape;
}

int64_t AttentionOperation::multiply_adds(const Case& inputs) const {
  const Attention attention = read(inputs);
  int64_t pairs = 0;
  for (const Sequence& sequence : attention.sequences) {
    for (int64_t query = 0; query < sequence.queries; ++query) {
      pairs += visible_keys(attention.contract, sequence, query).size();
    }
  }
  return 2 * pairs * attention.heads() * attention.d();
}

std::string AttentionOperation::reference(Case& filled) const {
  settle_attention_keys(filled);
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

const AttentionOperation& attention_operation_of(const std::string& kernel) {
  return dynamic_cast<const AttentionOperation&>(find_operation(kernel));
}

Attention read_attention(const Case& from) {
  return attention_operation_of(from.kernel).read(from);
}

}  // namespace fp8check
