// The ways in which `paged-store` goes wrong. The self-test runs them, and diagnosis tries them.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/random_data.h"
#include "core/recipe_keys.h"
#include "faults/cast_faults.h"
#include "faults/diagnosis.h"
#include "faults/model.h"
#include "ops/kv_store/operation.h"

namespace fp8check {
namespace {

// A slot that is wrong, or not written, has no one position in its page that shows it.
constexpr Needs kEveryPosition = own_need(0);

// It shares no arithmetic with the model but the casts.
struct StoreKernel {
  std::function<void(Store& own, const Store& k)> misread{};  // what it takes its inputs for
  std::optional<Dtype> through{};  // the quotient is rounded to this, whatever the recipe says
  bool multiplies = false;
  const SpecialFunctions* divider = nullptr;  // it divides by this unit's div.full
  Cast cast{};                                // if not one that saturates
  int64_t column_multiple = 1;                // the columns past it are not stored

  [[nodiscard]] float divided(float a, float b) const {
    return divider == nullptr ? a / b : divider->div_full(a, b);
  }

  [[nodiscard]] uint32_t code_of(const Store& store, float x, float scale) const {
    const Dtype format = store.cache.dtype();
    const Recipe& recipe = store.recipe.cast;
    const double limit = recipe.clamps && recipe.range > 0 ? recipe.range : largest(format);
    double quotient =
        round_to(through.value_or(store.recipe.rounds_twice ? store.x.dtype() : Dtype::f32),
                 multiplies || recipe.cast != Recipe::Cast::divide ? x * divided(1, scale)
                                                                   : divided(x, scale));
    if (recipe.fixes_inf() && std::isinf(store.recipe.rounds_twice ? quotient : x)) {
      quotient = recipe.inf_code == Recipe::InfCode::nan ? NAN : std::copysign(limit, quotient);
    } else if (std::isnan(quotient)) {
      quotient =
          std::array<double, 5>{NAN, NAN, limit, -limit, 0}[static_cast<size_t>(recipe.nan_code)];
    }
    return cast ? cast(quotient, limit) : nearest_code(format, std::clamp(quotient, -limit, limit));
  }

