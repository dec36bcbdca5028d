// Attention's keys, signature and reference.
#include "ops/attention/operation.h"

#include <fmt/format.h>

#include <atomic>
#include <cmath>

#include "core/tensors.h"
#include "fast/attend.h"
#include "fast/parallel.h"
#include "ops/attention/replay.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

// In the order of their enumerations.
const Names kCausalNames{"false", "true", "top-left"};
const Names kPrescale{"none", "q", "qk"};

Dtype dequantized_dtype(const Case& contract) {
  return key_is(contract, "dequantize", "none") ? Dtype::f32 : dtype_key(contract, "dequantize");
}

void read_weights(const Case& from, AttentionContract& contract) {
  const bool fnuz = format_of(dtype_key(from, "v_dtype")).specials == Specials::fnuz;
  const Dtype e4m3 = fnuz ? Dtype::e4m3fnuz : Dtype::e4m3fn;
  contract.weights = from.keys.at("p_dtype") == "e4m3" ? e4m3 : dtype_key(from, "p_dtype");
  const std::optional<double> p_scale = number_key(from, "p_scale");
  if (from.keys.at("p_scale") == "any") {
    contract.any_p_scale = true;
    contract.p_scale = pow2(exponent_of(largest(e4m3)));
    return;
  }
  // Nothing is gained by scaling 16-bit weights tile by tile.
  contract.p_scale_per_tile = !p_scale && is_fp8(contract.weights);
  contract.p_scale = p_scale.value_or(contract.p_scale_per_tile ? largest(e4m3) : 1);
  const double most = std::min(largest(contract.weights), 0x1p15);
  if (contract.p_scale < 1 || contract.p_scale > most) {
    throw Error(fmt::format("p_scale={} is out of range: for weights in {} it must be from 1 to {}",
                            from.keys.at("p_scale"), name_of(contract.weights), most));
  }
}

// Lengths that counted from 0 now count within a slice. The case may lack the tensor.
void shift_lengths(Case& part, const std::string& name, const Slice& kept) {
  if (!part.tensors.contains(name)) return;
  Tensor& tensor = part.tensors.at(name);
  std::vector<int64_t> lengths = integers_in(tensor);
  for (int64_t& length : lengths) length = std::clamp<int64_t>(length - kept.first, 0, kept.length);
  tensor = tensor_from(tensor.dtype(), tensor.shape(), lengths);
}

}  // namespace

