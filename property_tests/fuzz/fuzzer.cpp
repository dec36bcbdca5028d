// libFuzzer's targets, one for each of our parsers; $FP8CHECK_FUZZ names one. A parser must take
// its input or throw Error, and what it takes must be safe to use and to show.
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/checkpoint.h"
#include "core/contract.h"
#include "core/limits.h"
#include "fp8check/check.h"
#include "identify/profile_json.h"
#include "io/checksum.h"
#include "io/file.h"
#include "io/manifest.h"
#include "io/model_files.h"
#include "io/safetensors.h"
#include "report/files.h"
#include "report/known_failures.h"
#include "sweep/tables/table.h"

namespace fp8check {
namespace {

void require(bool condition, const char* what) {
  if (!condition) throw std::logic_error(what);
}

void show(const Report& report) {
  for (const std::string& text : {report.to_text(), report.to_text(true), to_junit(report),
                                  to_markdown(report), to_html(report)}) {
    require(std::ranges::none_of(text, [](uint8_t c) { return c < ' ' && c != '\n'; }),
            "a report holds a control character");
  }
}

// A safetensors file whose stated length is mended, so that its header can grow and shrink.
std::string as_file(std::string_view input) {
  std::string bytes(input);
  if (const size_t last = bytes.find("]}}", 8); last != std::string::npos) {
    const uint64_t length = std::min(bytes.find_first_not_of(' ', last + 3), bytes.size()) - 8;
    std::memcpy(bytes.data(), &length, sizeof length);
  }
  static const int kFile = memfd_create("input", 0);
  require(ftruncate(kFile, 0) == 0 && lseek(kFile, 0, SEEK_SET) == 0 && write_all(kFile, bytes),
          "cannot write the input");
  return fmt::format("/proc/self/fd/{}", kFile);
}

// On the heap, where the sanitizer sees a tensor that reaches past the file.
void safetensors(std::string_view input) {
  const Tensor file = Tensor::copy_of(Dtype::uint8, {std::ssize(input)}, input.data());
  for (const auto& entry : parse_safetensors(file, 1 << 20).tensors) {
    [[maybe_unused]] const volatile uint64_t sum = checksum(bytes_of(entry.second));
  }
}

void case_file(std::string_view input) {
  const Case loaded = load_case(as_file(input));
  check_limits(loaded);
  Report report;
  report.cases = {verify(loaded)};
  show(report);
}

void checkpoint(std::string_view input) {
  for (const Weight& weight : Checkpoint(as_file(input)).varied(2)) {
    const Shape& shape = weight.values.shape();
    require(weight.dequantized(shape[0], shape[1]).shape() == shape, "a weight is no matrix");
  }
}

// An index, or a config.json.
void model(std::string_view input) {
  for (const Shape& block : blocks_in_config(input)) {
    require(block.at(0) > 0 && block.at(1) > 0, "a block is empty");
  }
  require(std::ranges::all_of(shards_in_index(input), stays_within), "a shard is outside");
}

void manifest(std::string_view input) {
  for (const auto& entry : parse_manifest(input, "manifest.json")) {
    require(stays_within(entry.first), "a golden file is outside");
  }
}

void report(std::string_view input) {
  const Report read = parse_report(input);
  show(read);
  const std::string written = read.to_json();
  require(parse_report(written).to_json() == written, "a report does not read back as written");
}

void known_failures(std::string_view input) {
  Report judged;
  for (const Status status : {Status::pass, Status::fail}) {
    Verdict& verdict = judged.cases.emplace_back();
    verdict.name = "blockscale-realistic-5x16x256";
    verdict.status = status;
  }
  KnownFailures(input, "known.txt").apply(judged, true);
  show(judged);
}

// The first line is the file's name, which says what the table is for.
void table(std::string_view input) {
  const size_t end = std::min(input.find('\n'), input.size());
  const std::string name(input.substr(0, end));
  const TableSettings settings{"", input.size() % 3 == 0 ? 2 : 1, input.size() % 2 == 0};
  for (const TuningRow& row :
       parse_table(input.substr(std::min(end + 1, input.size())), name, settings).rows) {
    require(std::ranges::all_of(row.shape, [](int64_t x) { return x > 0; }), "a row is empty");
  }
}

void profile(std::string_view input) {
  const std::string written = to_json(parse_profile(input));
  require(to_json(parse_profile(written)) == written, "a profile does not read back as written");
}

using Target = void (*)(std::string_view);

Target chosen_target() {
  const std::map<std::string, Target> targets{{"safetensors", safetensors},
                                              {"case_file", case_file},
                                              {"checkpoint", checkpoint},
                                              {"model", model},
                                              {"manifest", manifest},
                                              {"report", report},
                                              {"table", table},
                                              {"known_failures", known_failures},
                                              {"profile", profile}};
  set_threads(1);
  const char* name = std::getenv("FP8CHECK_FUZZ");
  return targets.at(name != nullptr ? name : "");
}

}  // namespace
}  // namespace fp8check

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const fp8check::Target kTarget = fp8check::chosen_target();
  // A seed that is refused leaves the rest of its parser unexplored.
  static const bool kSeeds = std::getenv("FP8CHECK_FUZZ_SEEDS") != nullptr;
  try {
    kTarget({reinterpret_cast<const char*>(data), size});
  } catch (const fp8check::Error&) {
    if (kSeeds) throw;
  }
  return 0;
}
