#include "report/json.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/random_data.h"
#include "fp8check/check.h"
#include "gemm/gemm.h"
#include "io/text.h"
#include "judge/comparison.h"
#include "numerics/names.h"
#include "report/scope.h"

namespace fp8check {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSchema = 1;
constexpr std::string_view kHexDigits = "0123456789abcdef";

// JSON has no Inf. No two numbers are 2^32 ULPs apart, so that stands for NaN against a number.
int64_t ulps(double distance) { return static_cast<int64_t>(std::min(distance, 0x1p32)); }

Json number(double x) { return std::isfinite(x) ? Json(x) : Json(fmt::to_string(x)); }

Json text_or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

// Four cells to a digit, the first in its highest bit.
std::string hex_of(const std::vector<bool>& cells) {
  std::string hex((cells.size() + 3) / 4, '\0');
  for (size_t i = 0; i < cells.size(); ++i) hex[i / 4] |= cells[i] ? 8 >> i % 4 : 0;
  for (char& digit : hex) digit = kHexDigits[digit];
  return hex;
}

Json case_json(const Verdict& verdict) {
  Json maps = Json::array();
  for (const ErrorMap& map : verdict.maps) {
    maps.push_back({{"tensor", map.tensor},
                    {"shape", map.shape},
                    {"cell_rows", map.cell_rows},
                    {"cell_columns", map.cell_columns},
                    {"wrong", hex_of(map.wrong)}});
  }
  Json row;
  if (verdict.row) {
    row = {{"file", verdict.row->file},
           {"line", verdict.row->line},
           {"kernel_name", text_or_null(verdict.row->kernel_name)}};
  }
  Json refused = Json::array();
  for (const auto& [what, reason, optional] : verdict.refused) {
    refused.push_back({{"what", what}, {"reason", reason}, {"optional", optional}});
  }
  Json worst = Json::array();
  for (const WrongElement& element : verdict.worst) {
    worst.push_back({{"tensor", element.tensor},
                     {"index", element.index},
                     {"got", number(element.got)},
                     {"expected", number(element.expected)},
                     {"ulps", ulps(element.ulps)},
                     {"limit", ulps(element.limit)}});
  }
  return {{"name", verdict.name},
          {"verdict", name_of(verdict.status)},
          {"kernel", verdict.kernel},
          {"arch", verdict.arch},
          {"shape", verdict.shape},
          {"row", row},
          {"for_another_gpu", verdict.row && verdict.row->for_another_gpu},
          {"probe_group", text_or_null(verdict.row ? verdict.row->group : "")},
          {"all_probes", verdict.row && verdict.row->all_probes},
          {"picked", text_or_null(verdict.picked)},
          {"known", text_or_null(verdict.known)},
          {"method", text_or_null(verdict.method ? name_of(*verdict.method) : "")},
          {"max_ulp", ulps(verdict.max_ulp)},
          {"limit_used", verdict.method == Method::bound ? Json(verdict.limit_used) : Json()},
          {"passing_gain", verdict.passing_gain ? Json(*verdict.passing_gain) : Json()},
          {"probes", verdict.probes},
          {"refused", refused},
          {"ran_on", name_of(verdict.ran_on)},
          {"schedule", text_or_null(verdict.schedule)},
          {"recipes", verdict.recipes},
          {"unit", text_or_null(verdict.unit)},
          {"weights", text_or_null(verdict.weights)},
          {"evidence", text_or_null(verdict.evidence)},
          {"diagnosis", verdict.diagnosis},
          {"confirmed", verdict.confirmed},
          {"failures", failures_of(verdict)},
          {"where", text_or_null(verdict.where)},
          {"shrunk", text_or_null(verdict.shrunk)},
          {"notes", verdict.notes},
          {"elements", verdict.elements},
          {"wrong", verdict.wrong},
          {"multiply_adds", verdict.multiply_adds},
          {"worst", worst},
          {"ulp_histogram", verdict.ulp_histogram},
          {"maps", maps},
          {"repeat", text_or_null(verdict.repeat)}};
}

Json scope_json(const Coverage& scope) {
  Json dimensions = Json::array();
  for (const auto& [name, min, max] : scope.dimensions) {
    dimensions.push_back({{"name", name}, {"min", min}, {"max", max}});
  }
  return {{"level", text_or_null(scope.level)}, {"contract", scope.contract},
          {"declared", scope.declared},         {"supports", scope.supports},
          {"dimensions", dimensions},           {"chosen_cases", scope.chosen_cases}};
}

// A value being read. One that is missing or null is empty, or zero.
class Field {
 public:
  Field(const nlohmann::json* value, std::string path)
      : value_(value != nullptr && value->is_null() ? nullptr : value), path_(std::move(path)) {}

  [[nodiscard]] bool present() const { return value_ != nullptr; }
  void expect(bool holds, std::string_view what) const {
    if (!holds) throw Error(fmt::format("{} must be {}", path_.empty() ? "it" : path_, what));
  }

