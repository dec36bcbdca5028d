#include "io/model_files.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "io/text.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

using Json = nlohmann::json;

constexpr const char* kIndex = "model.safetensors.index.json";

bool is_length(const Json& value) {
  return value.is_number_unsigned() && value > 0 && value <= INT32_MAX;
}

void add_block(std::vector<Shape>& blocks, const Json& stated) {
  if (stated.is_array() && stated.size() == 2 && is_length(stated[0]) && is_length(stated[1])) {
    blocks.push_back(stated.get<Shape>());
  }
}

// A Hugging Face cache has a model in hub/models--OWNER--NAME/snapshots/COMMIT, and refs/main names
// the commit. Any other folder is the model's own.
fs::path model_folder(const fs::path& folder) {
  if (fs::exists(folder / kIndex) || !safetensors_in(folder).empty()) return folder;
  if (const fs::path ref = folder / "refs" / "main"; fs::is_regular_file(ref)) {
    std::string commit(bytes_of(map_file(ref)));
    commit.erase(commit.find_last_not_of(" \r\n") + 1);
    fs::path snapshot = folder / "snapshots" / commit;
    if (stays_within(commit) && fs::is_directory(snapshot)) return snapshot;
  }
  const bool snapshots = fs::canonical(folder).filename() == "snapshots";
  std::set<std::string> inner;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (entry.is_directory() && !entry.is_symlink() &&
        (snapshots || name == "snapshots" || name == "hub" || name.starts_with("models--"))) {
      inner.insert(name);
    }
  }
  if (inner.size() > 1) {
    throw Error(fmt::format("{} holds {}; name the folder of one: {}", folder.string(),
                            counted(inner.size(), snapshots ? "snapshot" : "model"),
                            shortened(fmt::to_string(fmt::join(inner, ", ")), 400)));
  }
  return inner.empty() ? folder : model_folder(folder / *inner.begin());
}

std::vector<fs::path> shards_of(const fs::path& index) {
  std::vector<fs::path> shards;
  for (const std::string& name : parse_file(index, shards_in_index)) {
    shards.push_back(index.parent_path() / name);
    if (fs::exists(shards.back())) continue;
    throw Error(fmt::format(
        "{} names the shard {}, which is missing; to use one shard alone, name its file",
        index.string(), shortened(name, 80)));
  }
  return shards;
}

}  // namespace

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

ModelFiles find_model_files(const fs::path& path) try {
  const bool is_folder = fs::is_directory(path);
  const fs::path folder = is_folder                ? model_folder(path)
                          : path.has_parent_path() ? path.parent_path()
                                                   : ".";
  const bool is_index = !is_folder && path.string().ends_with(".index.json");
  const fs::path index = is_index ? path : folder / kIndex;
  ModelFiles files{{path}, is_folder || (path.extension() == ".json" && fs::exists(path)), {}};
  // With an index, a folder's other files are no part of the model.
  if (files.whole) files.shards = fs::exists(index) ? shards_of(index) : safetensors_in(folder);
  if (files.shards.empty()) throw Error(folder.string() + " holds no .safetensors file");
  if (const fs::path config = folder / "config.json"; fs::exists(config)) {
    files.blocks = parse_file(config, blocks_in_config);
  }
  return files;
} catch (const fs::filesystem_error& error) {
  throw Error(fmt::format("cannot read {}: {}", error.path1().string(), error.code().message()));
}

Names shards_in_index(std::string_view json) {
  const Json index = parse_model_json(json);
  const Json& map = member(index, "weight_map");
  if (!map.is_object() || map.empty()) throw Error("it is no JSON object with a weight_map");
  std::set<std::string> shards;
  for (const Json& shard : map) {
    if (!shard.is_string()) throw Error("its weight_map must map tensors to files");
    shards.insert(shard.get<std::string>());
  }
  for (const std::string& shard : shards) {
    if (!stays_within(shard))
      throw Error("'" + shortened(shard, 80) + "' is no file of its folder");
  }
  return {shards.begin(), shards.end()};
}

std::vector<Shape> blocks_in_config(std::string_view json) {
  const Json config = parse_model_json(json);
  const Json& scheme = quantization_in(config);
  std::vector<Shape> blocks;
  add_block(blocks, member(scheme, "weight_block_size"));
  for (const Json& group : member(scheme, "config_groups")) {
    const Json& weights = member(group, "weights");
    add_block(blocks, member(weights, "block_structure"));
    if (const Json& size = member(weights, "group_size"); is_length(size)) {
      blocks.push_back({1, size.get<int64_t>()});
    }
  }
  return blocks;
}

std::string list_of_modules(const Names& modules) {
  constexpr size_t kMost = 12;
  std::set<std::string> kinds;
  for (const std::string& module : modules) {
    std::string kind;
    bool number = false;
    for (const char letter : module) {
      const bool continues = number;
      number = letter >= '0' && letter <= '9' && (number || kind.ends_with('.'));
      if (!number || !continues) kind += number ? 'N' : letter;
    }
    kinds.insert(shortened(kind, 120));
  }
  const auto end = std::next(kinds.begin(), static_cast<ptrdiff_t>(std::min(kinds.size(), kMost)));
  return fmt::format("{}{}", fmt::join(kinds.begin(), end, ", "),
                     end == kinds.end() ? "" : fmt::format(" and {} more", kinds.size() - kMost));
}

}  // namespace fp8check
