// Writing and reading the JSON report.
#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "fp8check/check.h"
#include "gemm/gemm.h"
#include "io/text.h"
#include "judge/comparison.h"
#include "numerics/names.h"
#include "report/conditions.h"
#include "report/coverage.h"
#include "report/files.h"
#include "report/paths.h"

namespace fp8check {
namespace {

using Json = nlohmann::ordered_json;

constexpr uint64_t kSchema = 1;
constexpr std::string_view kHexDigits = "0123456789abcdef";

// One JSON value, which is being either written or read. Each transcribe() lists the fields of a
// type once for both. In reading, a value that is missing or null is empty, or zero.
class JsonField {
 public:
  explicit JsonField(Json& written) : out_(&written) {}
  JsonField(const nlohmann::json* read, std::string path)
      : in_(read != nullptr && read->is_null() ? nullptr : read), path_(std::move(path)) {}

  [[nodiscard]] bool reads() const { return out_ == nullptr; }
  [[nodiscard]] bool present() const { return in_ != nullptr; }
  [[nodiscard]] const nlohmann::json& value() const { return *in_; }
  [[nodiscard]] const std::string& path() const { return path_; }

  // Each does nothing in the other direction.
  void write(const Json& value) const {
    if (!reads()) *out_ = value;
  }
  void expect(bool holds, std::string_view what) const {
    if (holds || !reads()) return;
    throw Error(fmt::format("{} must be {}", path_.empty() ? "it" : path_, what));
  }

  // In writing, the result lasts only until the next key or item is taken.
  JsonField operator[](const std::string& key) const {
    if (!reads()) return JsonField((*out_)[key]);
    expect(present() && in_->is_object(), "an object");
    return {in_->contains(key) ? &in_->at(key) : nullptr, path_.empty() ? key : path_ + '.' + key};
  }
  [[nodiscard]] JsonField item(size_t i) const {
    return reads() ? JsonField(&(*in_)[i], fmt::format("{}[{}]", path_, i)) : JsonField((*out_)[i]);
  }

  template <class Value>
  void scalar(Value& value, bool (nlohmann::json::*has_type)() const, std::string_view what) const {
    if (!reads()) return write(value);
    expect(!present() || (in_->*has_type)(), what);
    value = present() ? in_->get<Value>() : Value();
  }

