// Attention's rows that see no key: `empty_rows`, and the limit Sq=1..Sk that rules them out.
#include <gmock/gmock.h>

#include "core/supports.h"
#include "core/tensors.h"
#include "run/check_run.h"
#include "run/shape_space.h"
#include "support/paths.h"
#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::empty_rows_test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

// Under a causal mask, the first two of five queries see none of three keys.
constexpr int64_t kColumns = 16, kEmptyElements = 2 * kColumns, kElements = 5 * kColumns;

Case five_on_three(const std::string& empty_rows) {
  const Keys keys{{"causal", "true"}, {"p_scale", "256"}, {"empty_rows", empty_rows}};
  return case_of_kind(request_for("attention", "sm_90", {"1x5x3x1x1x16"}, keys), "realistic");
}

// The built-in kernel, which leaves the first elements of its output as they were.
Verdict run_skipping(int64_t count, Case inputs) {
  Tampered kernel("sm_90", [count](const fp8check_call& call, const Tampered::Kernel& run) {
    Tensor out = tensor_in(call, "out");
    const Tensor before = clone(out);
    const fp8check_status status = run(call);
    for (int64_t i = 0; i < count; ++i) out.set_code(i, before.code(i));
    return status;
  });
  return kernel.subject().run(inputs);
}

TEST(EmptyRows, MayBeUnwrittenInEveryRunAndAreNotCounted) {
  const Verdict verdict = run_skipping(kEmptyElements, five_on_three("any"));
  EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
  EXPECT_EQ(verdict.elements, kElements - kEmptyElements);
}

TEST(EmptyRows, MayChangeFromCallToCall) {
  Tampered kernel("sm_90", [calls = 0](const fp8check_call& call, const auto& run) mutable {
    const fp8check_status status = run(call);
    tensor_in(call, "out").set_value(kEmptyElements - 1, ++calls);
    return status;
  });
  Case inputs = five_on_three("any");
  const Verdict verdict = kernel.subject().run(inputs);
  EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
  EXPECT_NE(inputs.tensors.at("out").value(kEmptyElements - 1), 0);  // a saved case shows it
}

TEST(EmptyRows, FreeNoNeighbour) {
  const Verdict verdict = run_skipping(kEmptyElements + 1, five_on_three("any"));
  EXPECT_EQ(verdict.wrong, 1);
  EXPECT_THAT(verdict.confirmed, ElementsAre("output-unwritten"));
  EXPECT_THAT(text_of(verdict), HasSubstr("1 elements were never written"));
}

TEST(EmptyRows, ThatWereNeverWrittenAreNotBlamedOnArithmetic) {
  const Verdict ran = run_skipping(kEmptyElements, five_on_three("zero"));
  const Verdict from_file = verify(run({.least_keys = 1}, five_on_three("zero")));
  for (const Verdict& verdict : {ran, from_file}) {
    EXPECT_EQ(verdict.wrong, kEmptyElements);
    EXPECT_THAT(verdict.diagnosis, ElementsAre("output-unwritten"));
    EXPECT_THAT(text_of(verdict), Not(HasSubstr("gives NaN")));
    EXPECT_THAT(verdict.suggested_keys, ElementsAre(Keys{{"empty_rows", "any"}}));
  }
}

TEST(EmptyRows, AreJustThoseThatSeeNoKey) {
  struct Mask {
    Keys keys;
    std::set<int64_t> empty;  // of six rows on three keys, of which `q_lens` leaves five
  };
  for (auto [keys, empty] :
       {Mask{{}, {5}}, Mask{{{"causal", "true"}}, {0, 1, 5}},
        Mask{{{"causal", "top-left"}, {"window", "2"}}, {4, 5}}, Mask{{{"window", "2"}}, {0, 5}}}) {
    keys.insert({{"empty_rows", "any"}, {"q_lens", "true"}});
    Case inputs = case_of_kind(request_for("attention", "sm_90", {"1x6x3x2x1x16"}, keys), "lookup");
    inputs.tensors.at("q_lens").set_value(0, 5);
    for (int64_t row = 0; row < 6; ++row) {
      Case filled = reference(inputs);
      filled.tensors.at("out").set_value((2 * row + 1) * kColumns, NAN);
      EXPECT_NE(fails(filled), empty.contains(row)) << row;
    }
  }
}

