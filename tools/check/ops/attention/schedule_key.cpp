#include "ops/attention/schedule_key.h"

#include <fmt/ranges.h>

#include <charconv>
#include <ranges>

#include "ops/attention/operation.h"

namespace fp8check {
namespace {

constexpr const char* kBuiltIn = "built-in";
constexpr int64_t kMostTileKeys = 1 << 30;
constexpr int kLaneBits = 8;

Names pieces_of(std::string_view text, char separator) {
  Names pieces;
  for (const auto piece : std::views::split(text, separator)) {
    pieces.emplace_back(piece.begin(), piece.end());
  }
  return pieces;
}

template <class Number>
Number number_in(const std::string& field, const std::string& text, Number least, Number most) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() ||
      !(number >= least && number <= most)) {
    throw Error(fmt::format("the schedule's {} is '{}', but must be a number from {} to {}", field,
                            text, least, most));
  }
  return number;
}

// One NAME:VALUE of a schedule's text, tied to a member of that schedule.
struct ScheduleField {
  std::string name, value;
  std::function<void(const std::string&)> set;
};

// `names` are in the order of the enumeration, or are those of false and true.
template <class Enum>
ScheduleField choice_field(const char* name, Enum& member, const Names& names) {
  return {name, names[static_cast<size_t>(member)], [=, &member](const std::string& text) {
            member = static_cast<Enum>(find_name(name, text, names));
          }};
}

// `zero` is the word for 0.
ScheduleField count_field(const char* name, int64_t& member, const char* zero) {
  return {name, member == 0 ? zero : fmt::to_string(member), [=, &member](const std::string& text) {
            member = text == zero ? 0 : number_in<int64_t>(name, text, 1, kMostTileKeys);
          }};
}

ScheduleField unit_field(const char* name, Unit& member, const std::vector<Unit>& units) {
  return {name, member.name, [=, &member](const std::string& text) {
            member =
                units[find_name(fmt::format("instruction for {}", name), text, names_in(units))];
          }};
}

ScheduleField p_scale_field(AttentionSchedule& of) {
  return {"p_scale", of.p_scale_per_tile ? "per-tile" : fmt::to_string(of.p_scale),
          [&of](const std::string& text) {
            of.p_scale_per_tile = text == "per-tile";
            if (!of.p_scale_per_tile) of.p_scale = number_in("p_scale", text, 1.0, 0x1p15);
          }};
}

ScheduleField lanes_field(std::vector<int>& bits) {
  return {"lanes", bits.empty() ? "none" : fmt::to_string(fmt::join(bits, "-")),
          [&bits](const std::string& text) {
            bits.clear();
            for (const std::string& piece : text == "none" ? Names{} : pieces_of(text, '-')) {
              const int bit = number_in("bit in lanes", piece, 0, kLaneBits - 1);
              if (std::ranges::count(bits, bit) > 0) {
                throw Error(fmt::format("the schedule's lanes name bit {} twice", bit));
              }
              bits.push_back(bit);
            }
          }};
}

// The first three are always written.
std::vector<ScheduleField> fields_of(AttentionSchedule& of, const ScheduleSpace& space) {
  return {unit_field("qk", of.logit_unit, space.logit_units),
          unit_field("pv", of.value_unit, space.value_units),
          count_field("tile", of.tiling.tile, "all"),
          choice_field("order", of.tiling.descending, {"ascending", "descending"}),
          count_field("splits", of.tiling.splits, "any"),
          count_field("split_multiple", of.tiling.split_multiple, "tile"),
          choice_field("split_from", of.tiling.splits_window, {"start", "window"}),
          choice_field("split_keys", of.tiling.interleaved, {"consecutive", "interleaved"}),
          choice_field("merge", of.merge, {"sums", "outputs"}),
          p_scale_field(of),
          choice_field("sums", of.accumulation, {"promoted", "unfused", "chained"}),
          choice_field("scales", of.scales, {"qk-first", "softmax-first"}),
          choice_field("log2e", of.log2e, {"logit", "difference", "scales", "softmax-scale"}),
          choice_field("exponent", of.fused, {"subtract", "fma"}),
          choice_field("rescale", of.rescales_by_dots, {"logits", "dots"}),
          choice_field("exp2", of.approximate_exp2, {"exact", "approx"}),
          lanes_field(of.lane_bits),
          choice_field("lanes_meet", of.lanes_keep_totals, {"each-tile", "at-end"}),
          choice_field("total", of.totals_casts, {"weights", "casts"}),
          choice_field("divide", of.division, {"ieee", "reciprocal", "approx"}),
          choice_field("v_scale", of.v_scale, {"last", "first", "reciprocal", "after-round"})};
}

}  // namespace