 private:
  Json* out_ = nullptr;
  const nlohmann::json* in_ = nullptr;
  std::string path_;
};

void transcribe(const JsonField& field, std::string& text) {
  field.scalar(text, &nlohmann::json::is_string, "text");
}

void transcribe(const JsonField& field, bool& flag) {
  field.scalar(flag, &nlohmann::json::is_boolean, "true or false");
}

void transcribe(const JsonField& field, uint64_t& whole) {
  field.scalar(whole, &nlohmann::json::is_number_unsigned, "a whole number");
}

void transcribe(const JsonField& field, int64_t& count) {
  field.scalar(count, &nlohmann::json::is_number_unsigned, "a whole number");
  field.expect(count >= 0 && count <= int64_t{1} << 53, "at most 2^53");
}

void text_or_null(const JsonField& field, std::string& text) {
  if (field.reads() || !text.empty()) transcribe(field, text);
}

// Returns the place in `names` of the text that was read.
size_t read_name(const JsonField& field, const Names& names) {
  std::string text;
  transcribe(field, text);
  return find_name(field.path(), text, names);
}

void transcribe(const JsonField& field, double& number) {
  if (!field.reads()) {
    return field.write(std::isfinite(number) ? Json(number) : Json(fmt::to_string(number)));
  }
  const Names special{"inf", "-inf", "nan", "-nan"};
  number = field.present() && field.value().is_number()
               ? field.value().get<double>()
               : std::stod(special[read_name(field, special)]);
}

// JSON has no Inf. No two numbers are 2^32 ULPs apart, so that stands for NaN against a number.
void ulps(const JsonField& field, double& distance) {
  if (!field.reads()) return field.write(static_cast<int64_t>(std::min(distance, 0x1p32)));
  uint64_t whole = 0;
  transcribe(field, whole);
  distance = whole >> 32 != 0 ? INFINITY : static_cast<double>(whole);
}

// Null unless it applies and is finite.
void fraction(const JsonField& field, double& share, bool applies) {
  if (field.reads() ? field.present() : applies && std::isfinite(share)) transcribe(field, share);
}

template <class Enum>
void by_name(const JsonField& field, Enum& value, Enum last) {
  if (!field.reads()) return field.write(name_of(value));
  Names names;
  for (int i = 0; i <= static_cast<int>(last); ++i) names.emplace_back(name_of(Enum(i)));
  value = static_cast<Enum>(read_name(field, names));
}

// The value to transcribe, or null if there is none.
template <class Value>
Value* value_in(const JsonField& field, std::optional<Value>& value) {
  if (field.present()) value.emplace();
  return value ? &*value : nullptr;
}

template <class Item>
void transcribe(const JsonField& field, std::vector<Item>& items) {
  field.write(Json::array());
  field.expect(!field.present() || field.value().is_array(), "a list");
  for (size_t i = 0; i < (field.present() ? field.value().size() : items.size()); ++i) {
    transcribe(field.item(i), field.reads() ? items.emplace_back() : items[i]);
  }
}

void transcribe(const JsonField& field, std::set<std::string>& texts) {
  Names all(texts.begin(), texts.end());
  transcribe(field, all);
  if (field.reads()) texts.insert(all.begin(), all.end());
}

template <class Value>
void transcribe(const JsonField& field, std::map<std::string, Value>& values) {
  field.write(Json::object());
  if (field.present()) {
    field.expect(field.value().is_object(), "an object");
    for (const auto& item : field.value().items()) values.try_emplace(item.key());
  }
  for (auto& [key, value] : values) transcribe(field[key], value);
}

void transcribe(const JsonField& field, Refused& refused) {
  transcribe(field["what"], refused.what);
  transcribe(field["reason"], refused.reason);
  transcribe(field["optional"], refused.optional);
}

void transcribe(const JsonField& field, PathRun& path) {
  transcribe(field["name"], path.name);
  transcribe(field["failed"], path.failed);
}

void transcribe(const JsonField& field, WrongElement& element) {
  transcribe(field["tensor"], element.tensor);
  transcribe(field["index"], element.index);
  transcribe(field["got"], element.got);
  transcribe(field["expected"], element.expected);
  ulps(field["ulps"], element.ulps);
  ulps(field["limit"], element.limit);
}

// Four cells to a digit, the first in its highest bit.
std::string hex_of(const std::vector<bool>& cells) {
  std::string hex((cells.size() + 3) / 4, '\0');
  for (size_t i = 0; i < cells.size(); ++i) hex[i / 4] |= cells[i] ? 8 >> i % 4 : 0;
  for (char& digit : hex) digit = kHexDigits[digit];
  return hex;
}

void transcribe(const JsonField& field, ErrorMap& map) {
  transcribe(field["tensor"], map.tensor);
  transcribe(field["shape"], map.shape);
  transcribe(field["cell_rows"], map.cell_rows);
  transcribe(field["cell_columns"], map.cell_columns);
  std::string hex = hex_of(map.wrong);
  transcribe(field["wrong"], hex);
  if (!field.reads()) return;
  double size = 1;
  for (const int64_t length : map.shape) size *= static_cast<double>(length);
  field.expect(!map.shape.empty() && size >= 1 && size <= 0x1p53 && map.cell_rows > 0 &&
                   map.cell_columns > 0,
               "the map of an output with elements");
  const int64_t rows = static_cast<int64_t>(size) / map.shape.back();
  const int64_t cells =
      ceil_div(rows, map.cell_rows) * ceil_div(map.shape.back(), map.cell_columns);
  field["wrong"].expect(std::ssize(hex) == ceil_div(cells, 4) &&
                            hex.find_first_not_of(kHexDigits) == std::string::npos,
                        "a hex digit for every four cells");
  for (int64_t i = 0; i < cells; ++i) {
    map.wrong.push_back((kHexDigits.find(hex[i / 4]) & 8 >> i % 4) != 0);
  }
}

// The first release had neither `failures` nor `for_another_gpu`.
void infer_missing_fields(Verdict& verdict) {
  for (const std::string& kind : verdict.confirmed) verdict.failures.push_back({kind});
  if (verdict.row && !verdict.notes.empty()) {
    verdict.row->for_another_gpu = verdict.notes.front().starts_with("it is for ");
  }
}

void transcribe(const JsonField& field, Verdict& verdict) {
  transcribe(field["name"], verdict.name);
  by_name(field["verdict"], verdict.status, Status::skipped);
  transcribe(field["kernel"], verdict.kernel);
  transcribe(field["arch"], verdict.arch);
  transcribe(field["shape"], verdict.shape);
  TableRow no_row;
  TableRow* own_row = value_in(field["row"], verdict.row);
  TableRow& row = own_row != nullptr ? *own_row : no_row;
  if (own_row != nullptr) {
    transcribe(field["row"]["file"], row.file);
    transcribe(field["row"]["line"], row.line);
    text_or_null(field["row"]["kernel_name"], row.kernel_name);
  }
  transcribe(field["for_another_gpu"], row.for_another_gpu);
  text_or_null(field["probe_group"], row.group);
  transcribe(field["all_probes"], row.all_probes);
  text_or_null(field["picked"], verdict.picked);
  transcribe(field["paths"], verdict.paths);
  text_or_null(field["known"], verdict.known);
  if (Method* method = value_in(field["method"], verdict.method)) {
    by_name(field["method"], *method, Method::bound);
  }
  ulps(field["max_ulp"], verdict.max_ulp);
  fraction(field["limit_used"], verdict.limit_used, verdict.method == Method::bound);
  if (double* gain = value_in(field["passing_gain"], verdict.passing_gain)) {
    fraction(field["passing_gain"], *gain, true);
  }
  transcribe(field["probes"], verdict.probes);
  transcribe(field["refused"], verdict.refused);
  by_name(field["ran_on"], verdict.ran_on, RanOn::emulated);
  text_or_null(field["schedule"], verdict.schedule);
  transcribe(field["recipes"], verdict.recipes);
  text_or_null(field["unit"], verdict.unit);
  text_or_null(field["weights"], verdict.weights);
  text_or_null(field["evidence"], verdict.evidence);
  transcribe(field["diagnosis"], verdict.diagnosis);
  transcribe(field["confirmed"], verdict.confirmed);
  std::vector<Names> failures = failures_of(verdict);
  transcribe(field["failures"], field.reads() ? verdict.failures : failures);
  text_or_null(field["where"], verdict.where);
  text_or_null(field["shrunk"], verdict.shrunk);
  transcribe(field["notes"], verdict.notes);
  transcribe(field["elements"], verdict.elements);
  transcribe(field["wrong"], verdict.wrong);
  transcribe(field["multiply_adds"], verdict.multiply_adds);
  transcribe(field["worst"], verdict.worst);
  transcribe(field["ulp_histogram"], verdict.ulp_histogram);
  transcribe(field["maps"], verdict.maps);
  text_or_null(field["repeat"], verdict.repeat);
  if (field.reads() && !field["failures"].present()) infer_missing_fields(verdict);
}

void transcribe(const JsonField& field, Shard& shard) {
  transcribe(field["index"], shard.index);
  transcribe(field["count"], shard.count);
  transcribe(field["plan"], shard.plan);
  field["index"].expect(shard.index >= 1 && shard.index <= shard.count, "from 1 to shard.count");
}

void transcribe(const JsonField& field, DimensionRange& range) {
  transcribe(field["name"], range.name);
  transcribe(field["min"], range.min);
  transcribe(field["max"], range.max);
}

void transcribe(const JsonField& field, FollowUp& used) {
  transcribe(field["what"], used.what);
  transcribe(field["cases"], used.cases);
  transcribe(field["most_cases"], used.most_cases);
  transcribe(field["elements"], used.elements);
  transcribe(field["most_elements"], used.most_elements);
  transcribe(field["left"], used.left);
}

void transcribe(const JsonField& field, PathSummary& path) {
  transcribe(field["name"], path.name);
  field["verdict"].write(name_of(path.failed > 0 ? Status::fail : Status::pass));
  transcribe(field["cases"], path.cases);
  transcribe(field["failed"], path.failed);
  transcribe(field["dimensions"], path.dimensions);
}

// These follow from the cases, so they are never read.
void write_findings(const JsonField& field, const Report& report) {
  std::vector<PathSummary> paths = summarize_paths(report);
  transcribe(field["paths"], paths);
  Json rules = Json::array();
  for (const FailureRule& rule : failure_rules(report)) {
    Names names;
    for (const size_t i : rule.cases) names.push_back(report.cases[i].name);
    rules.push_back({{"when", rule.text},
                     {"fault", rule.fault.empty() ? Json() : Json(rule.fault)},
                     {"cases", names}});
  }
  field["fails"].write(rules);
}

void transcribe(const JsonField& field, Coverage& scope) {
  if (field.reads() && !field.present()) return;
  text_or_null(field["level"], scope.level);
  transcribe(field["contract"], scope.contract);
  transcribe(field["declared"], scope.declared);
  transcribe(field["supports"], scope.supports);
  transcribe(field["dimensions"], scope.dimensions);
  transcribe(field["chosen_cases"], scope.chosen_cases);
  transcribe(field["left_out"], scope.left_out);
  transcribe(field["follow_ups"], scope.follow_ups);
}

void transcribe(const JsonField& field, SourceFile& file) {
  transcribe(field["path"], file.path);
  transcribe(field["checksum"], file.checksum);
}

void transcribe(const JsonField& field, PassesWith& passes) {
  transcribe(field["keys"], passes.keys);
  transcribe(field["cases"], passes.cases);
  transcribe(field["whole"], passes.whole);
  if (KeyCost* cost = value_in(field["cost"], passes.cost)) {
    transcribe(field["cost"]["name"], cost->name);
    transcribe(field["cost"]["error"], cost->error);
    transcribe(field["cost"]["reference_error"], cost->reference_error);
  }
}

void transcribe(const JsonField& field, Report& report) {
  uint64_t schema = kSchema;
  transcribe(field["schema"], schema);
  if (schema != kSchema) {
    throw Error(fmt::format("its schema is {}, and this release reads {}: upgrade fp8check", schema,
                            kSchema));
  }
  field["verdict"].write(name_of(report.status()));
  transcribe(field["subject"], report.subject);
  text_or_null(field["device"], report.device);
  std::string writer = version();
  transcribe(field["version"], writer);
  transcribe(field["versions"], report.versions);
  if (!writer.empty() && writer != version()) report.versions.try_emplace("fp8check", writer);
  if (Shard* shard = value_in(field["shard"], report.shard)) transcribe(field["shard"], *shard);
  transcribe(field["merged"], report.merged);
  transcribe(field["scope"], report.scope);
  field["refused"].write(count_refusals(report));
  if (!field.reads()) write_findings(field, report);
  if (PassesWith* passes = value_in(field["passes_with"], report.passes_with)) {
    transcribe(field["passes_with"], *passes);
  }
  transcribe(field["warnings"], report.warnings);
  if (uint64_t* seed = value_in(field["seed"], report.seed)) transcribe(field["seed"], *seed);
  uint64_t multiply_adds = 0;
  for (const Verdict& verdict : report.cases) multiply_adds += verdict.multiply_adds;
  field["multiply_adds"].write(multiply_adds);
  transcribe(field["cases"], report.cases);
  transcribe(field["sources"], report.sources);
}

}  // namespace

std::string Report::to_json() const {
  Json json;
  transcribe(JsonField(json), const_cast<Report&>(*this));  // writing changes no member
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

Report parse_report(std::string_view json) {
  const auto parsed = nlohmann::json::parse(json, nullptr, false);
  if (parsed.is_discarded()) throw Error("it is not JSON, or it was cut short");
  const JsonField top(&parsed, "");
  if (!parsed.is_object() || !top["schema"].present() || !top["cases"].present()) {
    throw Error("it is no report of fp8check's, which has 'schema' and 'cases'");
  }
  Report report;
  transcribe(top, report);
  return report;
}

}  // namespace fp8check
