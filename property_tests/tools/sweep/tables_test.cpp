// Reading tuning tables and model configs.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <regex>
#include <set>
#include <sstream>

#include "support/paths.h"
#include "sweep/tables/row_keys.h"
#include "sweep/tables/table.h"
#include "tools/subjects.h"

namespace fp8check::testing::tables_test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

constexpr const char* kCsv = "a8w8_blockscale_tuned_gemm.csv";
constexpr const char* kShuffled = "a8w8_blockscale_bpreshuffle_tuned_gemm.csv";
constexpr const char* kTriton = "gfx950-GEMM-A8W8_BLOCKSCALE-N=256-K=1536.json";
constexpr const char* kVllm =
    "N=256,K=512,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json";

constexpr const char* kHeader = "gfx,cu_num,M,N,K,libtype,splitK,us,kernelName\n";
constexpr const char* kRows =
    "gfx950,256,16,512,1024,ck,0,7.5,first_1x128x128_256x16x64x256\n"
    "gfx942,304,64,576,7168,cktile,2,9.25,second\n";

std::string replaced(const std::string& text, const char* pattern, const char* with) {
  return std::regex_replace(text, std::regex(pattern), with);
}

// All that a sweep does with a row.
Names described(const TuningTable& table) {
  Names rows;
  for (const TuningRow& row : table.rows) {
    rows.push_back(fmt::format("{} {} {} {} {} {}", row.name, row.kernel, row.arch, row.keys,
                               row.atomic_splits, row.origin.kernel_name));
  }
  return rows;
}

template <class Member>
auto each(const TuningTable& table, Member member) {
  std::vector<std::remove_cvref_t<std::invoke_result_t<Member, TuningRow&>>> values;
  for (const TuningRow& row : table.rows) values.push_back(std::invoke(member, row));
  return values;
}

std::vector<int64_t> from_to(int64_t first, int64_t last) {
  std::vector<int64_t> values(last - first + 1);
  std::iota(values.begin(), values.end(), first);
  return values;
}

std::string refusal_of(const std::string& text, const std::string& file,
                       const TableSettings& settings = {}) {
  try {
    parse_table(text, file, settings);
  } catch (const Error& error) {
    return error.what();
  }
  return "it was taken";
}

TEST(Tables, ASavedVariantGivesTheSameCases) {
  const std::string plain = std::string(kHeader) + kRows;
  const Names variants{
      plain,
      replaced(plain, "\n", "\r\n"),
      replaced(plain, "\n", "\r"),
      "\xEF\xBB\xBF" + plain,
      replaced(plain, ",", ";"),
      "sep=;\n" + replaced(replaced(plain, ",", ";"), "\\.", ","),
      replaced(plain, ",", "\t"),
      replaced(plain, ",", " , "),
      replaced(plain, ",", "  "),
      replaced(plain, "[^,\n]+", "\"$&\""),
      "GFX,CU_NUM,m,n,k,LibType,SplitK,US,Kernel Name\n" + replaced(kRows, "gfx", "GFX"),
      replaced(plain, ",ck,", ",CK,"),
      replaced(plain, "([^,\n]+),([^,\n]+),([^,\n]+),([^,\n]+),([^\n]+)", "$4,$5,$3,$1,$2"),
      replaced(plain, "\n", "\n\n,,,,,,,,\n \n"),
      replaced(plain, "\n", ",,\n"),
      "Tuned for M, N and K, on 2 GPUs\n\n" + plain,
      "Tuned GEMMs,,,,,,,,\n" + plain,
      replaced(plain, "\n$", ""),
      replaced(plain, ",16,", ",16.0,"),
      replaced(plain, ",1024,", ",1.024E+03,"),
      "# tuned on Monday\n" + replaced(plain, "\ngfx942", "\n# a second GPU\ngfx942"),
      plain.substr(0, plain.find("gfx942")) + kHeader + plain.substr(plain.find("gfx942"))};
  for (const std::string& text : variants) {
    EXPECT_THAT(
        described(parse_table(text, kCsv)),
        ElementsAre("a8w8_blockscale-gfx950-cu256-16x512x1024 blockscale gfx950 {} 1 "
                    "first_1x128x128_256x16x64x256",
                    "a8w8_blockscale-gfx942-cu304-64x576x7168 blockscale gfx942 {} 4 second"))
        << text;
  }
}