std::vector<Key> attention_keys(const Arch& arch, const std::string& k, const std::string& v) {
  std::vector<Dtype> queries = fp8_dtypes();
  queries.insert(queries.end(), {Dtype::bf16, Dtype::f16});
  return {{"q_dtype", dtype_choices(arch.e4m3, queries), "q"},
          {"k_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), k},
          {"v_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), v},
          {"out_dtype", {"bf16", "f16", "f32"}, "out"},
          {"softmax_scale", {"auto"}, "", true},
          {"causal", kCausalNames},
          {"window", {"0", "none", "-1"}, "", true},
          {.name = "empty_rows", .choices = {"zero", "any"}, .optional = true, .freedoms = {"any"}},
          {.name = "p_dtype", .choices = {"e4m3", "bf16", "f16"}, .freedoms = {"bf16", "f16"}},
          {.name = "p_scale", .choices = {"any", "per-tile"}, .or_number = true, .freedoms = {"1"}},
          {.name = "dequantize", .choices = {"none", "bf16", "f16"}, .freedoms = {"bf16", "f16"}},
          {.name = "prescale", .choices = kPrescale, .freedoms = {"q", "qk"}},
          {.name = "score_dtype", .choices = {"f32", "bf16", "f16"}, .freedoms = {"bf16", "f16"}},
          {.name = "accumulate", .choices = {"promoted", "fast"}, .freedoms = {"fast"}},
          {.name = "v_scale_at",
           .choices = {"f32", "after-round"},
           .optional = true,
           .freedoms = {"after-round"}},
          {.name = "partials", .choices = {"f32", "bf16", "f16"}, .freedoms = {"f16", "bf16"}},
          unit_key(),
          schedule_key(),
          scales_key(),
          {"q_lens", {"false", "true"}}};
}

void AttentionOperation::infer_keys(Case& partial) const {
  Keys& keys = partial.keys;
  if (keys.contains("q_dtype") && is_fp8(dtype_key(partial, "q_dtype"))) {
    keys.try_emplace("k_dtype", keys.at("q_dtype"));
  }
  if (keys.contains("k_dtype")) {
    for (const char* key : {"q_dtype", "v_dtype"}) keys.try_emplace(key, keys.at("k_dtype"));
  }
  if (keys.contains("dequantize") && keys.at("dequantize") != "none") {
    for (const char* key : {"p_dtype", "out_dtype"}) keys.try_emplace(key, keys.at("dequantize"));
  }
  // 16-bit weights have the range to need no p_scale.
  std::string& p_scale = keys.try_emplace("p_scale", "any").first->second;
  if (p_scale == "any" && keys.contains("p_dtype") && keys.at("p_dtype") != "e4m3") p_scale = "1";
  if (keys.contains("window") && integer_key(partial, "window").value_or(0) <= 0) {
    keys["window"] = "0";
  }
  // A kernel is handed a number, and so is whoever reads a file.
  const auto q = partial.tensors.find("q");
  std::string& scale = keys.try_emplace("softmax_scale", "auto").first->second;
  if (scale == "auto" && q != partial.tensors.end() && q->second.shape().size() == 4 &&
      q->second.shape()[3] > 0) {
    scale = fmt::to_string(1 / std::sqrt(static_cast<double>(q->second.shape()[3])));
  }
  // A file may leave out the scale of a 16-bit q, but a kernel always gets one.
  if (q != partial.tensors.end() && !is_fp8(q->second.dtype())) {
    const float one = 1;
    partial.tensors.try_emplace("q_scale", Tensor::copy_of(Dtype::f32, {1}, &one));
  }
}

AttentionContract attention_contract(const Case& from, int64_t d) {
  using Contract = AttentionContract;
  Contract contract;
  contract.softmax_scale =
      number_key(from, "softmax_scale").value_or(1 / std::sqrt(static_cast<double>(d)));
  contract.causal = enum_key<Contract::Causal>(from, "causal", kCausalNames);
  contract.window = integer_key(from, "window").value_or(0);
  contract.dequantize = dequantized_dtype(from);
  contract.prescale = enum_key<Contract::Prescale>(from, "prescale", kPrescale);
  contract.scores = dtype_key(from, "score_dtype");
  read_weights(from, contract);
  contract.promoted = from.keys.at("accumulate") == "promoted";
  contract.partials = dtype_key(from, "partials");
  contract.out = dtype_key(from, "out_dtype");
  contract.late_v_scale = key_is(from, "v_scale_at", "after-round");
  contract.any_empty_rows = key_is(from, "empty_rows", "any");

  if (contract.dequantize == Dtype::f32) {
    if (contract.prescale == Contract::Prescale::qk)
      throw Error("prescale=qk needs dequantize=bf16 or f16");
  } else if (is_fp8(contract.weights)) {
    throw Error("p_dtype=e4m3 needs dequantize=none, since the weights multiply FP8 values");
  }
  if (contract.late_v_scale && (is_fp8(contract.weights) || contract.dequantize != Dtype::f32)) {
    throw Error("v_scale_at=after-round needs p_dtype=bf16 or f16, and dequantize=none");
  }
  if (contract.scores != Dtype::f32 &&
      (contract.scores != contract.dequantize || contract.prescale == Contract::Prescale::q)) {
    throw Error(fmt::format("score_dtype={0} needs dequantize={0}, and prescale=none or qk",
                            name_of(contract.scores)));
  }
  return contract;
}

LogitUnits logit_units(const Case& contract) {
  const Dtype early = dequantized_dtype(contract);
  const Dtype q = early == Dtype::f32 ? dtype_key(contract, "q_dtype") : early;
  Case product = contract_like(contract, contract.kernel, contract.keys);
  product.keys["a_dtype"] = name_of(q);
  product.keys["b_dtype"] = is_fp8(q) ? contract.keys.at("k_dtype") : name_of(q);
  return {units_of(product), demanded_unit(product)};
}

Signature AttentionOperation::declare_queries(const Case& contract) {
  const AttentionContract read = attention_contract(contract, 1);
  logit_units(contract);  // throws if the arch lacks the unit that is demanded
  named_schedule(contract);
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
  declared.tensor("q_scale").because += ", and the second may be Hq or Hkv";
  if (read.any_p_scale) declared.settled_keys["p_scale"] = fmt::to_string(read.p_scale);
  return declared;
}

std::vector<int64_t> AttentionOperation::read_lengths(const Case& from, const std::string& name,
                                                      int64_t absent, int64_t most,
                                                      std::string_view limit) {
  if (!from.tensors.contains(name)) return std::vector(from.tensors.at("q").shape()[0], absent);
  std::vector<int64_t> lengths = integers_in(from.tensors.at(name));
  for (size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] >= 0 && lengths[i] <= most) continue;
    throw Error(fmt::format("{}[{}] is {}, but must be from 0 to {}, {}", name, i, lengths[i], most,
                            limit));
  }
  return lengths;
}