Key schedule_key() {
  return {.name = "schedule", .choices = {kBuiltIn}, .optional = true, .or_text = true};
}

ScheduleSpace::ScheduleSpace(const Case& contract) {
  const AttentionContract read = attention_contract(contract, 1);
  const Arch& arch = arch_of(contract);
  const auto units = [&](const std::array<Dtype, 2>& formats) {
    std::vector<Unit> all = units_for(arch, formats[0], formats[1]);
    // It also stands for plain f32 arithmetic, which is near any wide unit's.
    if (std::ranges::all_of(all, is_narrow)) all.push_back(exact_stand_in());
    // A compiler that widens FP8 keys or values itself may keep their order of k for 16-bit ones.
    for (const Unit& unit : is_fp8(formats[0]) ? std::vector<Unit>{} : arch.fp8_units()) {
      if (unit.expansion != Expansion::chained) continue;
      all.emplace_back(unit).name = fmt::format("widened-{}", name_of(formats[1]));
    }
    std::ranges::stable_partition(all,
                                  [&](const Unit& x) { return key_is(contract, "unit", x.name); });
    return all;
  };
  logit_units =
      units(read.logit_formats(dtype_key(contract, "q_dtype"), dtype_key(contract, "k_dtype")));
  value_units = units(read.value_formats(dtype_key(contract, "v_dtype")));
  built_in = {.logit_unit = logit_units.front(),
              .value_unit = value_units.front(),
              .p_scale = read.p_scale,
              .p_scale_per_tile = read.p_scale_per_tile,
              .approximate_exp2 = arch.special_functions != nullptr,
              .special_functions = arch.special_functions};
  is_gpu = arch.vendor != Vendor::none;
}

bool ScheduleSpace::is_modelled(const AttentionSchedule& schedule) const {
  return schedule.logit_unit.evidence != Evidence::assumed &&
         schedule.value_unit.evidence != Evidence::assumed;
}

bool ScheduleSpace::has_stand_ins(const AttentionSchedule& schedule) const {
  return is_gpu && (!is_modelled(schedule) || schedule.special_functions == nullptr);
}

std::string describe(const AttentionSchedule& schedule, const ScheduleSpace& space) {
  AttentionSchedule own = schedule, usual = space.built_in;
  const std::vector<ScheduleField> fields = fields_of(own, space);
  const std::vector<ScheduleField> defaults = fields_of(usual, space);
  Names words;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (i < 3 || fields[i].value != defaults[i].value) {
      words.push_back(fields[i].name + ":" + fields[i].value);
    }
  }
  return fmt::to_string(fmt::join(words, ","));
}

AttentionSchedule with_parts(AttentionSchedule schedule, const std::string& text,
                             const ScheduleSpace& space) {
  const std::vector<ScheduleField> fields = fields_of(schedule, space);
  Names given;
  for (const std::string& word : text == kBuiltIn ? Names{} : pieces_of(text, ',')) {
    const Names parts = pieces_of(word, ':');
    if (parts.size() != 2 || parts[1].empty()) {
      throw Error(fmt::format(
          "a schedule is '{}', or a list such as tile:32,splits:4, and not '{}'", kBuiltIn, text));
    }
    fields[find_name("part of a schedule", parts[0], names_in(fields))].set(parts[1]);
    if (std::ranges::count(given, parts[0]) > 0) {
      throw Error(fmt::format("the schedule gives {} twice", parts[0]));
    }
    given.push_back(parts[0]);
  }
  return schedule;
}

std::optional<AttentionSchedule> named_schedule(const Case& contract) {
  const auto key = contract.keys.find("schedule");
  if (key == contract.keys.end()) return std::nullopt;
  if (key->second.empty())
    throw Error("the contract key schedule is empty: give 'built-in', or leave it out");
  const AttentionContract read = attention_contract(contract, 1);
  const ScheduleSpace space(contract);
  AttentionSchedule schedule = with_parts(space.built_in, key->second, space);
  if (schedule.p_scale_per_tile) schedule.p_scale = largest(read.weights);
  std::string fault = fault_of(schedule, read);
  if (const auto demanded = logit_units(contract).demanded;
      demanded && *demanded != schedule.logit_unit) {
    fault = "the contract key unit demands " + demanded->name + " for q.k";
  }
  if (!fault.empty()) {
    throw Error(fmt::format("schedule={} is not allowed: {}", key->second, fault));
  }
  return schedule;
}

}  // namespace fp8check
