#include "format_traits.h"
#include "ops/attention/probes.h"

namespace fp8check {
namespace {

// Bell-shaped values have this standard deviation, in a channel that is no outlier.
constexpr double kDeviation = 16;

// Random::normal() is under 3.5, so even an outlier channel fits every FP8 format.
constexpr double kMostGain = 4;

}  // namespace

void fill_attention_realistically(Draft& draft, Random random) {
  // Real values then have a standard deviation near 1, and so do logits under the usual scale.
  const double q_deviation = is_fp8(draft.q.dtype()) ? kDeviation : 1;
  const auto scale = [&](uint64_t tensor, int64_t group) {
    return static_cast<float>((0.6 + 0.6 * random.fork(tensor).fork(group).uniform()) / kDeviation);
  };
  for (int64_t i = 0; i < draft.batch * draft.heads; ++i) {
    draft.q_scales.push_back(q_deviation == 1 ? 1 : scale(0, draft.scale_group(i, draft.heads)));
  }
  for (int64_t i = 0; i < draft.batch * draft.kv_heads; ++i) {
    draft.k_scales.push_back(scale(1, draft.scale_group(i, draft.kv_heads)));
    draft.v_scales.push_back(scale(2, draft.scale_group(i, draft.kv_heads)));
  }
  draft.for_each_head(random.fork(3), [&](DraftHead& head) {
    Random& own = head.random;
    std::vector<double> gains(draft.d);
    for (double& gain : gains) gain = own.below(32) == 0 ? kMostGain : 1;
    for (int64_t row = 0; row < draft.rows(); ++row) {
      for (int64_t d = 0, at = draft.row_at(head, row); d < draft.d; ++d) {
        draft.q.set_value(at + d, own.normal() * q_deviation);
      }
    }
    for (int64_t key = 0; key < draft.keys; ++key) {
      for (int64_t d = 0, at = draft.key_at(head, key); d < draft.d; ++d) {
        draft.k.set_value(at + d, own.normal() * kDeviation * gains[d]);
        draft.v.set_value(at + d, own.normal() * kDeviation);
      }
    }
  });
}

}  // namespace fp8check
