#include "numerics/format_traits.h"
#include "ops/attention/probes/parts.h"

namespace fp8check {
namespace {

// Bell-shaped values have this standard deviation, in a channel that is no outlier.
constexpr double kDeviation = 16;

// Random::normal() is under 3.5, so even an outlier channel fits every FP8 format.
constexpr double kMostGain = 4;

}  // namespace

void fill_attention_realistically(AttentionInputBuilder& builder, Random random) {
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
      for (int64_t d = 0, at = builder.key_at(head, key); d < builder.d; ++d) {
        builder.k.set_value(at + d, own.normal() * kDeviation * gains[d]);
        builder.v.set_value(at + d, own.normal() * kDeviation);
      }
    }
  });
}

}  // namespace fp8check