TEST(EmptyRows, AreLeftOutOfAContractThatDoesNotSetThem) {
  EXPECT_FALSE(contract_of(request_for("attention", "sm_90")).keys.contains("empty_rows"));
}

Request within_keys(const std::string& kernel, const Keys& keys = {}, Keys limits = {}) {
  Request request = request_for(kernel, "sm_90", {}, keys);
  limits.try_emplace("Sq", "1..Sk");
  request.supports = parse_supports(limits);
  return request;
}

void expect_queries_within_keys(const Case& made) {
  for (const Sequence& sequence : attention_in(made).sequences) {
    EXPECT_TRUE(1 <= sequence.queries && sequence.queries <= sequence.keys) << made.name;
  }
  const Shape lengths = find_operation(made.kernel).lengths(with_complete_contract(made));
  EXPECT_LE(lengths[1], lengths[2]) << made.name;
}

TEST(QueriesWithinKeys, HoldForEachSequence) {
  for (Request request :
       {within_keys("paged-attention"), within_keys("attention", {{"k_lens", "true"}}),
        within_keys("attention", {{"q_lens", "true"}}),
        within_keys("paged-attention", {{"q_lens", "true"}, {"k_starts", "true"}},
                    {{"Sq", "2..Sk/2"}, {"Sk", "3"}})}) {
    request.shapes = {request.kernel == "attention" ? "5x8x9x1x1x8" : "5x8x9x1x1x8x4"};
    for (const Case& made : cases_of(request)) expect_queries_within_keys(made);
  }
}

TEST(QueriesWithinKeys, LeaveShortSequencesInThePlan) {
  Request request = within_keys("paged-attention", {{"q_lens", "true"}});
  request.shapes = {"5x8x9x1x1x8x4"};
  EXPECT_THAT(integers_in(case_of_kind(request, "lengths").tensors.at("k_lens")), Contains(1));
}

TEST(QueriesWithinKeys, FitListedShapesAndDropNone) {
  std::set<int64_t> queries;
  for (const PlannedCase& planned : listed_cases(within_keys("attention"))) {
    queries.insert(planned.shape[1]);
  }
  for (const PlannedCase& planned : listed_cases(request_for("attention", "sm_90"))) {
    EXPECT_THAT(queries, Contains(planned.shape[1])) << planned.name;
  }
}

TEST(QueriesWithinKeys, LeaveThePairsOfOctavesThatKeepThem) {
  Request request = within_keys("attention");
  request.level = Level::standard;
  std::set<std::pair<int, int>> octaves;
  int64_t most_queries = 0;
  for (const PlannedCase& planned : plan(request)) {
    EXPECT_LE(planned.shape[1], planned.shape[2]) << planned.name;
    octaves.emplace(std::ilogb(planned.shape[1]), std::ilogb(planned.shape[2]));
    most_queries = std::max(most_queries, planned.shape[1]);
  }
  EXPECT_EQ(most_queries, 16384);
  for (int q = 0; q < 14; ++q) {
    for (int k = q; k < 17 && q + k < 24; ++k) EXPECT_THAT(octaves, Contains(std::pair(q, k)));
  }
}

TEST(QueriesWithinKeys, HoldInTheSecondPhase) {
  const ShapeSpace space(within_keys("attention"));
  EXPECT_TRUE(space.with({1, 8, 64, 1, 1, 64}, 1, 64));
  EXPECT_FALSE(space.with({1, 8, 64, 1, 1, 64}, 1, 65));
  EXPECT_FALSE(space.with({1, 8, 64, 1, 1, 64}, 2, 7));
}