Attention read_attention(const Case& from) {
  const auto& operation = dynamic_cast<const AttentionOperation&>(find_operation(from.kernel));
  const Tensor& q = from.tensors.at("q");
  const int64_t batch = q.shape()[0];
  AttentionOperation::Context context = operation.read_context(from);
  const Cache::Size& size = context.k.size();
  const std::vector<int64_t> queries = AttentionOperation::read_lengths(
      from, "q_lens", q.shape()[1], q.shape()[1], "the length of 'q'");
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
void AttentionOperation::check_values(const Case& inputs, CaseSize& size) const {
  size.multiply_adds = 0;
  const Attention attention = read_attention(inputs);
  int64_t& keys = size.lengths[2];
  if (!inputs.tensors.contains("k")) keys = 0;
  for (const Sequence& sequence : attention.sequences) {
    keys = std::max(keys, sequence.keys);
    size.sequence_lengths["Sq"].push_back(sequence.queries);
    size.sequence_lengths["Sk"].push_back(sequence.keys);
    for (int64_t query = 0; query < sequence.queries; ++query) {
      size.multiply_adds += visible_keys(attention.contract, sequence, query).size();
    }
  }
  size.multiply_adds *= attention.heads() * (attention.d() + attention.value_d());
}

std::optional<Case> AttentionOperation::crop(const Case& inputs, const Slice& slice) const {
  const Attention whole = read_attention(inputs);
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

void AttentionOperation::reset_padding(Case& judged) const {
  if (!key_is(judged, "empty_rows", "any")) return;
  const Attention attention = read_attention(judged);
  Tensor& out = judged.tensors.at("out");
  out = Tensor::copy_of(out.dtype(), out.shape(), out.data());  // other cases share its elements
  const int64_t bytes = attention.value_d() * size_of(out.dtype());
  for (int64_t row = 0; row < out.size() / attention.value_d(); ++row) {
    if (attention.is_free(row)) std::fill_n(out.data() + row * bytes, bytes, std::byte{0});
  }
}

std::string AttentionOperation::reference(Case& filled) const {
  if (const auto schedule = named_schedule(filled)) {
    replay_all_rows(read_attention(filled), *schedule, filled.tensors.at("out"));
    const ScheduleSpace space(filled);
    return "the schedule " + describe(*schedule, space) +
           (space.has_stand_ins(*schedule)
                ? ", with assumed rounding where this arch's is not public"
                : "");
  }
  filled.keys = keys_for_kernel(filled);
  const Attention attention = read_attention(filled);
  std::optional<Unit> unit = logit_units(filled).demanded;
  if (unit && !is_narrow(*unit)) unit.reset();
  fast::attend_all(attention, unit, filled.tensors.at("out"));
  return fmt::format("no tiles, weights cast to {}, {}all else in f64",
                     name_of(attention.contract.weights),
                     unit ? "q.k by " + unit->name + ", " : "");
}

Verdict AttentionOperation::judge(const Case& judged) const {
  return judge_by_replay(judged, read_attention(judged));
}

bool AttentionOperation::agrees_with_oracle(const Case& computed) const {
  const Attention attention = read_attention(computed);
  const Tensor& out = computed.tensors.at("out");
  // A schedule's bits are not those of exact arithmetic, but lie within its bound.
  if (computed.keys.contains("schedule")) {
    return judge_by_bound(attention, out, logit_units(computed)).status != Status::fail;
  }
  std::atomic<bool> agrees = true;
  fast::parallel_for(attention.q.size() / attention.d(), [&](int64_t row) {
    int64_t index = row * attention.value_d();
    for (const double x : oracle::attention_row(attention, row, true)) {
      if (round_to(out.dtype(), x) != out.value(index++)) agrees = false;
    }
  });
  return agrees;
}

}  // namespace fp8check