TEST(Tables, ARowKnowsItsLine) {
  const TuningTable table =
      parse_table("Title\r\n\r\nM,N,K,note\r\n1,2,3,\"a\r\nb\"\r\n\r\n4,5,6,", kCsv);
  EXPECT_THAT(each(table, [](const TuningRow& row) { return row.origin.line; }), ElementsAre(4, 7));
}

TEST(Tables, WhatIsBrokenIsRefusedWithItsLineAndCause) {
  const std::string start = "M,N,K\n1,128,128\n";
  const std::vector<std::tuple<std::string, std::string, int, std::string>> broken{
      {kCsv, start + "2,128\n", 3, "the header has 3 cells, but this row has 2"},
      {kCsv, start + "2,1,024,128\n", 3, "this row has 4"},
      {kCsv, start + "2,,128\n", 3, "N is ''"},
      {kCsv, start + "2,1.024,128\n", 3, "no mark between thousands"},
      {kCsv, start + "2,1.000,128\n", 3, "no mark between thousands"},
      {kCsv, start + "2,1.02E+03,128\n", 3, "N is '1.02E+03'"},
      {kCsv, start + "#DIV/0!,128,128\n", 3, "M is '#DIV/0!'"},
      {"shapes.csv", "B,M,N,K\n1,2,3,4\n", 1, "add --kernel"},
      {kCsv, start + "0,128,128\n", 3, "M is '0'"},
      {kCsv, start + "2,128,-128\n", 3, "K is '-128'"},
      {kCsv, start + "2,128,2147483648\n", 3, "2^31-1"},
      {kCsv, start + "2,12x,128\n", 3, "N is '12x'"},
      {kCsv, start + "2;128;128\n", 3, "this row has 1"},
      {kCsv, start + "\"2,128,128\n", 3, "a quote is not closed"},
      {kCsv, start + "<<<<<<< HEAD\n2,128,128\n", 3, "merge-conflict marker"},
      {kCsv, start + "=======\r\n", 3, "merge-conflict marker"},
      {kCsv, ">>>>>>> theirs\n" + start, 1, "merge-conflict marker"},
      {kCsv, "4,128,128\n" + start, 1, "comes before the header"},
      {kCsv, "M,N,K,m\n1,2,3,4\n", 1, "two columns 'M'"},
      {kCsv, "M,N\n1,2\n", 1, "no line is a header"},
      {kCsv, "\n", 1, "empty"},
      {kCsv, "M,N,K,splitK\n1,2,3,31\n", 2, "2^splitK"},
      {kCsv, "gfx,M,N,K\nmi300,1,2,3\n", 2, "gfx is 'mi300'"},
      {"a8w8_tuned_gemm.csv", "M,N,K,q_dtype_w\n1,2,3,torch.fp9\n", 2, "q_dtype_w is 'torch.fp9'"},
      {kTriton, "{\n\"any\": {},\n}", 3, "not JSON"},
      {kTriton, "{\n\"any\": {},\n=======\n}", 3, "merge-conflict marker"},
      {kTriton, "{\n\"any\": 4}", 2, "must be an object"},
      {kTriton, "{\n\"any\": {\"NUM_KSPLIT\": 0}}", 2, "NUM_KSPLIT is '0'"},
      {kVllm, "{\"1\": {},\n\"large\": {}}", 2, "a key is 'large'"},
      {"settings.json", "{\"any\": {}}", 1, "no model's config"},
      {"config.json", "{\"hidden_size\": 64}", 1, "a model needs 'num_attention_heads'"}};
  for (const auto& [file, text, line, cause] : broken) {
    EXPECT_THAT(refusal_of(text, file),
                AllOf(StartsWith(fmt::format("{}:{}: ", file, line)), HasSubstr(cause)));
  }
}