  void run(Case& filled) const {
    const std::map<std::string, Store> stores = read_stores(filled);
    for (auto [name, store] : stores) {
      if (misread) misread(store, stores.at("k"));
      Tensor& out = copy_cache_to_output(filled, name);
      const Cache::Size& size = store.cache.size();
      for (int64_t token = 0; token < std::ssize(store.slots); ++token) {
        for (int64_t head = 0; head < size.heads && store.slots[token] >= 0; ++head) {
          const float scale = store.scales[token / store.sequence_length * size.heads + head];
          const int64_t start = store.cache.start_of(store.slots[token], head);
          for (int64_t d = 0; d < size.d - size.d % column_multiple; ++d) {
            const double x = store.x.value((token * size.heads + head) * size.d + d);
            out.set_code(start + store.cache.place_of(d),
                         code_of(store, static_cast<float>(x), scale));
          }
        }
      }
    }
  }
};

Faults<StoreKernel> store_faults(const FaultSite& site) {
  using enum FaultKind;
  using K = const Store&;
  const Dtype format = dtype_key(site.contract, "cache_dtype");
  Faults<StoreKernel> all;
  const auto casting = [&](FaultKind kind, const char* cast, const char* description) {
    all.emplace_back(kind, "cast", description, &StoreKernel::cast, faulty_cast(format, cast));
  };
  casting(ties_away, "ties-away.all", "ties round away from zero");
  casting(truncation, "truncation.all", "the cast truncates");
  all.emplace_back(double_round, "f16", "the cast goes through f16", &StoreKernel::through,
                   Dtype::f16);
  all.emplace_back(double_round, "bf16", "the cast goes through bf16", &StoreKernel::through,
                   Dtype::bf16);
  all.emplace_back(skip_intermediate_round, "f32",
                   "the quotient stays in f32, as with recipe=vllm-cuda", &StoreKernel::through,
                   Dtype::f32)
      .keys = {{"recipe", "fms"}};
  all.emplace_back(reciprocal_multiply, "cast", "x is multiplied by 1/scale",
                   &StoreKernel::multiplies, true);
  casting(no_saturate, "no-saturate.all", "overflow does not saturate");
  casting(flush_subnormal, "flush-subnormal.values", "subnormal codes become zero");
  if (format_of(format).specials == Specials::fnuz) {
    casting(fnuz_negative_zero, "fnuz-negative-zero.cast", "a zero keeps its sign bit");
  }
  all.emplace_back(nan_lost, "cast", "the clamp turns NaN into the lowest value",
                   &StoreKernel::cast, [format](double x, double limit) {
                     return nearest_code(format,
                                         std::isnan(x) ? -limit : std::clamp(x, -limit, limit));
                   });
  casting(fn_fnuz_swap, "fn-fnuz-swap.encode", "the codes are in the wrong one of fn and fnuz");

  const auto misread = [&](FaultKind kind, const char* id, const char* description,
                           void (*change)(Store&, K)) {
    const Needs needs = kind == output_unwritten || kind == page_lookup ? kEveryPosition : 0;
    all.emplace_back(kind, id, description, &StoreKernel::misread, change, needs);
  };
  misread(scale_ignored, "one", "the scales are taken as 1",
          [](Store& x, K) { std::ranges::fill(x.scales, 1); });
  misread(scale_sanitized, "floor", "the scales are at least 1e-20", [](Store& x, K) {
    for (float& scale : x.scales) scale = std::max(scale, 1e-20F);
  });
  misread(scale_sanitized, "ceiling", "the scales are at most 1e20", [](Store& x, K) {
    for (float& scale : x.scales) scale = std::min(scale, 1e20F);
  });
  misread(scale_rounded_late, "down", "the scales are cut to powers of two", [](Store& x, K) {
    for (float& scale : x.scales) scale = std::exp2(std::logb(scale));
  });
  misread(narrow_scale, "bf16", "the scales are held in bf16", [](Store& x, K) {
    for (float& scale : x.scales) scale = static_cast<float>(round_to(Dtype::bf16, scale));
  });
  misread(descale_wrong_slot, "sequence", "the scales are those of sequence 0",
          [](Store& x, K) { x.sequence_length = std::ssize(x.slots); });
  misread(descale_wrong_slot, "head", "the scales are those of head 0", [](Store& x, K) {
    for (size_t i = 0; i < x.scales.size(); ++i)
      x.scales[i] = x.scales[i - i % x.cache.size().heads];
  });
  misread(descale_wrong_slot, "k", "V is stored under k_scale",
          [](Store& x, K k) { x.scales = k.scales; });
  all.emplace_back(k_tail_dropped, "past-64", "the columns past a multiple of 64 are not stored",
                   &StoreKernel::column_multiple, 64, kEveryPosition);
  misread(output_unwritten, "last-token", "the last token is not stored", [](Store& x, K) {
    if (!x.slots.empty()) x.slots.back() = -1;
  });
  misread(page_lookup, "padding", "a slot of -1 is taken for the last slot", [](Store& x, K) {
    std::ranges::replace(x.slots, -1, x.cache.size().blocks * x.cache.size().page - 1);
  });
  misread(page_lookup, "consecutive", "a sequence's slots are taken to be consecutive",
          [](Store& x, K) {
            for (int64_t i = 1; i < std::ssize(x.slots); ++i) {
              if (i % x.sequence_length == 0 || x.slots[i] < 0 || x.slots[i - 1] < 0) continue;
              x.slots[i] = (x.slots[i - 1] + 1) % (x.cache.size().blocks * x.cache.size().page);
            }
          });
  misread(cache_layout, "hnd", "the caches are written as cache_layout=hnd",
          [](Store& x, K) { x.cache = x.cache.read_as(Cache::Layout::hnd); });
  misread(cache_layout, "nhd", "the caches are written as cache_layout=nhd",
          [](Store& x, K) { x.cache = x.cache.read_as(Cache::Layout::nhd); });
  all.back().keys = {{"cache_layout", "classic"}};
  return all;
}

// Each fault at one small shape, and triggered at those of `quick`.
std::vector<MutantConfig> store_configs(const std::string& /*operation*/) {
  const std::vector triggers{Trigger::range("S", 2, 37), Trigger::slice("head", 2, 1, 1),
                             Trigger::slice("position", 1, 15, 15).hiding(kEveryPosition)};
  const Shape small{2, 11, 2, 80, 4};
  const Keys fnuz{{"cache_dtype", "e4m3fnuz"}};
  const Names of_fnuz{"fnuz-negative-zero", "fn-fnuz-swap"};
  return {{"sm_90", {}, {small}},
          {"sm_90", fnuz, {small}, of_fnuz},
          {"sm_90", {}, {}, {}, {}, triggers, MutantConfig::Forms::triggered},
          {"sm_90", fnuz, {}, of_fnuz, {}, triggers, MutantConfig::Forms::triggered}};
}

CpuKernel right_store(const Operation& operation, Random random) {
  Request request = draw_request(operation, random, 1);
  for (const Key& key : with_recipe_keys(RecipeUse::static_scale)) {
    if (random.below(4) > 0) request.keys.erase(key.name);
  }
  request.shapes = {shape_text({random.between(1, 3), random.between(1, 40), random.between(1, 3),
                                one_of(random, {16, 64, 80, 128}), one_of(random, {1, 16, 32})})};
  const Case contract = contract_of(request);
  const Recipe recipe = store_recipe(contract).cast;
  const bool takes_freedom = random.below(2) == 0;
  if (const SpecialFunctions* unit = modelled_divider(contract);
      takes_freedom && recipe.div_full && unit != nullptr) {
    return {"it divides by div.full", request, runner_of(StoreKernel{.divider = unit})};
  }
  if (takes_freedom && recipe.approximate > 0) {
    return {"it multiplies by 1/scale", request, runner_of(StoreKernel{.multiplies = true})};
  }
  if (!takes_freedom || recipe.clamps) return {"it divides", request, runner_of(StoreKernel{})};
  const Cast overflowing = faulty_cast(dtype_key(contract, "cache_dtype"), "no-saturate.all");
  return {"it does not saturate", request, runner_of(StoreKernel{.cast = overflowing})};
}

std::string tokens_in(const Store& store, const std::set<int64_t>& slots) {
  std::vector<int64_t> tokens;
  for (int64_t i = 0; i < std::ssize(store.slots); ++i) {
    if (slots.contains(store.slots[i])) tokens.push_back(i);
  }
  if (tokens.empty()) return "no token has their slots";
  if (tokens.size() == 1) return fmt::format("they hold token {}", tokens.front());
  return fmt::format("they hold {} tokens from {} to {}", tokens.size(), tokens.front(),
                     tokens.back());
}

// The elements beside a wrong one are those of the same head and slot, in any layout.
void diagnose_store(const Case& failed, Verdict& verdict) {
  const std::map<std::string, Store> stores = read_stores(failed);
  std::vector<OutputSample> samples;
  for (const ErrorMap& map : verdict.maps) {
    const Store& store = stores.at(map.tensor == output_of("k") ? "k" : "v");
    const Cache::Size& size = store.cache.size();
    OutputSample sample{map.tensor, {}, {}, spread(std::ssize(map.wrong), 4096)};
    std::set<int64_t> slots;
    std::vector<int64_t> places(size.d);
    for (int64_t i = 0; i < size.blocks * size.page * size.heads; ++i) {
      const int64_t start = store.cache.start_of(i / size.heads, i % size.heads);
      for (int64_t d = 0; d < size.d; ++d) places[d] = start + store.cache.place_of(d);
      if (std::ranges::none_of(places, [&](int64_t place) { return map.wrong[place]; })) continue;
      slots.insert(i / size.heads);
      for (const int64_t place : places)
        (map.wrong[place] ? sample.wrong : sample.near).push_back(place);
    }
    if (verdict.where.empty()) verdict.where = tokens_in(store, slots);
    samples.push_back(std::move(sample));
  }
  diagnose_by_running(kv_store_fault_model().faulty_kernels({failed}), failed, samples, verdict);
  suspect_pool(failed, verdict);
}

}  // namespace

const FaultModel& kv_store_fault_model() {
  static const FaultModel model = fault_model<StoreKernel>({.faults = store_faults,
                                                            .configs = store_configs,
                                                            .right_kernel = right_store,
                                                            .diagnose = diagnose_store});
  return model;
}

}  // namespace fp8check
