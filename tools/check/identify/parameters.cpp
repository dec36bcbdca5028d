#include "identify/parameters.h"

#include <numeric>

namespace fp8check {
namespace {

constexpr int kFewestBits = 3;

std::vector<int> from_to(int first, int last) {
  std::vector<int> values(last - first + 1);
  std::iota(values.begin(), values.end(), first);
  return values;
}

std::vector<int> after(int first, std::vector<int> rest) {
  rest.insert(rest.begin(), first);
  return rest;
}

// Of the field that the member pointers lead to.
template <class... Path>
Parameter field(std::string name, std::vector<int> values, Names words, Path... path) {
  return {std::move(name), std::move(values), std::move(words),
          [=](const ParametricUnit& unit) { return static_cast<int>((unit.*....*path)); },
          [=](ParametricUnit& unit, int value) {
            auto& held = (unit.*....*path);
            held = static_cast<std::remove_reference_t<decltype(held)>>(value);
          }};
}

template <class Member>
Parameter choice(std::string name, const Names& words, Member member) {
  return field(std::move(name), from_to(0, static_cast<int>(words.size()) - 1), words, member);
}

std::vector<Parameter> make_parameters() {
  const std::vector<int> bits = after(ParametricUnit::kAll, from_to(kFewestBits, kMostCutBits));
  const Names flag{"no", "yes"};
  std::vector<Parameter> all{
      field("length", {1, 2, 4, 8, 16, 32, 64, 128}, {}, &ParametricUnit::length),
      field("step_mask", from_to(0, 127), {}, &ParametricUnit::step_mask),
      field("group_mask", from_to(0, 127), {}, &ParametricUnit::group_mask)};
  const Names cuts{"product", "group_sum", "group", "total", "c", "guard", "result"};
  for (size_t i = 0; i < kCuts.size(); ++i) {
    using enum Rounding;
    const bool is_result = kCuts[i] == &ParametricUnit::result;
    all.push_back(field(cuts[i] + "_bits", is_result ? from_to(kFewestBits, 23) : bits,
                        is_result ? Names{} : Names{"all"}, kCuts[i], &ParametricUnit::Cut::bits));
    all.push_back(field(cuts[i] + "_rounding",
                        {static_cast<int>(toward_zero), static_cast<int>(down),
                         static_cast<int>(nearest_even), static_cast<int>(nearest_away)},
                        {"toward-zero", "down", "nearest-even", "nearest-away"}, kCuts[i],
                        &ParametricUnit::Cut::rounding));
  }
  const auto f32_subnormals = [](const char* name,
                                 ParametricUnit::Subnormal ParametricUnit::*member) {
    return field(name, {0, 2, 3}, {"stored", "normalised", "flushed"}, member);
  };
  all.insert(all.end(),
             {choice("normalises_products", flag, &ParametricUnit::normalises_products),
              choice("normalises_groups", flag, &ParametricUnit::normalises_groups),
              choice("normalises_total", flag, &ParametricUnit::normalises_total),
              choice("c_enters", {"products", "groups", "total"}, &ParametricUnit::c_enters),
              field("c_lead", from_to(0, 8), {}, &ParametricUnit::c_lead),
              field("c_reach", bits, {"all"}, &ParametricUnit::c_reach),
              field("zero_c_exponent", after(ParametricUnit::kNoFloor, from_to(-160, -126)),
                    {"none"}, &ParametricUnit::zero_c_exponent),
              choice("adds_c_last", flag, &ParametricUnit::adds_c_last),
              choice("subnormal_factors", {"stored", "widened", "normalised", "flushed"},
                     &ParametricUnit::subnormal_factors),
              f32_subnormals("subnormal_c", &ParametricUnit::subnormal_c),
              f32_subnormals("subnormal_results", &ParametricUnit::subnormal_results),
              choice("products_overflow", flag, &ParametricUnit::products_overflow),
              choice("saturates", flag, &ParametricUnit::saturates),
              choice("minus_zero", {"never", "underflow", "ieee"}, &ParametricUnit::minus_zero),
              choice("passes_nan_c", flag, &ParametricUnit::passes_nan_c)});
  return all;
}

}  // namespace

const std::vector<Parameter>& parameters() {
  static const std::vector<Parameter> all = make_parameters();
  return all;
}

bool is_consistent(const ParametricUnit& unit) {
  return (unit.step_mask & unit.group_mask) == 0 &&
         (unit.step_mask | unit.group_mask) < unit.length;
}

}  // namespace fp8check
