// Whether each position, code, scale bit and tie of attention and its store decides a verdict.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <set>
#include <sstream>

#include "faults/model.h"
#include "numerics/format_traits.h"
#include "ops/kv_store/operation.h"
#include "support/paths.h"
#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::attention_coverage_test {
namespace {

using ::testing::IsEmpty;

// Whether a kernel that misreads one tensor in this way fails some case. A change that returns
// false had nothing to change. The case that told is tried first next time.
bool decides(std::vector<Case>& cases, const std::string& name,
             const std::function<bool(Tensor&)>& change) {
  const auto told = std::ranges::find_if(cases, [&](const Case& inputs) {
    Tensor changed = clone(inputs.tensors.at(name));
    return change(changed) && fails(misread(inputs, [&](Case& x) { x.tensors[name] = changed; }));
  });
  if (told == cases.end()) return false;
  std::rotate(cases.begin(), told, told + 1);
  return true;
}

std::vector<Case> probes_of(const Request& request) {
  std::vector<Case> cases = cases_of(request);
  std::erase_if(cases, [](const Case& x) { return x.name.find("realistic") != std::string::npos; });
  return cases;
}

void expect_each_position_decides(const Request& request, const Names& tensors) {
  std::vector<Case> cases = probes_of(request);
  for (const std::string& name : tensors) {
    std::vector<int64_t> idle;
    for (int64_t i = 0; i < cases.front().tensors.at(name).size(); ++i) {
      const auto to_zero = [&](Tensor& x) {
        const bool changes = x.value(i) != 0;
        x.set_value(i, 0);
        return changes;
      };
      if (!decides(cases, name, to_zero)) idle.push_back(i);
    }
    EXPECT_THAT(idle, IsEmpty()) << name;
  }
}

// The leading bits of the fraction that decide a verdict, in every entry of a scale tensor.
int deciding_bits(const Request& request, const std::string& name) {
  std::vector<Case> cases = probes_of(request);
  for (int bits = 0; bits < 23; ++bits) {
    for (int64_t i = 0; i < cases.front().tensors.at(name).size(); ++i) {
      const auto flip = [&](Tensor& x) {
        x.set_code(i, x.code(i) ^ 1U << (22 - bits));
        return true;
      };
      if (!decides(cases, name, flip)) return bits;
    }
  }
  return 23;
}

TEST(AttentionCoverage, EachPosition) {
  expect_each_position_decides(request_for("attention", "sm_90", {"1x1x37x2x1x16"}),
                               {"q", "k", "v"});
}

TEST(SlowAttentionCoverage, EachPositionOfATile) {
  expect_each_position_decides(
      request_for("attention", "gfx942", {"1x2x128x1x1x80"}, {{"p_dtype", "bf16"}}),
      {"q", "k", "v"});
}

// Each code is misread as its neighbour. NaN is a code of V alone: see docs/attention.md.
TEST(AttentionCoverage, EachCode) {
  for (const char* format : {"e4m3fn", "e4m3fnuz", "e5m2"}) {
    const Request request =
        request_for("attention", "cpu", {"1x1x40x1x1x40"}, {{"q_dtype", format}});
    for (const std::string name : {"q", "k", "v"}) {
      std::vector<Case> cases = cases_of(request, name == "v" ? "lookup" : "codes-" + name);
      if (name == "v") cases.push_back(case_of_kind(request, "non-finite"));
      std::vector<uint32_t> idle;
      for (uint32_t code = 0; code < 256; ++code) {
        const Dtype dtype = parse_dtype(format);
        if (name != "v" && !std::isfinite(decode(dtype, code))) continue;
        uint32_t other = code ^ 1;
        while (other == code || !std::isfinite(decode(dtype, other))) --other;
        const auto replace = [&](Tensor& x) {
          const std::span bytes(x.data(), x.size());
          const bool changes = std::ranges::count(bytes, static_cast<std::byte>(code)) > 0;
          std::ranges::replace(bytes, static_cast<std::byte>(code), static_cast<std::byte>(other));
          return changes;
        };
        if (!decides(cases, name, replace)) idle.push_back(code);
      }
      EXPECT_THAT(idle, IsEmpty()) << name << " in " << format;
    }
  }
}

// A legal exponential hides the later bits.
TEST(AttentionCoverage, TheLeadingBitsOfEachScale) {
  for (const char* scales : {"head", "kv-head"}) {
    const Request request = request_for("attention", "sm_90", {"2x2x70x4x2x32"},
                                        {{"scales", scales}, {"p_scale", "256"}});
    for (const char* name : {"q_scale", "k_scale", "v_scale"}) {
      EXPECT_GE(deciding_bits(request, name), 11) << name << " by " << scales;
    }
  }
}

// The weights just under a tie, or just over it, are cast to the other side.
TEST(AttentionCoverage, EachSideOfEachTieOfTheWeights) {
  for (const int p_scale : {1, 256}) {
    const std::vector<Case> cases = cases_of(request_for("attention", "sm_90", {"1x1x270x2x1x40"},
                                                         {{"p_scale", std::to_string(p_scale)}}),
                                             "weights");
    std::vector<double> idle;
    for (uint32_t code = 0; decode(Dtype::e4m3fn, code) < p_scale; ++code) {
      const double tie = (decode(Dtype::e4m3fn, code) + decode(Dtype::e4m3fn, code + 1)) / 2;
      for (const double side : {-tie, tie}) {
        const FlashKernel kernel{.hooks = {.what = FlashHooks::What::moves_tie, .amount = side}};
        if (!first_failure(cases, kernel)) idle.push_back(side);
      }
    }
    EXPECT_THAT(idle, IsEmpty()) << "p_scale=" << p_scale;
  }
}

// A maximum may be kept until the weights no longer fit, and not a power of two longer.
TEST(AttentionCoverage, EachLimitOfAStaleMaximum) {
  for (const auto& [arch, p_scale, room] :
       {std::tuple{"sm_90", "1", 8}, {"gfx942", "1", 7}, {"sm_90", "16", 4}, {"sm_90", "256", 0}}) {
    const std::vector<Case> cases = cases_of(
        request_for("attention", arch, {"1x1x70x1x1x40"}, {{"p_scale", p_scale}}), "end-peak");
    for (int limit = 0; limit < 48; ++limit) {
      const FlashKernel kernel{.schedule = {.lazy = static_cast<float>(limit) + 0.01F}};
      EXPECT_EQ(first_failure(cases, kernel).has_value(), limit > room)
          << arch << ", p_scale=" << p_scale << ", kept for 2^" << limit;
    }
  }
}

// The probes that the manual's row for a kind of fault names, in one of its sections.
Names documented_probes(const std::string& section, const std::string& kind) {
  const std::string page = read_text(source_dir() / "docs/attention.md");
  std::istringstream lines(page.substr(page.find(section)));
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("| `") || line.find('`' + kind + '`') > line.find(" | ")) continue;
    Names probes;
    std::istringstream cell(line.substr(line.rfind(" | ")));
    for (std::string probe; std::getline(cell.ignore(INT32_MAX, '`'), probe, '`');)
      probes.push_back(probe);
    return probes;
  }
  return {};
}