TEST(QueriesWithinKeys, HoldForEveryCallOfTheShrinker) {
  Request request = within_keys("paged-attention", {{"q_lens", "true"}});
  request.shapes = {"3x24x40x1x1x16x4"};
  // It is wrong only with a batch, so that sequences of several lengths stay.
  Tampered kernel("sm_90", [](const fp8check_call& call, const Tampered::Kernel& run) {
    const std::vector<int64_t> queries = integers_in(tensor_in(call, "q_lens"));
    const std::vector<int64_t> keys = integers_in(tensor_in(call, "k_lens"));
    for (size_t i = 0; i < keys.size(); ++i) EXPECT_LE(queries[i], keys[i]);
    const fp8check_status status = run(call);
    Tensor out = tensor_in(call, "out");
    if (keys.size() == 3 && out.shape()[1] > 8) out.set_value(0, 96);
    return status;
  });
  const TempDir folder;
  Case failed = case_of_kind(request, "realistic");
  Verdict verdict = kernel.subject().run(failed, request.supports);
  shrink_and_save(kernel.subject(), failed, request.supports, folder / "small", verdict);
  const Case small = load_case(verdict.shrunk);
  expect_queries_within_keys(small);
  EXPECT_LT(small.tensors.at("q").size(), failed.tensors.at("q").size());
}

TEST(Orderings, HoldBetweenAnyDimensions) {
  struct Limited {
    std::string kernel;
    Keys limits;
    bool (*holds)(const Shape&);
  };
  for (const Limited& each : {
           Limited{"attention", {{"Hq", "1..Hkv"}}, [](const Shape& s) { return s[3] == s[4]; }},
           {"attention", {{"B", "1..Hkv"}}, [](const Shape& s) { return s[0] <= s[4]; }},
           {"moe", {{"E", "1..M"}}, [](const Shape& s) { return s[4] <= s[3] && s[3] <= s[0]; }},
           {"blockscale",
            {{"M", "8..N,100/4"}, {"N", "1..K"}},
            [](const Shape& s) {
              const int64_t m = s.end()[-3];
              return m >= 8 && m <= 100 && m % 4 == 0 && m <= s.end()[-2] &&
                     s.end()[-2] <= s.back();
            }},
       }) {
    Request request = request_for(each.kernel, "sm_90");
    const size_t listed = listed_cases(request).size();
    request.supports = parse_supports(each.limits);
    EXPECT_EQ(limits_of(request.supports), each.limits);
    EXPECT_GT(listed_cases(request).size(), listed * 3 / 4) << each.kernel;
    for (const PlannedCase& planned : plan(request)) {
      EXPECT_TRUE(each.holds(planned.shape)) << planned.name;
    }
  }
}

TEST(Orderings, AreRefusedIfTheyMakeNoSense) {
  const auto planning = [](const Keys& limits, const Names& shapes = {}) {
    return [=] {
      Request request = within_keys("attention", {}, limits);
      request.shapes = shapes;
      plan(request);
    };
  };
  const auto says = [](const char* text) { return ThrowsMessage<Error>(HasSubstr(text)); };
  for (const char* text : {"Sk", "Sk..1", "1..", "1..Sk/", "1..Sk,", "1..Sk,D", "1..Sk/Sk"}) {
    EXPECT_THAT(planning({{"Sq", text}}), says("as in Sq=1..Sk")) << text;
  }
  EXPECT_THAT(planning({{"Sq", "1..Skv"}}), says("'Skv'"));
  EXPECT_THAT(planning({{"Sq", "1..Sq"}}), says("its own limit"));
  EXPECT_THAT(planning({{"Sk", "1..Sq"}}), says("its own limit"));
  EXPECT_THAT(planning({{"Sq", "300..Sk"}, {"Sk", "1..100"}}), says("Sq=300..Sk"));
  EXPECT_THAT(planning({}, {"1x9x8x1x1x16"}), says("the nearest it takes is 1x8x8x1x1x16"));
}

}  // namespace
}  // namespace fp8check::testing::empty_rows_test
