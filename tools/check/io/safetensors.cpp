#include "io/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "io/file.h"
#include "io/text.h"
#include "numerics/format_traits.h"

namespace fp8check {
namespace {

using nlohmann::json;

constexpr int64_t kLengthBytes = 8;

// Refuses what no header holds, before any of it takes up memory.
class Inspector final : public nlohmann::json_sax<json> {
 public:
  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(int64_t /*value*/) override { return count(); }
  bool number_unsigned(uint64_t /*value*/) override { return count(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return count(); }
  bool string(std::string& /*text*/) override { return count(); }
  bool binary(binary_t& /*bytes*/) override { return count(); }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    open_.back().values = 0;
    if (open_.back().keys.insert(name).second) return true;
    throw Error(fmt::format("its header has two entries named '{}'", shortened(name, 80)));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const json::exception& /*error*/) override {
    return false;
  }

 private:
  struct Level {
    std::set<std::string> keys;
    int values = 0;  // since the last key
  };

  bool count() {
    if (open_.empty() || ++open_.back().values <= 64) return true;
    throw Error("its header has a list of over 64 items");
  }
  bool open() {
    count();
    if (open_.size() == 3) throw Error("its header is nested too deeply");
    open_.emplace_back();
    return true;
  }
  bool close() {
    open_.pop_back();
    return true;
  }

  std::vector<Level> open_;
};

json parse_header(std::string_view text) {
  Inspector inspector;
  json header = json::sax_parse(text, &inspector) ? json::parse(text) : json();
  if (!header.is_object()) throw Error("it is no safetensors file: its header is no JSON object");
  return header;
}

Shape counts(const json& entry, const char* field) {
  const auto list = entry.find(field);
  const auto is_count = [](const json& x) {
    return x.is_number_unsigned() && x.get<uint64_t>() <= INT64_MAX / 2;
  };
  if (list == entry.end() || !list->is_array() || list->size() > 8 ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    throw Error(fmt::format("its {} is no list of up to 8 counts", field));
  }
  return list->get<Shape>();
}

// Adds one tensor, and returns its range of bytes in `data`.
Shape add_tensor(Safetensors& contents, const std::string& name, const json& entry,
                 const Tensor& data) {
  Shape range = counts(entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1]) throw Error("its data_offsets are no range");
  if (range[1] > data.size()) {
    throw Error(fmt::format("the file is truncated: the tensor ends at byte {} of {} data bytes",
                            range[1], data.size()));
  }
  if (!entry.contains("dtype") || !entry["dtype"].is_string()) throw Error("it has no dtype");
  const auto type = entry["dtype"].get<std::string>();
  const auto known = std::ranges::find_if(
      all_dtypes(), [&](Dtype dtype) { return format_of(dtype).safetensors_name == type; });
  if (known == all_dtypes().end()) {
    contents.foreign[name] = type;
    return range;
  }
  const Dtype dtype = *known;
  Tensor tensor = data.view(dtype, counts(entry, "shape"), range[0]);
  if (tensor.size() * size_of(dtype) != range[1] - range[0]) {
    throw Error(fmt::format("its shape and type need {} bytes, but its data_offsets give {}",
                            tensor.size() * size_of(dtype), range[1] - range[0]));
  }
  contents.tensors[name] = tensor;
  return range;
}

Keys parse_metadata(const json& entry) {
  if (entry.is_null()) return {};
  const auto is_text = [](const json& x) { return x.is_string(); };
  if (!entry.is_object() || !std::all_of(entry.begin(), entry.end(), is_text)) {
    throw Error("its metadata must map names to strings");
  }
  return entry.get<Keys>();
}

}  // namespace

Safetensors parse_safetensors(const Tensor& file, int64_t most_header_bytes, Alignment alignment) {
  if (file.size() < kLengthBytes) {
    throw Error(fmt::format("it is truncated: {} bytes hold no safetensors header", file.size()));
  }
  if (bytes_of(file).starts_with("version https://git-lfs")) {
    throw Error("it is a Git LFS pointer: fetch the file with git lfs pull");
  }
  const uint64_t length = file.view(Dtype::int64, {1}).code(0);
  if (length > static_cast<uint64_t>(file.size() - kLengthBytes)) {
    throw Error(fmt::format(
        "it is truncated, or no safetensors file: it has {} bytes, and claims a header of {}",
        file.size(), length));
  }
  if (length > static_cast<uint64_t>(most_header_bytes)) {
    throw Error(fmt::format("its header has {} bytes; the limit is {}", length, most_header_bytes));
  }
  const json header = parse_header(bytes_of(file).substr(kLengthBytes, length));
  const int64_t start = kLengthBytes + static_cast<int64_t>(length);
  const Tensor data = file.view(Dtype::uint8, {file.size() - start}, start);

  Safetensors contents;
  std::vector<std::pair<Shape, std::string>> ranges;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") {
      contents.metadata = parse_metadata(item.value());
      continue;
    }
    try {
      ranges.emplace_back(add_tensor(contents, item.key(), item.value(), data), item.key());
    } catch (const Error& error) {
      throw Error(fmt::format("tensor '{}': {}", shortened(item.key(), 80), error.what()));
    }
  }
  std::sort(ranges.begin(), ranges.end());
  int64_t end = 0;
  for (const auto& [range, name] : ranges) {
    if (range[0] != end) {
      throw Error(fmt::format("tensor '{}' {} the one before it", shortened(name, 80),
                              range[0] < end ? "overlaps" : "leaves a gap after"));
    }
    end = range[1];
  }
  if (end != data.size())
    throw Error(fmt::format("{} bytes follow its tensors", data.size() - end));
  // Only now is it known that the copies together are no larger than the file.
  for (auto& [name, tensor] : contents.tensors) {
    if (alignment == Alignment::natural &&
        reinterpret_cast<uintptr_t>(tensor.data()) % size_of(tensor.dtype()) != 0) {
      tensor = Tensor::copy_of(tensor.dtype(), tensor.shape(), tensor.data());
    }
  }
  return contents;
}

void write_safetensors(const Safetensors& contents, const std::filesystem::path& path) {
  json header{{"__metadata__", contents.metadata}};
  std::vector<std::string_view> pieces(2);
  size_t offset = 0;
  for (const int bytes : {8, 4, 2, 1}) {  // so that every tensor is aligned
    for (const auto& [name, tensor] : contents.tensors) {
      if (size_of(tensor.dtype()) != bytes) continue;
      pieces.push_back(bytes_of(tensor));
      header[name] = {{"dtype", format_of(tensor.dtype()).safetensors_name},
                      {"shape", tensor.shape()},
                      {"data_offsets", {offset, offset + pieces.back().size()}}};
      offset += pieces.back().size();
    }
  }
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();
  pieces[0] = {reinterpret_cast<const char*>(&length), sizeof length};
  pieces[1] = text;
  write_file(path, pieces);
}

}  // namespace fp8check
