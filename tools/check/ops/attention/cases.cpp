// Which probes attention gets, at which shapes.
#include <set>

#include "contract.h"
#include "format_traits.h"
#include "gemm.h"
#include "ops/attention/attention_operation.h"
#include "ops/attention/keys.h"
#include "ops/attention/probes.h"
#include "ops/attention/tensors.h"
#include "plan.h"

namespace fp8check {
namespace {

// B, Sq, Sk, Hq, Hkv, D, and the page of a paged cache. No kinds means every kind.
struct Entry {
  Shape shape;
  std::set<std::string> kinds{};
};

std::vector<Entry> entries(Level level) {
  const std::set<std::string> edge{"census", "lookup", "late-peak"};
  // Libraries have separate code for decode and for each head size.
  const std::set<std::string> own_code{"census", "lookup",  "late-peak", "offset",
                                       "faint",  "weights", "ramp"};
  const std::set<std::string> model{"census", "realistic"};
  std::vector<Entry> all{{{2, 3, 4069, 4, 2, 128, 16}},             // a long context
                         {{2, 70, 203, 6, 2, 64, 32}},              // a chunk of a prompt
                         {{1, 1, 1, 1, 1, 64, 16}, edge},           //
                         {{2, 1, 4097, 8, 1, 128, 64}, own_code},   // decode, with one KV head
                         {{1, 130, 130, 2, 2, 192, 16}, own_code},  //
                         {{1, 67, 33, 4, 1, 256, 32}, own_code},    // more queries than keys
                         {{5, 9, 300, 3, 3, 64, 16}, edge},  // every kind of length in one batch
                         {{1, 257, 257, 1, 1, 128, 128}, edge},  //
                         {{1, 100, 1100, 1, 1, 64, 256}, edge}};
  if (level == Level::quick) return all;
  // Decode and prefill, with the heads of Qwen3 and Granite models or a tensor-parallel share.
  all.insert(all.end(), {{{1, 1, 8192, 32, 4, 128, 16}, model},
                         {{4, 2, 1024, 16, 8, 128, 64}, model},
                         {{1, 384, 384, 8, 2, 128, 16}, model},
                         {{1, 96, 640, 4, 4, 192, 64}, model},
                         {{1, 48, 2048, 4, 1, 256, 32}, model}});
  if (level == Level::standard) return all;
  all.insert(all.end(), {{{1, 1, 32771, 8, 2, 128, 16}},
                         {{3, 300, 1500, 4, 2, 64, 64}},
                         {{1, 2048, 2048, 4, 1, 128, 16}, model}});
  return all;
}

// One sequence is whole. The others take turns at the lengths where kernels go wrong.
std::vector<int64_t> ragged_lengths(int64_t batch, int64_t most, int64_t turn, Random& random) {
  std::vector<int64_t> lengths(batch, most);
  for (int64_t i = 1; i < batch; ++i) {
    const int64_t past_an_edge = std::max<int64_t>(most - 2, 0) / 64 * 64 + 1;
    const std::array<int64_t, 4> choices{past_an_edge, 0, 1 + random.below(most), 1};
    lengths[(i + turn / 4) % batch] = choices[(i - 1 + turn) % 4];
  }
  return lengths;
}

Draft outline_of(const Case& contract, const Shape& shape, int64_t turn) {
  return {attention_contract(contract, shape[5]),
          granularity_of(contract, turn),
          shape[0],
          shape[1],
          shape[2],
          shape[3],
          shape[4],
          shape[5]};
}

void allocate(Draft& draft, const Case& contract, bool ragged_keys, int64_t turn, Random random) {
  draft.q =
      Tensor(dtype_key(contract, "q_dtype"), {draft.batch, draft.queries, draft.heads, draft.d});
  draft.k =
      Tensor(dtype_key(contract, "k_dtype"), {draft.batch, draft.keys, draft.kv_heads, draft.d});
  draft.v = Tensor(dtype_key(contract, "v_dtype"), draft.k.shape());
  const std::vector<int64_t> keys = ragged_lengths(draft.batch, draft.keys, turn, random);
  for (int64_t i = 0; i < draft.batch; ++i) {
    const bool whole = contract.keys.at("q_lens") == "false" || i == turn / 4 % draft.batch;
    draft.sequences.push_back({whole ? draft.queries : random.below(draft.queries + 1),
                               0,
                               ragged_keys ? keys[i] : draft.keys,
                               {}});
  }
}

void store_queries(const Draft& draft, Case& made) {
  const auto scales = [&](const std::vector<float>& values) {
    return scale_tensor(values, draft.granularity, draft.batch, draft.kv_heads);
  };
  made.tensors["q"] = draft.q;
  made.tensors["q_scale"] = scales(draft.q_scales);
  made.tensors["k_scale"] = scales(draft.k_scales);
  made.tensors["v_scale"] = scales(draft.v_scales);
  std::vector<int64_t> lengths;
  for (const Sequence& sequence : draft.sequences) lengths.push_back(sequence.queries);
  if (made.keys.at("q_lens") == "true") {
    made.tensors["q_lens"] = integer_tensor(Dtype::int32, {draft.batch}, lengths);
  }
  infer_attention_keys(made);
}

}  // namespace

std::vector<Probe> AttentionOperation::probes(const Plan& plan) const {
  if (plan.checkpoint) throw Error(name() + " takes no weights, so it has no use for a checkpoint");
  Supports supports = plan.supports;
  restrict(plan.blank, supports);
  const bool fp8_logits =
      is_fp8(dtype_key(plan.blank, "q_dtype")) && plan.blank.keys.at("dequantize") == "none";

  std::vector<Probe> probes;
  const auto add = [&](const Entry& entry) {
    const Shape& shape = entry.shape;
    check_shape(plan.blank, shape);
    std::vector<AttentionProbe> all =
        attention_probes(outline_of(plan.blank, shape, 0), fp8_logits);
    all.push_back({"realistic", fill_attention_realistically});
    for (size_t i = 0; i < all.size(); ++i) {
      if (!entry.kinds.empty() && !entry.kinds.contains(all[i].kind)) continue;
      const auto turn = static_cast<int64_t>(i);
      probes.push_back({all[i].kind, shape,
                        [this, shape, turn, fill = all[i].fill, poison = supports.nan](
                            Case& made, Random random) {
                          Draft draft = outline_of(made, shape, turn);
                          allocate(draft, made, has_key_lengths(made), turn, random.fork(0));
                          fill(draft, random.fork(1));
                          store_queries(draft, made);
                          store_context(draft, shape, poison, random.fork(2), made);
                        }});
    }
  };

  const int rounds = plan.level == Level::thorough ? 10 : 1;
  for (int round = 0; round < rounds; ++round) {
    for (const Shape& shape : plan.shapes) add({shape});
    if (!plan.shapes.empty()) continue;
    for (Entry entry : entries(round == 0 ? plan.level : Level::standard)) {
      entry.shape.resize(dimensions().size());
      Shape& shape = entry.shape = fit_shape(entry.shape, dimensions(), supports);
      const Range heads = narrowed(supports.dimensions["Hq"], shape[4]);
      shape[3] = fit_length(shape[3], heads);
      add(entry);
    }
  }
  return probes;
}

}  // namespace fp8check
