#include "identify/profile_json.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "identify/parameters.h"
#include "io/checksum.h"
#include "io/file.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;
constexpr size_t kMostBytes = 1 << 16;
constexpr int kMostDepth = 8;

const Names& origins() {
  static const Names by_ran_on{"external", "device", "emulated"};
  return by_ran_on;
}

Json written(const Parameter& parameter, size_t index) {
  return index < parameter.words.size() ? Json(parameter.words[index])
                                        : Json(parameter.values[index]);
}

Json json_of(const ParametricUnit& unit) {
  Json json;
  for (const Parameter& parameter : parameters()) {
    const auto value = std::ranges::find(parameter.values, parameter.get(unit));
    json[parameter.name] = written(parameter, value - parameter.values.begin());
  }
  json["nan"] = fmt::format("{:08X}", unit.nan);
  json["invalid_nan"] = fmt::format("{:08X}", unit.invalid_nan);
  return json;
}

std::string text_of(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace);
}

Json json_of(const Profile& profile) {
  Json json{{"profile_version", kVersion},
            {"arch", profile.arch.name},
            {"ran_on", origins().at(static_cast<size_t>(profile.ran_on))},
            {"source", profile.source},
            {"units", Json::array()}};
  for (const ProbedUnit& unit : profile.units) {
    Json forms = Json::array();
    for (const Form& form : unit.forms) {
      forms.push_back({{"a", name_of(form.a)}, {"b", name_of(form.b)}, {"scaled", form.scaled}});
    }
    json["units"].push_back({{"name", unit.name},
                             {"forms", forms},
                             {"confirmed_on", unit.confirmed_on},
                             {"arithmetic", json_of(unit.arithmetic)}});
  }
  json["checksum"] = fmt::format("{:016x}", checksum(text_of(json)));
  return json;
}

uint32_t nan_in(const Json& json, const char* name) {
  const std::string text = json.at(name);
  uint32_t code = 0;
  std::from_chars(text.data(), text.data() + text.size(), code, 16);
  if (!std::isnan(decode(Dtype::f32, code))) throw Error(fmt::format("'{}' is no NaN", name));
  return code;
}

ParametricUnit arithmetic_in(const Json& json) {
  ParametricUnit unit;
  for (const Parameter& parameter : parameters()) {
    const Json& given = json.at(parameter.name);
    size_t index = 0;
    while (index < parameter.values.size() && written(parameter, index) != given) ++index;
    if (index == parameter.values.size()) {
      throw Error(fmt::format("'{}' cannot be {:.40}", parameter.name, text_of(given)));
    }
    parameter.set(unit, parameter.values[index]);
  }
  if (!is_consistent(unit)) throw Error("'length' and the two masks contradict each other");
  unit.nan = nan_in(json, "nan");
  unit.invalid_nan = nan_in(json, "invalid_nan");
  return unit;
}

ProbedUnit unit_in(const Json& json, const Arch& arch) {
  if (!json.at("confirmed_on").is_number_unsigned()) throw Error("'confirmed_on' is no count");
  ProbedUnit unit{
      json.at("name"), {}, json.at("confirmed_on"), arithmetic_in(json.at("arithmetic"))};
  for (const Json& entry : json.at("forms")) {
    const Form form{parse_dtype(entry.at("a").get<std::string>()),
                    parse_dtype(entry.at("b").get<std::string>()), entry.at("scaled")};
    unit.forms.push_back(form);
    if (is_integer(form.a) || is_fp8(form.a) != is_fp8(unit.forms.front().a) ||
        std::ranges::count(names_in(units_for(arch, form.a, form.b)), unit.name) == 0) {
      throw Error(fmt::format("{} has no matrix instruction '{:.40}' for {}", arch.name, unit.name,
                              describe(form)));
    }
  }
  if (unit.forms.empty()) throw Error("an instruction has no operand types");
  return unit;
}

Profile profile_in(const Json& json) {
  const Arch& arch = find_arch(json.at("arch").get<std::string>());
  const size_t ran_on = find_name("ran_on", json.at("ran_on").get<std::string>(), origins());
  const std::string source = json.at("source");
  std::vector<ProbedUnit> units;
  for (const Json& unit : json.at("units")) units.push_back(unit_in(unit, arch));
  Profile profile(arch.name, static_cast<RanOn>(ran_on), source, units);
  if (profile.units.empty()) throw Error("it holds no matrix instruction");
  if (nlohmann::json(json) != nlohmann::json(json_of(profile))) {
    throw Error("it has changed since `fp8check probe` wrote it, and fails its checksum");
  }
  return profile;
}

}  // namespace

std::string to_json(const Profile& profile) { return text_of(json_of(profile)) + '\n'; }

Profile parse_profile(std::string_view text) {
  if (text.size() > kMostBytes) throw Error("it is too large to be a profile");
  const auto shallow = [](int depth, Json::parse_event_t, const Json&) {
    return depth <= kMostDepth ? true : throw Error("it is nested too deeply to be a profile");
  };
  const Json json = Json::parse(text, shallow, false);
  if (json.is_discarded()) throw Error("the profile is damaged: it is not valid JSON");
  if (!json.contains("profile_version"))
    throw Error("it is no profile: it has no 'profile_version'");
  if (json.at("profile_version") != kVersion) {
    throw Error(fmt::format("its profile_version is {:.20}, and this release reads {}",
                            text_of(json.at("profile_version")), kVersion));
  }
  try {
    return profile_in(json);
  } catch (const std::exception& error) {
    const std::string_view why = error.what();  // the JSON library's start with "[its code] "
    throw Error(fmt::format("the profile is damaged: {}",
                            why.starts_with('[') ? why.substr(why.find(' ') + 1) : why));
  }
}

std::shared_ptr<const Profile> load_profile(const std::filesystem::path& file) {
  return std::make_shared<const Profile>(parse_file(file, parse_profile));
}

}  // namespace fp8check