TEST(AttentionCoverage, EachMutantFailsAProbeThatTheManualNames) {
  for (const std::string kernel : {"attention", "paged-attention", "paged-store"}) {
    const std::vector<Mutant> mutants =
        find_operation(kernel).faults().mutants(find_operation(kernel));
    for (const Mutant& mutant : mutants) {
      if (!mutant.trigger.empty() || !mutant.not_caught.empty()) continue;
      const auto fails_on = [&](const std::string& probe) {
        return first_failure(cases_of(mutant.kernel.request, probe),
                             [&](const Case& inputs) {
                               Case filled = with_blank_outputs(inputs);
                               mutant.kernel.run(filled);
                               return filled;
                             })
            .has_value();
      };
      const char* section =
          kernel == "paged-store" ? "## Kinds in the store" : "## Kinds in attention";
      EXPECT_TRUE(std::ranges::any_of(documented_probes(section, name_of(mutant.kind)), fails_on))
          << kernel << ": " << mutant.id;
    }
  }
}

TEST(PagedStoreCoverage, EachPositionAndScaleBit) {
  const Request request = request_for("paged-store", "sm_90", {"2x3x2x32x4"}, {{"scales", "head"}});
  expect_each_position_decides(request, {"k", "v"});
  EXPECT_EQ(
      deciding_bits(request_for("paged-store", "sm_90", {}, {{"scales", "tensor"}}), "k_scale"),
      23);
}

TEST(PagedStoreCoverage, EachCodeAndTieEvenWithOneToken) {
  for (const Dtype format : {Dtype::e4m3fn, Dtype::e4m3fnuz, Dtype::e5m2}) {
    const Keys keys{{"cache_dtype", std::string(name_of(format))}};
    std::map<std::string, std::set<double>> stored;
    std::map<std::string, std::set<double>> quotients;
    for (const Case& inputs : probes_of(request_for("paged-store", "cpu", {"1x1x1x64x16"}, keys))) {
      for (const auto& entry : read_stores(inputs)) {
        entry.second.for_each([&](const StoredElement& element) {
          if (std::isnan(element.x)) return;
          stored[entry.first].insert(decode(format, element.codes.expected));
          quotients[entry.first].insert(double{element.x} / element.scale);
        });
      }
    }
    for (uint32_t code = 0; code < 256; ++code) {
      const double value = decode(format, code);
      const double tie = value + std::copysign(ulp_at(format, value) / 2, value);
      for (const char* name : {"k", "v"}) {
        if (!std::isfinite(value)) continue;
        EXPECT_TRUE(stored[name].contains(value)) << value;
        EXPECT_TRUE(quotients[name].contains(tie)) << tie;
      }
    }
  }
}

}  // namespace
}  // namespace fp8check::testing::attention_coverage_test