  Field operator[](const std::string& key) const {
    expect(present() && value_->is_object(), "an object");
    return {value_->contains(key) ? &value_->at(key) : nullptr,
            path_.empty() ? key : path_ + '.' + key};
  }
  [[nodiscard]] std::vector<Field> items() const {
    expect(!present() || value_->is_array(), "a list");
    std::vector<Field> all;
    for (size_t i = 0; present() && i < value_->size(); ++i) {
      all.emplace_back(&(*value_)[i], fmt::format("{}[{}]", path_, i));
    }
    return all;
  }
  [[nodiscard]] std::string text() const {
    expect(!present() || value_->is_string(), "text");
    return present() ? value_->get<std::string>() : "";
  }
  [[nodiscard]] bool is_true() const {
    expect(!present() || value_->is_boolean(), "true or false");
    return present() && value_->get<bool>();
  }
  [[nodiscard]] uint64_t whole() const {
    expect(!present() || value_->is_number_unsigned(), "a whole number");
    return present() ? value_->get<uint64_t>() : 0;
  }
  [[nodiscard]] int64_t count() const {
    expect(whole() <= kMostCounted, "at most 2^53");
    return static_cast<int64_t>(whole());
  }
  [[nodiscard]] double distance() const {
    return whole() >> 32 != 0 ? INFINITY : static_cast<double>(whole());
  }
  [[nodiscard]] double number() const {
    if (present() && value_->is_number()) return value_->get<double>();
    const Names special{"inf", "-inf", "nan", "-nan"};
    return std::stod(special[find_name(path_, text(), special)]);
  }
  [[nodiscard]] Names texts() const {
    Names all;
    for (const Field& item : items()) all.push_back(item.text());
    return all;
  }
  [[nodiscard]] std::vector<int64_t> counts() const {
    std::vector<int64_t> all;
    for (const Field& item : items()) all.push_back(item.count());
    return all;
  }
  [[nodiscard]] std::set<std::string> text_set() const {
    const Names all = texts();
    return {all.begin(), all.end()};
  }
  [[nodiscard]] Names keys() const {
    Names all;
    if (!present()) return all;
    expect(value_->is_object(), "an object");
    for (const auto& item : value_->items()) all.push_back(item.key());
    return all;
  }
  [[nodiscard]] Keys pairs() const {
    Keys all;
    for (const std::string& key : keys()) all[key] = (*this)[key].text();
    return all;
  }
  template <class Enum>
  [[nodiscard]] Enum one_of(Enum last) const {
    Names names;
    for (int i = 0; i <= static_cast<int>(last); ++i) {
      names.emplace_back(name_of(static_cast<Enum>(i)));
    }
    return static_cast<Enum>(find_name(path_, text(), names));
  }

 private:
  static constexpr uint64_t kMostCounted = uint64_t{1} << 53;

  const nlohmann::json* value_;
  std::string path_;
};

ErrorMap read_map(const Field& field) {
  ErrorMap map{field["tensor"].text(), field["shape"].counts(), field["cell_rows"].count(),
               field["cell_columns"].count()};
  double size = 1;
  for (const int64_t length : map.shape) size *= static_cast<double>(length);
  field.expect(!map.shape.empty() && size >= 1 && size <= 0x1p53 && map.cell_rows > 0 &&
                   map.cell_columns > 0,
               "the map of an output with elements");
  const int64_t rows = static_cast<int64_t>(size) / map.shape.back();
  const int64_t cells =
      ceil_div(rows, map.cell_rows) * ceil_div(map.shape.back(), map.cell_columns);
  const std::string hex = field["wrong"].text();
  field["wrong"].expect(std::ssize(hex) == ceil_div(cells, 4) &&
                            hex.find_first_not_of(kHexDigits) == std::string::npos,
                        "a hex digit for every four cells");
  for (int64_t i = 0; i < cells; ++i) {
    map.wrong.push_back((kHexDigits.find(hex[i / 4]) & 8 >> i % 4) != 0);
  }
  return map;
}

Coverage read_scope(const Field& field) {
  Coverage scope;
  scope.level = field["level"].text();
  for (const std::string& key : field["contract"].keys()) {
    scope.contract[key] = field["contract"][key].text_set();
  }
  scope.declared = field["declared"].text_set();
  scope.supports = field["supports"].pairs();
  for (const Field& range : field["dimensions"].items()) {
    scope.dimensions.push_back({range["name"].text(), range["min"].count(), range["max"].count()});
  }
  scope.chosen_cases = field["chosen_cases"].is_true();
  return scope;
}

// The first release had neither `failures` nor `for_another_gpu`.
void infer_missing_fields(const Field& field, Verdict& verdict) {
  if (field["failures"].present()) return;
  for (const std::string& kind : verdict.confirmed) verdict.failures.push_back({kind});
  if (verdict.row && !verdict.notes.empty()) {
    verdict.row->for_another_gpu = verdict.notes.front().starts_with("it is for ");
  }
}

Verdict read_case(const Field& field) {
  Verdict verdict;
  for (const auto& [key, member] : {std::pair("name", &Verdict::name),
                                    {"kernel", &Verdict::kernel},
                                    {"arch", &Verdict::arch},
                                    {"picked", &Verdict::picked},
                                    {"known", &Verdict::known},
                                    {"schedule", &Verdict::schedule},
                                    {"unit", &Verdict::unit},
                                    {"weights", &Verdict::weights},
                                    {"evidence", &Verdict::evidence},
                                    {"where", &Verdict::where},
                                    {"shrunk", &Verdict::shrunk},
                                    {"repeat", &Verdict::repeat}}) {
    verdict.*member = field[key].text();
  }
  verdict.status = field["verdict"].one_of(Status::skipped);
  if (field["method"].present()) verdict.method = field["method"].one_of(Method::bound);
  verdict.ran_on = field["ran_on"].one_of(RanOn::emulated);
  verdict.max_ulp = field["max_ulp"].distance();
  verdict.recipes = field["recipes"].texts();
  verdict.diagnosis = field["diagnosis"].texts();
  verdict.confirmed = field["confirmed"].texts();
  verdict.notes = field["notes"].texts();
  verdict.elements = field["elements"].count();
  verdict.wrong = field["wrong"].count();
  verdict.multiply_adds = field["multiply_adds"].count();
  verdict.shape = field["shape"].counts();
  verdict.ulp_histogram = field["ulp_histogram"].counts();
  if (const Field row = field["row"]; row.present()) {
    verdict.row = {row["file"].text(),          row["line"].count(),
                   row["kernel_name"].text(),   field["for_another_gpu"].is_true(),
                   field["probe_group"].text(), field["all_probes"].is_true()};
  }
  if (field["limit_used"].present()) verdict.limit_used = field["limit_used"].number();
  if (field["passing_gain"].present()) verdict.passing_gain = field["passing_gain"].number();
  verdict.probes = field["probes"].texts();
  for (const Field& one : field["refused"].items()) {
    verdict.refused.push_back(
        {one["what"].text(), one["reason"].text(), one["optional"].is_true()});
  }
  for (const Field& kinds : field["failures"].items()) verdict.failures.push_back(kinds.texts());
  infer_missing_fields(field, verdict);
  for (const Field& map : field["maps"].items()) verdict.maps.push_back(read_map(map));
  for (const Field& wrong : field["worst"].items()) {
    verdict.worst.push_back({wrong["tensor"].text(), wrong["index"].counts(), wrong["got"].number(),
                             wrong["expected"].number(), wrong["ulps"].distance(),
                             wrong["limit"].distance()});
  }
  return verdict;
}

}  // namespace

