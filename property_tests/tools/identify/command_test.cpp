// `fp8check probe`, and its profiles in use.
#include "tools/command.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <future>
#include <nlohmann/json.hpp>

#include "core/contract.h"
#include "identify/parameters.h"
#include "identify/probe.h"
#include "identify/profile_json.h"
#include "reference/members.h"
#include "tools/identify/hidden_unit.h"

namespace fp8check::testing::command_test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

class Probing : public Command {
 protected:
  [[nodiscard]] std::string folder_of(const std::vector<Case>& cases) const {
    std::filesystem::create_directory(path("cases"));
    for (const Case& one : cases) save_case(one, path("cases/" + one.name + ".safetensors"));
    return path("cases");
  }
  [[nodiscard]] std::string out() const { return " --out " + path("p.json"); }
  [[nodiscard]] std::string profile() const { return " --profile " + path("p.json"); }

  static Profile two_level_profile() {
    return profile_of(std::get<ParametricUnit>(two_level_unit().family));
  }
  static Profile profile_of(const ParametricUnit& arithmetic) {
    const Form form{Dtype::e4m3fn, Dtype::e4m3fn};
    return {"gfx950", RanOn::device, "a test", {{"mfma", {form}, 100'000, arithmetic}}};
  }
};

// Each 128 of K is summed by the scalar model, scaled, and added by one FMA.
Case blockscale_on(const Unit& unit) {
  Case made = case_of_kind(
      request_for("blockscale", "gfx950", {"9x40x512"}, {{"out_dtype", "f32"}}), "realistic");
  const auto row = [&](const char* name, int64_t i, int64_t block) {
    return Row{Dtype::e4m3fn, made.tensors.at(name).data() + i * 512 + block * 128};
  };
  Tensor out(Dtype::f32, {9, 40});
  for (int64_t i = 0; i < out.size(); ++i) {
    float sum = 0;
    for (int64_t block = 0; block < 4; ++block) {
      const uint32_t part =
          dot(unit, row("a", i / 40, block), row("b", i % 40, block), 128, Dtype::f32, 0);
      const auto scale = static_cast<float>(made.tensors.at("a_scale").value(i / 40 * 4 + block) *
                                            made.tensors.at("b_scale").value(block));
      sum = std::fma(std::bit_cast<float>(part), scale, sum);
    }
    out.set_value(i, sum);
  }
  made.tensors["out"] = out;
  return made;
}

TEST_F(Probing, AProfileFromFilesTurnsABoundIntoAReplay) {
  std::vector<Case> cases = filled_cases(outputs_of(two_level_unit()));
  for (Case& one : cases) {
    if (one.tensors.at("a").shape().size() > 2) one.tensors.erase("out");  // a batch is optional
  }
  EXPECT_THAT(expect_status(0, "probe " + folder_of(cases) + out()),
              AllOf(HasSubstr("CONFIRMED on 12"), HasSubstr("A step adds 64 products")));
  const std::string verify =
      fmt::format("verify {} --json {}", saved(blockscale_on(two_level_unit())), path("r.json"));
  expect_status(0, verify);
  EXPECT_EQ(report_in("r.json").cases.at(0).method, Method::bound);
  expect_status(0, verify + profile());
  const Verdict verdict = report_in("r.json").cases.at(0);
  EXPECT_EQ(verdict.method, Method::replay);
  EXPECT_EQ(verdict.evidence, "measured");
  EXPECT_EQ(verdict.max_ulp, 0);

  // An exact sum is no longer what this arch's instruction gives.
  const std::string exact =
      saved(filled_cases(outputs_of(exact_stand_in()), {}, 1, Level::quick).back(), "exact");
  expect_status(0, "verify " + exact);
  expect_status(1, "verify " + exact + profile());
}

TEST_F(Probing, RightKernelsPassWhateverTheUnit) {
  for (int seed = 0; seed < 6; ++seed) {
    Random random(seed);
    const auto profile = std::make_shared<const Profile>(
        seed == 0 ? two_level_profile() : profile_of(plausible_member(random)));
    SCOPED_TRACE(fmt::to_string(fmt::join(in_words(profile->units[0].arithmetic), "\n")));
    Subject subject = Subject::backend("emulated", "gfx950");
    for (const auto& [kernel, shape] : {std::pair("mma", "19x24x200"),
                                        {"blockscale", "5x140x400"},
                                        {"mxfp8", "5x24x160"},
                                        {"a8w8", "5x24x400"}}) {
      Request request = request_for(kernel, "gfx950", {shape});
      request.profile = profile;
      const Report report = check(request, subject);
      EXPECT_EQ(report.status(), Status::pass) << report.to_text();
    }
    // These use another instruction than the one that was probed.
    for (const Unit& other : {narrow_stand_in(), exact_stand_in()}) {
      Case made = blockscale_on(other);
      made.profile = profile;
      const Verdict verdict = verify(made);
      EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
    }
  }
}

TEST_F(Probing, EachThreadHasTheProfileOfItsOwnCase) {
  const auto methods = [made = blockscale_on(two_level_unit())](const Profile& profile) {
    Case own = made;
    own.profile = std::make_shared<const Profile>(profile);
    std::set<std::optional<Method>> seen;
    for (int i = 0; i < 20; ++i) seen.insert(verify(own).method);
    return seen;
  };
  auto same = std::async(std::launch::async, methods, two_level_profile());
  auto other =
      std::async(std::launch::async, methods, profile_of(as_parametric(narrow_stand_in())));
  EXPECT_THAT(same.get(), ::testing::ElementsAre(Method::replay));
  EXPECT_THAT(other.get(), ::testing::ElementsAre(Method::bound));
}

// It is of version 1, as `probe` wrote it on an H200.
TEST_F(Probing, AStoredProfileHoldsTheKnownModels) {
  const auto profile = load_profile(source_dir() / "property_tests/tools/identify/h200.json");
  EXPECT_EQ(profile->units.size(), 5);
  for (const Dtype dtype : {Dtype::e4m3fn, Dtype::f16}) {
    EXPECT_TRUE(units_for(profile->arch, dtype, dtype) ==
                units_for(find_arch("sm_90"), dtype, dtype));
  }
}

TEST_F(Probing, DeclinesAndSavesTheVectors) {
  const std::string profile = read_text(source_dir() / "property_tests/tools/identify/h200.json");
  const std::string earlier = written("p.json", profile);
  const std::vector<Case> few = filled_cases(outputs_of(two_level_unit()), {}, 1, Level::quick);
  EXPECT_THAT(expect_status(1, "probe " + folder_of(few) + out()),
              AllOf(HasSubstr("DECLINED"), HasSubstr("A step adds 64 products"),
                    HasSubstr("largest error seen"), HasSubstr(path("p-vectors"))));
  EXPECT_EQ(read_text(earlier), profile);
  EXPECT_EQ(sample_files({path("p-vectors")}, {}).units.at(0).cases.size(), few.size());
}

TEST_F(Probing, RefusesFilesThatItCannotUse) {
  expect_refusal("probe " + saved(right_case()) + out(), "not of mma");
  expect_status(0, "gen --kernel mma --arch gfx950 --level quick --out " + path("empty"));
  EXPECT_THAT(expect_status(3, "probe " + path("empty") + out()), HasSubstr("fill in 'out'"));
  const std::string cases =
      folder_of(filled_cases(outputs_of(two_level_unit()), {}, 1, Level::quick));
  expect_refusal("probe --arch sm_90 " + cases + out(), "the files are for gfx950");
  expect_refusal("probe " + cases + " --out " + path("no/p.json"), "there is no folder");
}

TEST_F(Probing, NeverTakesEmulationForAMeasurement) {
  EXPECT_THAT(expect_status(3, "probe --arch gfx950" + out()), HasSubstr("needs a gfx950 GPU"));
  EXPECT_THAT(expect_status(0,
                            "probe --arch gfx950 --backend emulated --set a_dtype=e4m3fn --set "
                            "b_dtype=e4m3fn --set scaled=true" +
                                out()),
              HasSubstr("it is emulated"));
  expect_status(0, fmt::format("verify {} --json {}", saved(blockscale_on(exact_stand_in())),
                               path("r.json")) +
                       profile());
  EXPECT_EQ(report_in("r.json").cases.at(0).evidence, "assumed");
}

TEST_F(Probing, RefusesAProfileForAnotherArch) {
  const std::string file = written("p.json", to_json(two_level_profile()));
  for (const std::string& command :
       {std::string("--kernel blockscale --arch sm_90"), "verify " + saved(right_case()),
        "gen --kernel mma --arch gfx942 --out " + path("none"),
        "reference " + saved(right_case()) + " --out " + path("none.safetensors")}) {
    expect_refusal(fmt::format("{} --profile {}", command, file), "the profile is for gfx950");
  }
}

TEST_F(Probing, RefusesADamagedProfile) {
  const std::string whole = to_json(two_level_profile());
  const auto edited = [&](const char* pointer, const nlohmann::json& value) {
    nlohmann::json json = nlohmann::json::parse(whole);
    json[nlohmann::json::json_pointer(pointer)] = value;
    return json.dump();
  };
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "not valid JSON"},
           {whole.substr(0, whole.size() / 2), "not valid JSON"},
           {"[1]", "no profile"},
           {edited("/profile_version", 2), "this release reads 1"},
           {edited("/units/0/arithmetic/product_bits", 14), "checksum"},
           {edited("/units/0/arithmetic/length", 1 << 20), "'length' cannot be"},
           {edited("/units/0/name", "wgmma"), "has no matrix instruction"},
           {edited("/units", nullptr), "damaged"}}) {
    expect_refusal("list --profile " + written("p.json", text), cause);
  }
  EXPECT_THAT(expect_status(0, "list --profile " + written("p.json", edited("/arch", "gfx950"))),
              Not(HasSubstr("damaged")));
}