TEST(Tables, TheNameOrTheColumnsOrTheUserSayWhichKernel) {
  const auto only = [](const char* text, const char* file, const char* kernel = "") {
    return described(parse_table(text, file, {kernel})).at(0);
  };
  EXPECT_EQ(only("M,N,K,kernelName\n1,2,3,a8w8_blockscale_1x128x128", "mine.csv"),
            "a8w8_blockscale-1x2x3 blockscale  {} 1 a8w8_blockscale_1x128x128");
  EXPECT_EQ(only("M,N,K,q_dtype_w\n1,2,3,torch.int8", "mine.csv"),
            R"(a8w8-int8-1x2x3 a8w8  {"a_dtype": "int8", "b_dtype": "int8"} 1 )");
  EXPECT_THAT(only("B,M,N,K\n4,1,2,3", "bf16_untuned_batched_gemm.csv"),
              AllOf(HasSubstr("4x1x2x3 a16w16"), HasSubstr(R"("batched": "true")")));
  EXPECT_THAT(only("token,model_dim,inter_dim,expert,topk\n1,256,128,8,2", "mine.csv"),
              StartsWith("fmoe-1x256x128x8x2 moe"));
  EXPECT_EQ(
      parse_table("token,model_dim,inter_dim,expert,topk,use_g1u1\n1,256,128,8,2,1.0", "mine.csv")
          .rows.at(0)
          .unsupported,
      "");
  EXPECT_THAT(only("M,N,K,kernelName\n1,2,3,own", "mine.csv", "blockscale"), HasSubstr(" 1 own"));
  EXPECT_THAT(only("M,N,K\n1,2,3", "mine.csv", "a16w16"), HasSubstr("1x2x3 a16w16"));
  EXPECT_THAT(only("M,N,K,kernelName\n1,2,32,own", kCsv, "mxfp8"), HasSubstr("mxfp8  {} 1 "));
  EXPECT_THAT(refusal_of("M,N,K\n1,2,3", kCsv, {"attention"}), HasSubstr("not this row's shape"));
  EXPECT_THAT(parse_table("M,N,K\n1,2,3", "a4w4_blockscale_tuned_gemm.csv").rows.at(0).unsupported,
              HasSubstr("no model of a4w4"));

  const TuningTable bare = parse_table("M,N,K\n1,2,3", "shapes.csv");
  EXPECT_EQ(bare.rows.at(0).kernel, "blockscale");
  EXPECT_THAT(bare.warnings, ElementsAre(HasSubstr("--kernel")));
}

