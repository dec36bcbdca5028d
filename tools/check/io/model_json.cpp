#include "io/model_json.h"

#include "fp8check/error.h"
#include "io/text.h"

namespace fp8check {

using Json = nlohmann::json;

std::string strict_json(std::string_view text) {
  constexpr int kMostDepth = 32;
  std::string strict;
  bool quoted = false;
  int depth = 0;
  while (!text.empty()) {
    size_t length = quoted && text[0] == '\\' ? 2 : 1;
    const char* quote = "";
    if (text[0] == '"') quoted = !quoted;
    if (!quoted) {
      depth += (text[0] == '{' || text[0] == '[') - (text[0] == '}' || text[0] == ']');
      if (depth > kMostDepth) throw Error("it is nested more than 32 deep");
      for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (!text.starts_with(word)) continue;
        length = word.size();
        quote = "\"";
      }
    }
    strict.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(std::min(length, text.size()));
  }
  return strict;
}

Json parse_model_json(std::string_view text) {
  try {
    Json whole = Json::parse(strict_json(text));
    if (!whole.is_object()) throw Error("it must be a JSON object");
    return whole;
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    throw Error("it is not JSON:" + shortened(what.substr(what.find(']') + 1), 200));
  }
}

const Json& member(const Json& object, const std::string& key) {
  static const Json kNull;
  return object.is_object() && object.contains(key) ? object.at(key) : kNull;
}

std::string language_model_key(const Json& config) {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    if (member(config, key).is_object()) return key;
  }
  return "";
}

const Json& quantization_in(const Json& config) {
  // compressed-tensors once wrote the second, and MLX writes the third.
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    for (const Json* holder : {&config, &member(config, language_model_key(config))}) {
      if (const Json& found = member(*holder, key); !found.empty()) return found;
    }
  }
  static const Json kNull;
  return kNull;
}

}  // namespace fp8check
