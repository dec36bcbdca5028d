#include "ops/kv_store/faults.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/random_data.h"
#include "faults/diagnosis.h"
#include "faults/mutant.h"
#include "faults/sampling.h"
#include "faults/trigger.h"
#include "numerics/format_traits.h"
#include "ops/kv_store/inputs.h"

namespace fp8check {
namespace {

// The steps from an element and its scale to a code.
struct Cast {
  Dtype format;
  Dtype through;  // the quotient is first rounded to this
  bool multiplies = false;
  Rounding rounding = Rounding::nearest_even;
  Overflow overflow = Overflow::saturate;
  // Changes the code of a quotient.
  uint32_t (*last)(Dtype format, double quotient, uint32_t code) = nullptr;

  uint32_t operator()(float x, float scale) const {
    const double quotient = round_to(through, multiplies ? x * (1 / scale) : x / scale);
    const uint32_t code = encode(format, quotient, rounding, overflow);
    return last != nullptr ? last(format, quotient, code) : code;
  }
};

// What a kernel is about to do for K or for V. It shares no arithmetic with the model but the
// casts.
struct Job {
  Store store;
  Cast cast;
  int64_t columns;
  std::vector<float> k_scales;

  Job(const std::map<std::string, Store>& stores, const std::string& name)
      : store(stores.at(name)),
        cast{store.cache.dtype(), store.recipe.rounds_twice ? store.x.dtype() : Dtype::f32},
        columns(store.cache.size().d),
        k_scales(stores.at("k").scales) {}