TEST(Tables, ATableOfAnotherGemmIsNeverTakenForItsNeighbour) {
  const std::string text = "gfx,M,N,K,libtype,splitK,kernelName\ngfx950,1,128,128,triton,-1,triton";
  const Keys lacking{{"a8w8_blockscale_group32_tuned_gemm_ds.csv", "group32"},
                     {"a6w6_blockscale_tuned_gemm.csv", "a6w6"},
                     {"ds_a16w8_blockscale_untuned_gemm.csv", "a16w8"},
                     {"a8w8_mxfp8_bpreshuffle_tuned_gemm.csv", "mxfp8"},
                     {"a8w8_blockscale_wpreshuffle_tuned_gemm.csv", "a8w8_blockscale_wpreshuffle"},
                     {"a8w8_blockscale_next_tuned_gemm.csv", "a8w8_blockscale_next"},
                     {"copy-of-a8w8_blockscale_group32.csv", "group32"}};
  for (const auto& [file, kind] : lacking) {
    EXPECT_THAT(parse_table(text, file).rows.at(0).unsupported, HasSubstr("no model of " + kind));
    const TuningRow shape = parse_table(text, file, {"mxfp8"}).rows.at(0);
    EXPECT_EQ(shape.unsupported + shape.origin.kernel_name, "") << file;
  }
  const auto unsupported = [](const char* rows, const char* file) {
    return each(parse_table(rows, file), &TuningRow::unsupported);
  };
  EXPECT_THAT(unsupported("B,M,N,K\n2,1,2,3", "batched_gemm_a8w8_blockscale_tuned.csv"),
              ElementsAre(HasSubstr("a8w8_blockscale_batched")));
  EXPECT_THAT(unsupported("M,N,K,w_scale_block\n1,2,32,1x32", kCsv),
              ElementsAre(HasSubstr("w_scale_block")));
  EXPECT_THAT(unsupported("M,N,K,kernelName\n1,2,3,flydsl_a6w6_4w", "mine.csv"),
              ElementsAre(HasSubstr("a6w6")));
  EXPECT_THAT(unsupported("M,N,K,kernelName\n1,2,3,flydsl_mxfp8_128\n2,2,3,gluon", kShuffled),
              ElementsAre(HasSubstr("mxfp8 kernels"), ""));
  EXPECT_THAT(unsupported("M,N,K,q_dtype_w\n1,2,3,torch.float8_e5m2", "a8w8_tuned_gemm.csv"),
              ElementsAre(HasSubstr("float8_e5m2")));
  EXPECT_THAT(refusal_of("M,N,K,libtype,kernelName\n1,2,3,triton,triton", "mine.csv"),
              HasSubstr("add --kernel"));
  // A model's name may hold any word.
  for (const char* file :
       {"fp4_a8w8_blockscale_tuned_gemm_mxfp4.csv", "a4w4_bf16_tuned_gemm.csv"}) {
    EXPECT_THAT(unsupported("M,N,K\n1,2,3", file), ElementsAre(""));
  }
}

TEST(Tables, ARenamedTableIsKnownByEverySpellingOfItsKernels) {
  const auto kind = [](const std::string& kernel) {
    return parse_table("M,N,K,q_dtype_w,kernelName\n1,2,3,torch.float8_e4m3fn," + kernel, "tp4.csv")
        .rows.at(0)
        .tuning.at("table");
  };
  EXPECT_EQ(kind("flydsl_bpreshuflle_16x64x512_F8_F8_B16"), "a8w8_bpreshuffle");
  EXPECT_EQ(kind("opus_gemm_a8w8_bs_bpreshuf_sb"), "a8w8_blockscale_bpreshuffle");
}

TEST(Tables, OtherTablesOfExpertsAreListedAndSkipped) {
  const std::string header = "token,model_dim,inter_dim,expert,topk";
  EXPECT_THAT(each(parse_table(header + "\n1,256,128,8,-1\n1,256,128,8,2", "tuned_fmoe.csv"),
                   &TuningRow::unsupported),
              ElementsAre(HasSubstr("any topk"), ""));
  EXPECT_THAT(
      parse_table(header + "\n1,256,128,8,2", "tuned_grouped_fmoe.csv").rows.at(0).unsupported,
      HasSubstr("grouped"));
  EXPECT_THAT(
      parse_table(header + ",shared_expert_id\n1,256,128,8,2,7", "x.csv").rows.at(0).unsupported,
      HasSubstr("shared_expert_id"));
  EXPECT_EQ(parse_table("cu_num," + header + "\n,1,256,128,8,2", "x.csv").rows.at(0).name,
            "fmoe-1x256x128x8x2");
}

