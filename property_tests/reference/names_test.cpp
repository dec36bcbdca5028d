#include "numerics/names.h"

#include <gmock/gmock.h>

#include "fp8check/error.h"
#include "units/arch.h"

namespace fp8check::names_test {
namespace {

std::string error_for(std::string_view name, const Names& valid) {
  try {
    find_name("fruit", name, valid, {{"pomme", "apple"}});
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(Names, AnUnknownNameGetsTheNearestOne) {
  EXPECT_EQ(error_for("PAER", {"apple", "pear"}),
            "unknown fruit 'PAER'; did you mean 'pear'? (valid: apple, pear)");
  EXPECT_EQ(error_for("pome", {"apple"}),
            "unknown fruit 'pome'; did you mean 'pomme'? (valid: apple)");
  EXPECT_EQ(error_for("pear", {}), "unknown fruit 'pear'");
  EXPECT_LT(error_for(std::string(100000, 'x'), {"apple"}).size(), 200);
}

TEST(Names, NothingNearGivesNoHint) {
  EXPECT_EQ(error_for("mla", {"mma", "moe"}), "unknown fruit 'mla' (valid: mma, moe)");
  EXPECT_EQ(error_for("softcap", {"q_dtype"}), "unknown fruit 'softcap' (valid: q_dtype)");
  EXPECT_EQ(error_for("block", {"unit"}), "unknown fruit 'block' (valid: unit)");
}

TEST(Names, DtypesTakeOtherLibrariesSpellings) {
  EXPECT_EQ(parse_dtype("torch.float8_e4m3fnuz"), Dtype::e4m3fnuz);
  EXPECT_EQ(parse_dtype("F8_E4M3"), Dtype::e4m3fn);
  EXPECT_EQ(parse_dtype("float8_e8m0fnu"), Dtype::e8m0);
  EXPECT_EQ(parse_dtype("bfloat16"), Dtype::bf16);
  EXPECT_EQ(parse_dtype("I32"), Dtype::int32);
  EXPECT_THROW(parse_dtype("f128"), Error);
}

TEST(Names, ArchsTakeTheNamesOfTorchAndOfTuningTables) {
  const std::map<std::string, Names> names{
      {"sm_80", {"8.0", "NVIDIA_A100-SXM4-80GB", "NVIDIA A100 80GB PCIe", "NVIDIA_A800-SXM4-80GB"}},
      {"sm_86", {"NVIDIA A10G", "NVIDIA RTX A6000", "NVIDIA GeForce RTX 3090"}},
      {"sm_89",
       {"ada", "l20", "NVIDIA_L40S", "NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 4070 Ti SUPER",
        "NVIDIA RTX 5000 Ada Generation"}},
      {"sm_90",
       {"sm90", "sm_90a", "compute_90", "9.0", "9.0a", "H100", "hopper", "NVIDIA_H20-3e",
        "NVIDIA H100 80GB HBM3", "NVIDIA GH200 480GB"}},
      {"sm_100", {"sm_100f", "10.0", "NVIDIA_GB200"}},
      {"sm_103", {"sm_103a", "10.3", "NVIDIA_B300_SXM6_AC", "NVIDIA GB300", "Blackwell Ultra"}},
      {"sm_120",
       {"12.0+PTX", "NVIDIA GeForce RTX 5090", "NVIDIA_RTX_PRO_5000_72GB_Blackwell",
        "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"}},
      {"sm_121", {"NVIDIA_GB10"}},
      {"sm_140", {"SM_140a"}},
      {"gfx90a", {"gfx90a:sramecc+:xnack-", "AMD Instinct MI250X/MI250"}},
      {"gfx942", {"cdna3", "9.4", "AMD_Instinct_MI300X", "AMD_Instinct_MI325_OAM"}},
      {"gfx950", {"MI355X", "CDNA 4", "gfx950:sramecc+:xnack-", "AMD_Instinct_MI350P"}},
      {"gfx1151", {"Radeon_8060S_Graphics"}},
      {"gfx1200", {"AMD Radeon RX 9060 XT"}},
      {"gfx1201", {"AMD Radeon AI PRO R9700", "rx9070xt"}},
      {"gfx1250", {"AMD_Instinct_MI455X"}},
      {"gfx1310", {"gfx1310"}}};
  for (const auto& [arch, spellings] : names) {
    for (const std::string& name : spellings) EXPECT_EQ(find_arch(name).name, arch) << name;
  }
}

TEST(Names, AnArchThatIsAmbiguousOrMistypedIsRefusedWithWhatToType) {
  using ::testing::HasSubstr;
  using ::testing::ThrowsMessage;
  const std::map<std::string, std::string> said{
      {"blackwell", "sm_100, sm_103, sm_110, sm_120, sm_121"},
      {"rdna4", "gfx1200, gfx1201"},
      {"AMD Radeon Graphics", "several archs"},
      {"sm_9", "did you mean 'sm_"},
      {"gfx95", "did you mean 'gfx950'"},
      {"gfx905", "did you mean 'gfx950'"},
      {"hoper", "did you mean 'hopper'"},
      {"b400", "'b400' (valid: "},
      {"", "unknown arch"},
      {"sm_", "unknown arch"},
      {"sm_1000", "unknown arch"},
      {"gfx9a0", "unknown arch"},
      {"h100 mi300x", "unknown arch"}};
  for (const auto& entry : said) {
    EXPECT_THAT([&] { find_arch(entry.first); }, ThrowsMessage<Error>(HasSubstr(entry.second)));
  }
}

}  // namespace
}  // namespace fp8check::names_test
