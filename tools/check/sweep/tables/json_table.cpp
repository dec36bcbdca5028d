#include "sweep/tables/json_table.h"

#include <fmt/format.h>

#include "io/model_json.h"

namespace fp8check::tables {
namespace {

using Json = nlohmann::json;

constexpr size_t kMostEntries = 4096;

// The parser tells no positions, so each key is looked for after the one before it.
void find_lines(const Source& source, std::vector<JsonMember>& entries) {
  size_t at = 0;
  int64_t line = 1;
  for (JsonMember& entry : entries) {
    const size_t found = source.text.find('"' + entry.key + '"', at);
    for (; found != std::string_view::npos && at <= found; ++at) {
      line += line_end_at(source.text, at) == 1 ? 1 : 0;
    }
    entry.line = line;
  }
}

Json parse(const Source& source, const Json::parser_callback_t& callback = nullptr) {
  try {
    return Json::parse(source.text, callback);
  } catch (const Json::exception& error) {
    const auto* located = dynamic_cast<const Json::parse_error*>(&error);
    const std::string_view what = error.what();
    source.refuse(source.line_at(located != nullptr ? located->byte - 1 : 0),
                  fmt::format("it is not JSON:{:.200}", what.substr(what.find(':') + 1)));
  }
}

std::vector<JsonMember> entries_of(const Source& source) {
  std::vector<JsonMember> entries;
  parse(source, [&](int depth, Json::parse_event_t event, const Json& parsed) {
    using enum Json::parse_event_t;
    if (entries.size() > kMostEntries) source.refuse(1, "it has more keys than any table");
    if (depth == 1 && event == key) {
      entries.push_back({parsed.get<std::string>(), 1, {}});
    } else if (depth == 1 && !entries.empty() && event != object_start && event != array_start) {
      entries.back().value = parsed;
    }
    return true;
  });
  find_lines(source, entries);
  return entries;
}

}  // namespace

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

TuningTable read_json_table(const Source& saved) {
  std::string text;
  try {
    text = strict_json(saved.text);
  } catch (const Error& error) {
    saved.refuse(1, error.what());
  }
  const Source source{text, saved.file, saved.settings};
  const Json whole = parse(source);
  if (!whole.is_object()) source.refuse(1, "it must be a JSON object");
  if (whole.contains("hidden_size") || whole.contains("model_type") ||
      !language_model_key(whole).empty()) {
    return read_model_config(source, whole);
  }
  if (whole.contains("quantization") || whole.contains("weight_map")) {
    source.refuse(1, "it gives no layer's shape: name the model's config.json, which is beside it");
  }
  const std::vector<JsonMember> entries = entries_of(source);
  const bool vllm = source.stem().find("device_name=") != std::string::npos;
  return vllm ? read_vllm_configs(source, entries) : read_triton_configs(source, entries);
}

}  // namespace fp8check::tables