TEST(Tables, ARowImpliesTheKeysOfItsKernel) {
  const auto keys = [](const char* table, const char* library, const char* split, const char* arch,
                       const char* out = "bf16") {
    return aiter_row_keys({{"table", table}, {"libtype", library}, {"splitK", split}}, arch, out);
  };
  const Keys truncating{{"out_rounding", "toward-zero"}};
  EXPECT_EQ(keys("a8w8_blockscale_bpreshuffle", "asm", "1", "gfx950"), truncating);
  EXPECT_EQ(keys("a8w8_bpreshuffle", "cktile", "0", "gfx942"), truncating);
  EXPECT_THAT(keys("a8w8_bpreshuffle", "cktile", "0", "gfx942", "f16"), IsEmpty());
  EXPECT_THAT(keys("a8w8_bpreshuffle", "cktile", "0", "gfx950"), IsEmpty());
  EXPECT_THAT(keys("bf16", "asm", "nan", "gfx950"), IsEmpty());
  EXPECT_THAT(keys("a8w8_blockscale_bpreshuffle", "ck", "3", "gfx950"), IsEmpty());
  EXPECT_EQ(keys("a8w8_blockscale", "ck", "3.0", "gfx950", "f16"),
            (Keys{{"partials", "f16"}, {"splits", "8"}, {"deterministic", "false"}}));
  const auto experts = [](const char* one_stage, const char* first) {
    return aiter_row_keys({{"table", "fmoe"}, {"run_1stage", one_stage}, {"kernelName1", first}},
                          "gfx950", "");
  };
  Keys expected{
      {"gate_up", "f32"}, {"rounds", "last"}, {"sum", "atomic"}, {"deterministic", "false"}};
  EXPECT_EQ(experts("0", "moe_ck2stages_gemm1"), expected);
  expected["rounds"] = "none";
  expected["second_recipe"] = "aiter-asm";
  EXPECT_EQ(experts("0", "fmoe_stage1_bf16_pertokenFp8"), expected);
  expected["sum"] = "atomic-slices";
  EXPECT_EQ(experts("True", ""), expected);
}

TEST(Tables, OnlyKernelsThatAddAtomicallyHaveSplitsInTheirContract) {
  const std::string text =
      "M,N,K,libtype,splitK\n1,128,7168,asm,7\n2,128,7168,asm,0\n3,128,7168,ck,2\n4,128,7168,ck,0";
  const TuningTable shuffled = parse_table(text, kShuffled);
  EXPECT_THAT(each(shuffled, &TuningRow::atomic_splits), ElementsAre(7, 1, 1, 1));
  EXPECT_THAT(shuffled.warnings, ElementsAre(HasSubstr(":4: aiter ignores the splitK")));
  EXPECT_THAT(each(parse_table(text, kCsv), &TuningRow::atomic_splits), ElementsAre(7, 1, 4, 1));

  const std::string config = R"({"any": {"NUM_KSPLIT": 4}})";
  EXPECT_EQ(parse_table(config, kTriton).rows.at(0).atomic_splits, 1);
  EXPECT_EQ(parse_table(config, "gfx950-GEMM-A16W16-ATOMIC.json").rows.at(0).atomic_splits, 4);
}

TEST(Tables, SplitsThatLeavePartOfATileAreWarnedOf) {
  EXPECT_THAT(
      parse_table("M,N,K,libtype,splitK\n1,128,1024,asm,8\n1,128,1024,asm,3", kShuffled).warnings,
      ElementsAre(HasSubstr(":3: 3 splits do not divide K = 1024 into whole tiles of 128")));
  EXPECT_THAT(parse_table("M,N,K,splitK,kernelName\n1,128,768,1,a_1x128x128_256x16x64x256_16x16\n"
                          "1,128,768,1,a_1x128x128_256x16x64x128_16x16",
                          kCsv)
                  .warnings,
              ElementsAre(HasSubstr(":2: 2 splits do not divide K = 768 into whole tiles of 256")));
  EXPECT_THAT(parse_table(R"({"any": {"NUM_KSPLIT": 8, "BLOCK_SIZE_K": 128}})", kTriton).warnings,
              ElementsAre(HasSubstr("8 splits do not divide K = 1536")));
}