  [[nodiscard]] Tensor run(const Tensor& old) const {
    Tensor out = Tensor::copy_of(old.dtype(), old.shape(), old.data());
    const Cache::Size& size = store.cache.size();
    for (int64_t token = 0; token < std::ssize(store.slots); ++token) {
      for (int64_t head = 0; head < size.heads && store.slots[token] >= 0; ++head) {
        const float scale = store.scales[token / store.sequence_length * size.heads + head];
        const int64_t start = store.cache.start_of(store.slots[token], head);
        for (int64_t d = 0; d < columns; ++d) {
          const double x = store.x.value((token * size.heads + head) * size.d + d);
          out.set_code(start + store.cache.place_of(d), cast(static_cast<float>(x), scale));
        }
      }
    }
    return out;
  }
};

struct StoreFault {
  std::string kind, how;
  void (*change)(Job&);
  Keys keys{};  // a contract that it breaks
};

std::vector<StoreFault> cast_faults() {
  const Keys fnuz{{"cache_dtype", "e4m3fnuz"}};
  return {
      {"ties-away", "ties round away from zero",
       [](Job& x) { x.cast.rounding = Rounding::nearest_away; }},
      {"truncation", "the cast truncates", [](Job& x) { x.cast.rounding = Rounding::toward_zero; }},
      {"double-round", "the cast goes through f16", [](Job& x) { x.cast.through = Dtype::f16; }},
      {"double-round", "the cast goes through bf16", [](Job& x) { x.cast.through = Dtype::bf16; }},
      {"skip-intermediate-round",
       "the quotient stays in f32, as with recipe=vllm-cuda",
       [](Job& x) { x.cast.through = Dtype::f32; },
       {{"recipe", "fms"}}},
      {"reciprocal-multiply", "x is multiplied by 1/scale",
       [](Job& x) { x.cast.multiplies = true; }},
      {"no-saturate", "overflow does not saturate",
       [](Job& x) { x.cast.overflow = Overflow::ieee; }},
      {"flush-subnormal", "subnormal codes become zero",
       [](Job& x) {
         x.cast.last = [](Dtype format, double quotient, uint32_t code) {
           const bool subnormal = std::abs(quotient) < pow2(format_of(format).min_exponent());
           return subnormal ? nearest_code(format, quotient * 0) : code;
         };
       }},
      {"fnuz-negative-zero", "a zero keeps its sign bit",
       [](Job& x) {
         x.cast.last = [](Dtype, double quotient, uint32_t code) {
           return code == 0 && std::signbit(quotient) ? 0x80 : code;
         };
       },
       fnuz},
      {"nan-lost", "the clamp turns NaN into the lowest value",
       [](Job& x) {
         x.cast.last = [](Dtype format, double quotient, uint32_t code) {
           return std::isnan(quotient) ? nearest_code(format, -largest(format)) : code;
         };
       }},
      {"fn-fnuz-swap", "the codes are those of the sibling format",
       [](Job& x) { x.cast.format = sibling_of(x.cast.format); }, fnuz}};
}

std::vector<StoreFault> addressing_faults() {
  return {{"scale-ignored", "the scales are taken as 1",
           [](Job& x) { std::ranges::fill(x.store.scales, 1); }},
          {"scale-rounded-late", "the scales are cut to powers of two",
           [](Job& x) {
             for (float& scale : x.store.scales) scale = std::exp2(std::logb(scale));
           }},
          {"narrow-scale", "the scales are held in bf16",
           [](Job& x) {
             for (float& scale : x.store.scales)
               scale = static_cast<float>(round_to(Dtype::bf16, scale));
           }},
          {"descale-wrong-slot", "the scales are those of sequence 0",
           [](Job& x) { x.store.sequence_length = std::ssize(x.store.slots); }},
          {"descale-wrong-slot", "the scales are those of head 0",
           [](Job& x) {
             std::vector<float>& scales = x.store.scales;
             for (size_t i = 0; i < scales.size(); ++i)
               scales[i] = scales[i - i % x.store.cache.size().heads];
           }},
          {"descale-wrong-slot", "V is stored under k_scale",
           [](Job& x) { x.store.scales = x.k_scales; }},
          {"k-tail-dropped", "the columns past a multiple of 64 are not stored",
           [](Job& x) { x.columns -= x.columns % 64; }},
          {"output-unwritten", "the last token is not stored",
           [](Job& x) { x.store.slots.back() = -1; }},
          {"page-lookup", "a slot of -1 is taken for the last slot",
           [](Job& x) {
             const Cache::Size& size = x.store.cache.size();
             std::ranges::replace(x.store.slots, -1, size.blocks * size.page - 1);
           }},
          {"page-lookup", "a sequence's slots are taken to be consecutive",
           [](Job& x) {
             const Cache::Size& size = x.store.cache.size();
             std::vector<int64_t>& slots = x.store.slots;
             for (int64_t i = 1; i < std::ssize(slots); ++i) {
               if (i % x.store.sequence_length == 0 || slots[i] < 0 || slots[i - 1] < 0) continue;
               slots[i] = (slots[i - 1] + 1) % (size.blocks * size.page);
             }
           }},
          {"cache-layout", "the caches are written as cache_layout=hnd",
           [](Job& x) { x.store.cache = x.store.cache.read_as(Cache::Layout::hnd); }},
          {"cache-layout",
           "the caches are written as cache_layout=nhd",
           [](Job& x) { x.store.cache = x.store.cache.read_as(Cache::Layout::nhd); },
           {{"cache_layout", "classic"}}}};
}

std::vector<StoreFault> all_faults() {
  std::vector<StoreFault> all = cast_faults();
  std::ranges::move(addressing_faults(), std::back_inserter(all));
  return all;
}

std::function<void(Case&)> kernel_with(void (*change)(Job&)) {
  return [change](Case& filled) {
    const std::map<std::string, Store> stores = read_stores(filled);
    for (const std::string name : {"k", "v"}) {
      Job job(stores, name);
      change(job);
      filled.tensors.at(output_of(name)) = job.run(filled.tensors.at(name + "_cache"));
    }
  };
}

// One head of one slot, which holds a wrong byte.
struct WrongSlot {
  int64_t slot, head;
};

std::vector<WrongSlot> wrong_slots(const Cache& cache, const ErrorMap& map) {
  const Cache::Size& size = cache.size();
  std::vector<WrongSlot> found;
  for (int64_t i = 0; i < size.blocks * size.page * size.heads; ++i) {
    const int64_t start = cache.start_of(i / size.heads, i % size.heads);
    bool wrong = false;
    for (int64_t d = 0; d < size.d && !wrong; ++d) wrong = map.wrong[start + cache.place_of(d)];
    if (wrong) found.push_back({i / size.heads, i % size.heads});
  }
  return found;
}

// Whether a mutant gives every wrong byte. The right ones that it does not give count against it.
bool reproduces(const Tensor& own, const Tensor& got, const Cache& cache, const ErrorMap& map,
                const std::vector<WrongSlot>& slots, Candidate& candidate) {
  const auto differs = [&](int64_t i) {
    return own.code(i) != got.code(i) && !(std::isnan(own.value(i)) && std::isnan(got.value(i)));
  };
  for (const auto [slot, head] : slots) {
    for (int64_t d = 0; d < cache.size().d; ++d) {
      const int64_t i = cache.start_of(slot, head) + cache.place_of(d);
      if (!differs(i)) continue;
      if (map.wrong[i]) return false;
      ++candidate.near;
    }
  }
  candidate.far += std::ranges::count_if(spread(got.size(), 4096), differs);
  return true;
}

std::string tokens_in(const Store& store, const std::vector<WrongSlot>& wrong) {
  std::set<int64_t> slots;
  for (const WrongSlot& each : wrong) slots.insert(each.slot);
  std::vector<int64_t> tokens;
  for (int64_t i = 0; i < std::ssize(store.slots); ++i) {
    if (slots.contains(store.slots[i])) tokens.push_back(i);
  }
  if (tokens.empty()) return "no token has their slots";
  if (tokens.size() == 1) return fmt::format("they hold token {}", tokens.front());
  return fmt::format("they hold {} tokens from {} to {}", tokens.size(), tokens.front(),
                     tokens.back());
}

}  // namespace

std::vector<Specimen> store_mutants() {
  const std::array gates{Trigger::range("S", 2, 37), Trigger::slice("head", 2, 1, 1),
                         Trigger::slice("position", 1, 15, 15)};
  std::vector<Specimen> all;
  for (const StoreFault& fault : all_faults()) {
    const auto mutant = [&](const Names& shapes) {
      return Specimen{fault.kind, fault.how, request_of("paged-store", "sm_90", shapes, fault.keys),
                      kernel_with(fault.change)};
    };
    // A slot that is wrong has no discriminating position.
    const size_t count = fault.kind == "output-unwritten" || fault.kind == "k-tail-dropped" ||
                                 fault.kind == "page-lookup"
                             ? 2
                             : gates.size();
    const Trigger& gate = gates[all.size() / 2 % count];
    all.push_back(mutant({"2x11x2x80x4"}));
    all.push_back(triggered(mutant({}), kernel_with([](Job&) {}), gate));
  }
  return all;
}

Specimen legal_store(Random random) {
  const Arch& arch = all_archs()[random.below(std::ssize(all_archs()))];
  Keys keys{{"recipe", one_of(random, {"vllm-cuda", "vllm-triton", "fms"})},
            {"x_dtype", one_of(random, {"bf16", "f16", "f32"})},
            {"cache_dtype", std::string(name_of(one_of(random, {arch.e4m3, arch.e5m2})))},
            {"cache_layout", one_of(random, {"nhd", "hnd", "classic"})},
            {"scales", one_of(random, {"any", "tensor", "sequence", "head"})}};
  const Shape shape{random.between(1, 3), random.between(1, 40), random.between(1, 3),
                    one_of(random, {16, 64, 80, 128}), one_of(random, {1, 16, 32})};
  Specimen kernel{
      "", "it divides",
      request_of("paged-store", arch.name, {fmt::to_string(fmt::join(shape, "x"))}, keys),
      kernel_with([](Job&) {})};
  if (random.below(2) != 0) return kernel;
  if (keys.at("recipe") == "vllm-triton") {
    kernel.how = "it multiplies by 1/scale";
    kernel.run = kernel_with([](Job& x) { x.cast.multiplies = true; });
  } else if (keys.at("recipe") == "fms") {
    kernel.how = "it does not saturate";
    kernel.run = kernel_with([](Job& x) { x.cast.overflow = Overflow::ieee; });
  }
  return kernel;
}

void diagnose_store(const Case& failed, Verdict& verdict) {
  const std::map<std::string, Store> stores = read_stores(failed);
  if (verdict.maps.empty()) return;
  std::vector<StoreFault> faults = all_faults();
  std::vector<Candidate> candidates;
  for (const StoreFault& fault : faults) candidates.push_back({fault.kind, fault.how});
  std::vector<uint64_t> codes;
  for (const ErrorMap& map : verdict.maps) {
    const std::string name = map.tensor == output_of("k") ? "k" : "v";
    const Store& store = stores.at(name);
    const std::vector<WrongSlot> slots = wrong_slots(store.cache, map);
    if (verdict.where.empty()) verdict.where = tokens_in(store, slots);
    const Tensor& got = failed.tensors.at(map.tensor);
    for (const int64_t i : wrong_in(verdict, map.tensor)) codes.push_back(got.code(i));
    for (size_t i = faults.size(); i-- > 0;) {
      Job job(stores, name);
      faults[i].change(job);
      const Tensor own = job.run(failed.tensors.at(name + "_cache"));
      if (reproduces(own, got, store.cache, map, slots, candidates[i])) continue;
      faults.erase(faults.begin() + static_cast<ptrdiff_t>(i));
      candidates.erase(candidates.begin() + static_cast<ptrdiff_t>(i));
    }
  }
  rank_candidates(candidates, codes, verdict);
}

const FaultModel& kv_store_fault_model() {
  static const FaultModel model{
      []([[maybe_unused]] const Operation& operation) { return store_mutants(); },
      []([[maybe_unused]] const Operation& operation, Random random) {
        return legal_store(random);
      },
      diagnose_store};
  return model;
}

}  // namespace fp8check
