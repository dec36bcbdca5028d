// Attention kernels that keep their contracts, in ways that a replay knows and in ways that it does
// not.
#include <fmt/ranges.h>

#include <cmath>

#include "core/random_data.h"
#include "core/tensors.h"
#include "ops/attention/faults.h"

namespace fp8check {
namespace {

// What a kernel may do under p_scale=any: a power of two, a value of e4m3, a tie of its cast, any
// other number, or a p_scale for each tile.
AttentionContract with_safe_p_scale(AttentionContract contract, Random& random) {
  if (!contract.any_p_scale) return contract;
  const double most = largest(contract.weights);
  const double any = kLeastSafePScale + (most - kLeastSafePScale) * random.uniform();
  const double value = round_to(contract.weights, any);
  const double tie = value + std::copysign(ulp_at(contract.weights, any) / 2, any - value);
  const double near_a_power = std::exp2(std::round(std::log2(any)));
  contract.p_scale_per_tile = random.below(6) == 0;
  contract.p_scale = contract.p_scale_per_tile
                         ? most
                         : one_of(random, {contract.p_scale, kLeastSafePScale, value, tie, any});
  // One that is too near a power of two to be told from it has to be declared.
  if (std::abs(contract.p_scale / near_a_power - 1) < 0x1p-9) contract.p_scale = near_a_power;
  return contract;
}

// A FlashKernel, or else tiles in f64.
struct LegalWay {
  FlashSchedule schedule;
  bool in_f64 = false;

  [[nodiscard]] std::vector<std::pair<const char*, bool*>> flags() {
    FlashSchedule& of = schedule;
    return {{"descending", &of.descending},     {"whole tiles", &of.whole_tiles},
            {"natural", &of.natural},           {"approximate", &of.approximate},
            {"polynomial", &of.polynomial},     {"fused", &of.fused},
            {"scales first", &of.scales_first}, {"narrow", &of.narrow},
            {"totals casts", &of.totals_casts}, {"merges logs", &of.merges_logs},
            {"normalizes", &of.normalizes},     {"f64", &in_f64}};
  }

  // Draws one of its choices again.
  void change(int64_t choice, const AttentionContract& contract, Random& random) {
    const double room = std::log2(largest(contract.weights) / contract.p_scale) - 0.01;
    if (choice == 0) schedule.tile = one_of(random, {16, 32, 48, 64, 128, 256, 0, 17, 100});
    if (choice == 1) schedule.splits = one_of(random, {2, 3, 8});
    if (choice == 2) schedule.uneven = random.bits(), schedule.splits = random.between(2, 5);
    if (choice == 3 && !contract.p_scale_per_tile) {
      schedule.lazy = static_cast<float>(std::clamp(room, 0.0, 8.0));
    }
    if (choice >= kNumbers) *flags()[choice - kNumbers].second ^= true;
    schedule.normalizes = schedule.normalizes && schedule.tile == 0 && !is_fp8(contract.weights);
  }
  [[nodiscard]] int64_t choices() { return kNumbers + std::ssize(flags()); }

  [[nodiscard]] std::string description() {
    Names words{fmt::format("tiles of {}, {}{} splits", schedule.tile, schedule.splits,
                            schedule.uneven != 0 ? " uneven" : "")};
    if (schedule.lazy > 0) words.emplace_back("lazy");
    for (const auto& [name, flag] : flags()) {
      if (*flag) words.emplace_back(name);
    }
    return fmt::to_string(fmt::join(words, ", "));
  }