TEST(Tables, BetweenFollowsAitersPadding) {
  const TuningTable table = parse_table(
      "M,N,K\n8,128,128\n32,128,128\n48,128,128\n256,128,128\n16,256,128", kCsv, {"", 1, true});
  // First a multiple of 16, and then a power of two.
  EXPECT_EQ(table.rows[0].between, from_to(5, 7));
  EXPECT_EQ(table.rows[1].between, from_to(17, 31));
  EXPECT_EQ(table.rows[2].between, from_to(33, 47));
  EXPECT_EQ(table.rows[3].between, (Shape{129, 147, 165, 183, 201, 219, 237, 255}));
  EXPECT_EQ(table.rows[4].between, from_to(1, 15));
}

TEST(Tables, ATritonKeyRunsAtAnMThatTheLoaderSendsIt) {
  const TuningTable table = parse_table(
      "{\"M_LEQ_16\": {},\n\"M_LEQ_8\": {},\n\"M_LEQ_100\": {},\n\"M_GEQ_4096\": {},\n"
      "\"medium_M64\": {},\n\"any\": {}}",
      kTriton, {"", 1, true});
  EXPECT_THAT(each(table, [](TuningRow row) { return row.m(); }),
              ElementsAre(16, 8, 100, 4096, 64, 128));
  EXPECT_EQ(table.rows[0].shape, (Shape{16, 256, 1536}));
  EXPECT_EQ(table.rows[0].arch, "gfx950");
  EXPECT_EQ(table.rows[0].between, from_to(9, 15));
  EXPECT_THAT(table.rows[2].between, IsEmpty());
  EXPECT_EQ(table.rows[5].between.front(), 17);
  EXPECT_EQ(table.rows[5].between.back(), 4095);
  EXPECT_THAT(table.warnings,
              ElementsAre(HasSubstr(":3: aiter's loader ignores the key 'M_LEQ_100'"),
                          HasSubstr(":5: aiter's loader ignores the key 'medium_M64'")));
  EXPECT_THAT(parse_table(R"({"M_LEQ_8": {}})", kTriton).warnings,
              ElementsAre(HasSubstr("no key for M = 9")));
  EXPECT_THAT(described(parse_table(R"({"any": {}})",
                                    "c/gfx942/triton/gemm/gemm_a16w16_atomic/DEFAULT.json")),
              ElementsAre(StartsWith("GEMM-A16W16-ATOMIC-any-128x576x7168 a16w16 gfx942")));
}

TEST(Tables, AFilesOwnBoundsReplaceTheLoaders) {
  const TuningTable table = parse_table(
      R"({"M_BOUNDS": [12, 48, 40000], "_note": "tuned", "M_LEQ_12": {}, "M_LEQ_16": {},
          "M_LEQ_48": {}, "M_GEQ_40000": {}, "any": {}})",
      kTriton, {"", 1, true});
  EXPECT_THAT(each(table, [](TuningRow row) { return row.m(); }),
              ElementsAre(12, 16, 48, 40000, 128));
  EXPECT_EQ(table.rows[2].between.front(), 13);
  EXPECT_THAT(table.warnings, ElementsAre(HasSubstr("ignores the key 'M_LEQ_16'")));
  EXPECT_THAT(refusal_of(R"({"M_BOUNDS": [8, 4]})", kTriton), HasSubstr("M_BOUNDS is '4'"));
}

TEST(Tables, AConfigIsGivenOnlyToItsOwnBackEnd) {
  const Keys tables{{"c/gemm/gluon/gfx950-GEMM-A8W8_BLOCKSCALE.json", "gluon/GEMM-A8W8_BLOCKSCALE"},
                    {"c/gfx950/gluon/gemm/gemm_a8w8/DEFAULT.json", "gluon/GEMM-A8W8"},
                    {"c/gfx950/triton/gemm/gemm_a8w8/DEFAULT.json", "GEMM-A8W8"},
                    {"c/gemm/gluon/gfx1250-GEMM-A8W8_BLOCKSCALE.json", "GEMM-A8W8_BLOCKSCALE"},
                    {"c/gemm/gfx1250-GEMM-A8W8_BLOCKSCALE.json", "triton/GEMM-A8W8_BLOCKSCALE"}};
  for (const auto& [file, table] : tables) {
    EXPECT_EQ(parse_table(R"({"any": {}})", file).rows.at(0).tuning.at("table"), table) << file;
  }
}

