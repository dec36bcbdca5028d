#include "numerics/names.h"

#include <gtest/gtest.h>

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

TEST(Names, DtypesTakeOtherLibrariesSpellings) {
  EXPECT_EQ(parse_dtype("torch.float8_e4m3fnuz"), Dtype::e4m3fnuz);
  EXPECT_EQ(parse_dtype("F8_E4M3"), Dtype::e4m3fn);
  EXPECT_EQ(parse_dtype("float8_e8m0fnu"), Dtype::e8m0);
  EXPECT_EQ(parse_dtype("bfloat16"), Dtype::bf16);
  EXPECT_EQ(parse_dtype("I32"), Dtype::int32);
  EXPECT_THROW(parse_dtype("f64"), Error);
}

TEST(Names, ArchsTakeProductNames) {
  for (const char* name : {"sm_90", "sm90", "sm_90a", "H100"}) {
    EXPECT_EQ(find_arch(name).name, "sm_90");
  }
  EXPECT_EQ(find_arch("MI355X").name, "gfx950");
  EXPECT_THROW(find_arch("gfx951"), Error);
}

}  // namespace
}  // namespace fp8check::names_test