// The kernel reads one tensor with its indices along K, or its rows, permuted.
TEST(Lanes, AMisplacedOperandIsReportedAsTheKernelsMistake) {
  struct Mistake {
    std::string tensor;
    int64_t flip;  // in an element's position
    std::string said;
  };
  for (const Mistake& mistake : {Mistake{"c", 64, "c or the results"},
                                 {"a", 16, "the operands"},
                                 {"b", 128, "the operands"},
                                 {"a_scale", 1, "the block scales"},
                                 {"b_scale", 4, "the block scales"}}) {
    Tampered kernel("gfx950", [&](const fp8check_call& call, const Tampered::Kernel& run) {
      Tensor view = tensor_in(call, mistake.tensor);
      const Tensor stored = clone(view);
      for (int64_t i = 0; i < view.size(); ++i) view.set_code(i, stored.code(i ^ mistake.flip));
      const fp8check_status status = run(call);
      for (int64_t i = 0; i < view.size(); ++i) view.set_code(i, stored.code(i));
      return status;
    });
    const Request request = request_for("mma", "gfx950", {}, {{"scaled", "true"}});
    EXPECT_THAT([&] { sample_subject(kernel.subject(), request); },
                ThrowsMessage<Unavailable>(
                    AllOf(HasSubstr(mistake.said), HasSubstr("says nothing against the GPU"))))
        << mistake.tensor;
  }
}

}  // namespace
}  // namespace fp8check::testing::command_test