TEST(Tables, AnUnknownTritonKernelThatIsNamedLikeAnOperationKeepsAGemmsShape) {
  const TuningTable table = parse_table(R"({"any": {}})", "c/gfx950/triton/gemm/moe/DEFAULT.json");
  EXPECT_EQ(table.rows.at(0).unsupported, "fp8check has no model of moe");
  EXPECT_THAT(table.warnings, ElementsAre(HasSubstr("its rows have N = 576 and K = 7168")));
}

TEST(Tables, VllmTakesTheNearestKey) {
  const TuningTable table =
      parse_table(R"({"triton_version": "3.6", "1": {}, "4": {}, "8": {}})", kVllm, {"", 1, true});
  EXPECT_THAT(each(table, &TuningRow::shape),
              ElementsAre(Shape{1, 256, 512}, Shape{4, 256, 512}, Shape{8, 256, 512}));
  EXPECT_EQ(table.rows[0].arch, "sm_90");
  EXPECT_THAT(table.rows[1].between, ElementsAre(3, 5, 6));
  const char* experts = "E=16,N=384,device_name=X,dtype=fp8_w8a8,block_shape=[128, 128].json";
  const TuningRow row = parse_table(R"({"2": {}})", experts).rows.at(0);
  EXPECT_EQ(row.shape, (Shape{2, 1024, 384, 16, 8}));
  EXPECT_EQ(row.unsupported, "");
  const char* other = R"({"version": 1, "2": {}, "4": null})";
  EXPECT_NE(parse_table(other, "E=8,N=64,device_name=X.json").rows.at(0).unsupported, "");
  EXPECT_THAT(parse_table(R"({"2": {}})", replaced(kVllm, ",dtype", ",split=2,dtype"))
                  .rows.at(0)
                  .unsupported,
              HasSubstr("split=2"));
}

TEST(Tables, LengthsAndTypesThatAFileLeavesOpenAreNamed) {
  const auto warnings = [](const char* text, const char* file) {
    return parse_table(text, file).warnings;
  };
  EXPECT_THAT(warnings(R"({"2": {}})", "E=16,N=384,device_name=X.json"),
              ElementsAre(HasSubstr("hidden size = 1024 and top-k = 8")));
  EXPECT_THAT(warnings(R"({"any": {}})", "gfx950-BATCHED_GEMM-A8W8.json"),
              ElementsAre(HasSubstr("B = 2 and N = 576 and K = 7168")));
  EXPECT_THAT(warnings(R"({"any": {}})", kTriton), IsEmpty());
  EXPECT_THAT(warnings(R"({"2": {}})", kVllm), IsEmpty());
  EXPECT_THAT(warnings("M,N,K\n1,2,3", "a8w8_untuned_gemm.csv"),
              ElementsAre(HasSubstr("no column q_dtype_w, so its rows are taken to have FP8")));
  EXPECT_THAT(warnings("token,model_dim,inter_dim,expert,topk\n1,256,128,8,2", "mine.csv"),
              ElementsAre(HasSubstr("q_dtype_w"), HasSubstr("q_type"), HasSubstr("act_type")));
}

TEST(Tables, SglangsDownConfigIsNotGivenToVllm) {
  const TuningTable table =
      parse_table(R"({"2": {"USE_TMA": true}})",
                  "E=16,N=384,device_name=X,dtype=fp8_w8a8,block_shape=[128, 128]_down.json");
  EXPECT_EQ(table.rows.at(0).name, "vllm_moe-M=2-2x1024x384x16x8");
  EXPECT_EQ(table.rows.at(0).tuning.at("table"), "sglang_moe_down");
  EXPECT_THAT(table.warnings, ::testing::Contains(HasSubstr("second GEMM alone")));
}

