// Moving the scales of an exact case towards the ends of their range. Each factor is a power of two
// that another makes up for, so a result is either what it was, or exactly zero.
#include "numerics/format_traits.h"
#include "ops/moe/operation.h"

namespace fp8check {
namespace {

// How far a factor may go, with every scaled sum and every product of two scales a normal f32.
constexpr double kFarFactor = 0x1p100;

// The largest and the least factor for values that are stored as T and then quantized. The least
// leaves their scale just above the recipe's floor.
struct StoredFactors {
  double most = kFarFactor, least;

  // A recipe with no floor still has small scales to show.
  StoredFactors(const Case& contract, const Quantizer& quantizer)
      : least(pow2(exponent_of(std::max(quantizer.scaling({}).scale, 0x1p-44F)) + 1)) {
    if (dtype_key(contract, "x_dtype") != Dtype::f16) return;
    most = 0x1p4;
    least = 0x1p-12;
  }
};

// The planner would scale an input that is over the kernel's limit down, but not the scales that
// make up for it.
double within(double factor, double limit) {
  return factor <= limit ? factor : pow2(exponent_of(limit));
}

struct ExpertFactors {
  double gate = 1, up = 1, w2 = 1, weight = 1;
};

std::array<ExpertFactors, kExpertRanges> expert_factors(const Case& contract,
                                                        double largest_input) {
  const auto [most, least] = StoredFactors(contract, second_quantizer(contract).variants.front());
  const bool first = key_is(contract, "weight_at", "input");
  constexpr double kFar = kFarFactor;
  const double heavy = within(kFar, largest_input / 2);  // routing weights are under 2
  // Scales of about 1e-23 leave activations at which F / amax overflows.
  constexpr double kDead = 0x1p-67;
  const double under_floor = least * 0x1p-19;  // where every code is zero
  return {{{kDead, kDead, 1 / kFar},
           {.up = least, .w2 = 1 / least},
           {.up = under_floor, .w2 = 1 / under_floor},
           {.up = most, .w2 = 1 / most},
           first ? ExpertFactors{kFar, kFar, 1, 1 / kFar} : ExpertFactors{1, 1, kFar, 1 / kFar},
           {0, 0, 0},
           {.gate = most, .w2 = 1 / most},
           first ? ExpertFactors{1 / heavy, 1 / heavy, 1, heavy}
                 : ExpertFactors{1, least, 1 / heavy / least, heavy}}};
}

void multiply_part(Tensor& tensor, int64_t part, int64_t parts, double factor) {
  const int64_t length = tensor.size() / parts;
  for (int64_t i = part * length; i < (part + 1) * length; ++i) {
    tensor.set_value(i, tensor.value(i) * factor);
  }
}

}  // namespace

void spread_expert_scales(Case& made, int64_t first_range, double largest_input) {
  const auto ranges = expert_factors(made, largest_input);
  const int64_t experts = made.tensors.at("w1").shape()[0];
  const std::vector<int64_t> ids = integers_in(made.tensors.at("topk_ids"));
  std::map<int64_t, ExpertFactors> factors_of;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const auto own =
        factors_of.try_emplace(ids[i], ranges[(first_range + factors_of.size()) % ranges.size()]);
    multiply_part(made.tensors.at("topk_weights"), i, std::ssize(ids), own.first->second.weight);
  }
  for (const auto& [id, factors] : factors_of) {
    multiply_part(made.tensors.at("w1_scale"), 2 * id, 2 * experts, factors.gate);
    multiply_part(made.tensors.at("w1_scale"), 2 * id + 1, 2 * experts, factors.up);
    multiply_part(made.tensors.at("w2_scale"), id, experts, factors.w2);
  }
}

void spread_token_sizes(Case& made, bool large, double largest_input) {
  const Quantizer first = moe_quantizers(made).front();
  const auto [largest, least] = StoredFactors(made, first);
  const double most = within(largest, largest_input / (4 * first.range()));
  // Beside the least come tokens under the floor, and tokens at which F / amax overflows. If the
  // first quantizer has no floor, the activations of the former must still pass the second's.
  const bool is_second_higher =
      second_quantizer(made).variants.front().scaling({}).scale > first.scaling({}).scale;
  const double under = least * (is_second_higher ? 0x1p-12 : 0x1p-24);
  const std::array factors =
      large ? std::array{most, most, most} : std::array{least, under, 0x1p-134};
  Tensor& x = made.tensors.at("x");
  for (int64_t token = 0; token < x.shape()[0]; ++token) {
    multiply_part(x, token, x.shape()[0], factors[token % factors.size()]);
  }
  multiply_part(made.tensors.at("w1_scale"), 0, 1, 1 / factors.front());
}

}  // namespace fp8check