std::string Report::to_json() const {
  Json listed = Json::array();
  uint64_t multiply_adds = 0;
  for (const Verdict& verdict : cases) {
    listed.push_back(case_json(verdict));
    multiply_adds += verdict.multiply_adds;
  }
  Json part;
  if (shard) part = {{"index", shard->index}, {"count", shard->count}, {"plan", shard->plan}};
  Json files = Json::object();
  for (const auto& [name, file] : sources) {
    files[name] = {{"path", file.path}, {"checksum", file.checksum}};
  }
  const Json report{{"schema", kSchema},
                    {"verdict", name_of(status())},
                    {"subject", subject},
                    {"device", text_or_null(device)},
                    {"version", version()},
                    {"versions", versions},
                    {"shard", part},
                    {"merged", merged},
                    {"scope", scope_json(scope)},
                    {"refused", count_refusals(*this)},
                    {"warnings", warnings},
                    {"seed", seed ? Json(*seed) : Json()},
                    {"multiply_adds", multiply_adds},
                    {"cases", listed},
                    {"sources", files}};
  return report.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

Report parse_report(std::string_view json) {
  const auto parsed = nlohmann::json::parse(json, nullptr, false);
  if (parsed.is_discarded()) throw Error("it is not JSON, or it was cut short");
  const Field top(&parsed, "");
  if (!parsed.is_object() || !top["schema"].present() || !top["cases"].present()) {
    throw Error("it is no report of fp8check's, which has 'schema' and 'cases'");
  }
  if (top["schema"].whole() != kSchema) {
    throw Error(fmt::format("its schema is {}, and this release reads {}: upgrade fp8check",
                            top["schema"].whole(), kSchema));
  }
  Report report;
  report.subject = top["subject"].text();
  report.device = top["device"].text();
  if (top["seed"].present()) report.seed = top["seed"].whole();
  report.versions = top["versions"].pairs();
  if (const std::string writer = top["version"].text(); !writer.empty() && writer != version()) {
    report.versions.try_emplace("fp8check", writer);
  }
  report.warnings = top["warnings"].texts();
  report.merged = top["merged"].is_true();
  if (top["scope"].present()) report.scope = read_scope(top["scope"]);
  for (const std::string& name : top["sources"].keys()) {
    const Field file = top["sources"][name];
    report.sources[name] = {file["path"].text(), file["checksum"].text()};
  }
  if (const Field shard = top["shard"]; shard.present()) {
    report.shard = {shard["index"].count(), shard["count"].count(), shard["plan"].text()};
    shard["index"].expect(report.shard->index >= 1 && report.shard->index <= report.shard->count,
                          "from 1 to shard.count");
  }
  for (const Field& field : top["cases"].items()) report.cases.push_back(read_case(field));
  return report;
}

}  // namespace fp8check