using Layers = std::set<std::pair<int64_t, int64_t>>;

Layers layers_of(const std::string& config, int64_t tp, const char* kernel) {
  Layers layers;
  for (const TuningRow& row : parse_table(config, "config.json", {"", tp}).rows) {
    EXPECT_EQ(row.kernel, kernel);
    layers.emplace(row.shape.at(1), row.shape.at(2));
  }
  return layers;
}

TEST(Tables, AModelsLayersAreSharedAmongItsGpus) {
  const std::string grouped = R"({"hidden_size": 2048, "num_attention_heads": 32, "head_dim": 128,
      "num_key_value_heads": 4, "intermediate_size": 6144, "moe_intermediate_size": 768,
      "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";
  EXPECT_EQ(layers_of(grouped, 1, "blockscale"),
            (Layers{{5120, 2048}, {2048, 4096}, {1536, 2048}, {2048, 768}}));
  EXPECT_EQ(layers_of(grouped, 2, "blockscale"),
            (Layers{{2560, 2048}, {2048, 2048}, {768, 2048}, {2048, 384}}));
  EXPECT_EQ(layers_of(replaced(grouped, "128", "128.0"), 1, "blockscale").size(), 4);
  EXPECT_TRUE(layers_of(grouped, 8, "blockscale").contains({(4 + 2) * 128, 2048}));
  EXPECT_THAT(refusal_of(grouped, "config.json", {"", 3}), HasSubstr("--tp 3 does not divide"));

  const std::string latent = R"({"text_config": {"hidden_size": 7168, "num_attention_heads": 128,
      "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
      "v_head_dim": 128, "intermediate_size": 18432}})";
  EXPECT_EQ(layers_of(latent, 8, "a16w16"), (Layers{{1536, 7168},
                                                    {576, 7168},
                                                    {2112, 7168},
                                                    {3072, 1536},
                                                    {4096, 512},
                                                    {7168, 2048},
                                                    {4608, 7168},
                                                    {7168, 2304}}));
  EXPECT_EQ(
      layers_of(replaced(grouped, R"(, "weight_block_size": \[128, 128\])", ""), 1, "a8w8").size(),
      4);
}

TEST(Tables, NoRowOfARealTableIsLost) {
  const std::filesystem::path folder = outside_data_dir() / "tables";
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << "there is no " << folder;
  int files = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    const std::filesystem::path& file = entry.path();
    if (file.extension() != ".csv" && file.extension() != ".json") continue;
    if (file.filename() == "hf_quant_config.json") continue;  // is read with its config.json
    ++files;
    const std::string text = read_text(file);
    const TuningTable table = read_tables({file}, {});
    EXPECT_THAT(each(table, &TuningRow::unsupported),
                ::testing::Each(::testing::AnyOf("", HasSubstr("mxscale"), HasSubstr("fp4"))))
        << file;
    const Names names = each(table, &TuningRow::name);
    EXPECT_EQ(std::set(names.begin(), names.end()).size(), names.size()) << file;
    if (file.string().ends_with("config.json")) {
      EXPECT_GE(names.size(), 12) << file;
      continue;
    }
    // A row of a CSV is a later line with a comma in it, and a config is an inner object.
    std::istringstream lines(text);
    const char mark = file.extension() == ".csv" ? ',' : '{';
    int64_t marked = 0;
    for (std::string line; std::getline(lines, line);)
      marked += line.find(mark) != std::string::npos;
    EXPECT_EQ(std::ssize(names), marked - 1) << file;
  }
  EXPECT_GE(files, 36);
}

}  // namespace
}  // namespace fp8check::testing::tables_test