  static constexpr int64_t kNumbers = 4;  // of its choices, before the flags
};

// Ascending tiles with no splits. The casts of the weights and of the output are its only
// roundings.
std::vector<uint32_t> row_in_f64(const Head& head, const Query& query,
                                 const FlashSchedule& schedule) {
  const int64_t tile = schedule.tile > 0 ? schedule.tile : INT32_MAX;
  const AttentionContract& contract = head.contract();
  std::vector<double> logits = head.dots(query);
  for (double& x : logits) x = head.logit(query, x);
  std::vector<double> sums(head.attention().value_d()), value = sums;
  double top = -INFINITY, total = 0;
  for (int64_t begin = 0, end = 0; begin < std::ssize(logits); begin = end) {
    end = std::min(round_up(query.keys.begin + begin + 1, tile) - query.keys.begin,
                   std::ssize(logits));
    const double own = *std::max_element(&logits[begin], logits.data() + end);
    const double rescale = std::exp2(std::min(top - own, 0.0));
    top = std::max(top, own);
    const double p_scale =
        contract.p_scale / (contract.p_scale_per_tile ? std::max(std::exp2(own - top), 1e-9) : 1);
    total *= rescale;
    for (double& sum : sums) sum *= rescale;
    for (int64_t j = begin; j < end; ++j) {
      const double exact = std::exp2(logits[j] - top);
      const double weight = round_to(contract.weights, exact * p_scale) / p_scale;
      total += schedule.totals_casts ? weight : exact;
      head.value(query.keys.begin + j, value.data());
      for (size_t d = 0; d < sums.size(); ++d) sums[d] += weight * value[d];
    }
  }
  std::vector<uint32_t> codes;
  for (const double sum : sums) {
    codes.push_back(nearest_code(contract.out, logits.empty() ? 0 : sum * head.v_scale() / total));
  }
  return codes;
}

// Fills in the rows that `chosen` takes, by their positions in [B, Sq, Hq].
void run_rows(FlashKernel kernel, const LegalWay& way, const std::function<bool(int64_t)>& chosen,
              Attention attention, Tensor& out) {
  const int64_t columns = attention.value_d();
  const auto store = [&](int64_t position, const uint32_t* codes) {
    for (int64_t d = 0; d < columns; ++d) out.set_code(position * columns + d, codes[d]);
  };
  if (way.in_f64) {
    kernel.misread(attention);
    for (int64_t index = 0; index < std::ssize(attention.k_scales); ++index) {
      const Head head(attention, index);
      for (int64_t row = 0; row < head.rows(); ++row) {
        const Query query = head.query(row);

        if (chosen(query.row)) store(query.row, row_in_f64(head, query, way.schedule).data());
      }
    }
    return;
  }
  kernel.schedule = way.schedule;
  std::vector<int64_t> rows = consecutive(0, out.size() / columns);
  std::erase_if(rows, std::not_fn(chosen));
  const std::vector<uint32_t> codes = kernel.rows(attention, rows);
  for (size_t i = 0; i < rows.size(); ++i) store(rows[i], &codes[i * columns]);
}

// Rows that a kernel may treat in another way than the rest, by their sequence, query and head.
struct Exception {
  const char* name;
  bool (*holds)(int64_t sequence, int64_t query, int64_t head);
};
constexpr std::array<Exception, 4> kExceptions{
    {{"head 0 of sequence 0", [](int64_t b, int64_t, int64_t h) { return b + h == 0; }},
     {"odd sequences", [](int64_t b, int64_t, int64_t) { return b % 2 == 1; }},
     {"every other 4 queries", [](int64_t, int64_t i, int64_t) { return i / 4 % 2 == 1; }},
     {"scattered rows", [](int64_t b, int64_t i, int64_t h) { return (b + i + h) % 5 == 0; }}}};

}  // namespace

CpuKernel right_attention_for(const Request& request, Random random) {
  const AttentionContract own =
      with_safe_p_scale(attention_contract(contract_of(request), 1), random);
  // Half of them are plain, so that a replay fits most of their rows.
  LegalWay usual;
  usual.change(0, own, random);
  const int64_t one_in = one_of(random, {3, 12});
  for (int64_t choice = 1; choice < usual.choices(); ++choice) {
    if (random.below(one_in) == 0) usual.change(choice, own, random);
  }
  Names features{usual.description(), own.p_scale_per_tile
                                          ? "a p_scale for each tile"
                                          : fmt::format("a p_scale of {}", own.p_scale)};
  FlashKernel kernel{.misread = with_p_scale_of(own.p_scale, own.p_scale_per_tile)};
  if (own.any_empty_rows) {
    kernel.hooks.what = FlashHooks::What::divides_by_zero;
    kernel.least_keys = random.below(2);
    features.emplace_back(kernel.least_keys == 0 ? "0/0 in empty rows" : "empty rows unwritten");
  }
  LegalWay other = usual;
  const Exception exception = kExceptions[random.below(kExceptions.size())];
  if (random.below(3) != 0) {
    other.change(random.below(one_of(random, {LegalWay::kNumbers, other.choices()})), own, random);
    // The rounding of an unknown p_scale shows only if the denominators are all of one kind.
    if (own.any_p_scale) other.schedule.totals_casts = usual.schedule.totals_casts;
    features.push_back(fmt::format("but in {}: {}", exception.name, other.description()));
  }
  const auto run = [=](Case& filled) {
    const Attention attention = read_attention(filled);
    const auto is_other = [&](int64_t row) {
      const int64_t token = row / attention.heads();
      return exception.holds(token / attention.queries(), token % attention.queries(),
                             row % attention.heads());
    };
    run_rows(kernel, usual, std::not_fn(is_other), attention, filled.tensors.at("out"));
    run_rows(kernel, other, is_other, attention, filled.tensors.at("out"));
  };
  return {fmt::to_string(fmt::join(features, ", ")), request, run};
}

}  // namespace fp8check
