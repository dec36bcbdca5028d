// The manual's tables of keys and tensors, against the operations' own declarations.
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <set>
#include <sstream>

#include "core/contract.h"
#include "support/paths.h"
#include "tools/subjects.h"

namespace fp8check::testing::manual_tables_test {
namespace {

using Kernels = std::vector<const Operation*>;
using NameSet = std::set<std::string>;

constexpr const char* kArch = "sm_90";
const Names kPages{"gemm.md", "quantizers.md", "layer.md", "attention.md"};

std::string page_named(const std::string& name) { return read_text(source_dir() / "docs" / name); }

bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
  return text;
}

// What lies between each `open` and the next `close`, but for the text of links.
Names enclosed(const std::string& text, char open, char close) {
  Names parts;
  for (size_t start = 0; (start = text.find(open, start)) != std::string::npos;) {
    const size_t end = text.find(close, start + 1);
    if (end == std::string::npos) break;
    if (text[end + 1] != '(') parts.push_back(text.substr(start + 1, end - start - 1));
    start = end + 1;
  }
  return parts;
}

// A row of a table, for one of the names in its first cell.
struct Row {
  std::string name, cell;  // the second cell
  Kernels kernels;         // of its section
};

struct Page {
  Kernels kernels;
  std::vector<Row> keys, tensors;
};

Kernels kernels_in(const std::string& heading) {
  Kernels kernels = all_operations();
  std::erase_if(kernels, [&](const auto* one) { return !has(heading, '`' + one->name() + '`'); });
  return kernels;
}

Page parse_page(const std::string& text) {
  Page page;
  Kernels section;
  std::vector<Row>* table = nullptr;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("##")) {
      const Kernels named = kernels_in(line);
      if (line.starts_with("## ") || !named.empty()) section = named;
      page.kernels.insert(page.kernels.end(), named.begin(), named.end());
    }
    if (!line.starts_with('|')) table = nullptr;
    if (line.starts_with("| Key | Values |")) table = &page.keys;
    if (line.starts_with("| Tensor | Shape |")) table = &page.tensors;
    if (table == nullptr || !line.starts_with("| `")) continue;
    const size_t second = line.find(" | ") + 3;
    for (const std::string& name : enclosed(line.substr(0, second), '`', '`')) {
      table->push_back({name, line.substr(second, line.find(" |", second) - second), section});
    }
  }
  // A section that names no kernel is about all of the page's.
  for (auto* rows : {&page.keys, &page.tensors}) {
    for (Row& row : *rows) {
      if (row.kernels.empty()) row.kernels = page.kernels;
    }
  }
  return page;
}

bool describes(const Row& row, const Operation& kernel, const Key& key) {
  const std::string words = lower_case(row.cell);
  const Names values = enclosed(row.cell, '`', '`');
  if (values.empty()) {
    if (words == "a dtype") return key.name.ends_with("_dtype");
    return words == "a number" ? key.or_number : has(words, "as for") || has(words, "recipe");
  }
  const auto starts_with_default = [&](const char* arch) {
    const Keys usual = contract_of(request_for(kernel.name(), arch)).keys;
    return !usual.contains(key.name) || usual.at(key.name) == values.front();
  };
  return NameSet(values.begin(), values.end()) == NameSet(key.choices.begin(), key.choices.end()) &&
         has(words, "a number") == key.or_number &&
         (starts_with_default(kArch) || starts_with_default("cpu"));
}

void check_keys(const Page& page, Names& errors) {
  for (const Row& row : page.keys) {
    const bool fits = std::ranges::any_of(row.kernels, [&](const Operation* kernel) {
      return std::ranges::any_of(kernel->keys(find_arch(kArch)), [&](const Key& key) {
        return key.name == row.name && describes(row, *kernel, key);
      });
    });
    if (!fits) errors.push_back(fmt::format("no kernel has the key {}: {}", row.name, row.cell));
  }
  for (const Operation* kernel : page.kernels) {
    for (const Key& key : kernel->keys(find_arch(kArch))) {
      for (const std::string& value : key.choices) {
        const bool is_listed = std::ranges::any_of(page.keys, [&](const Row& row) {
          return row.name == key.name && (!has(row.cell, "`") || has(row.cell, '`' + value + '`'));
        });
        if (!is_listed)
          errors.push_back(fmt::format("{} lacks {}={}", kernel->name(), key.name, value));
      }
    }
  }
}

// The signature under the default contract, and then under each single change to it.
std::vector<Signature> signatures_of(const Operation& kernel) {
  std::vector<Signature> signatures{kernel.signature()};
  for (const Key& key : kernel.keys(find_arch(kArch))) {
    for (const std::string& value : key.choices) {
      try {
        signatures.push_back(kernel.signature_for(
            contract_of(request_for(kernel.name(), kArch, {}, {{key.name, value}}))));
      } catch (const Error&) {
        continue;  // it needs other keys beside it
      }
    }
  }
  return signatures;
}

// By tensor, the default first. The manual writes "heads" for either count in a scale's shape.
std::map<std::string, Names> shapes_of(const Operation& kernel) {
  std::map<std::string, Names> shapes;
  for (const Signature& signature : signatures_of(kernel)) {
    for (const TensorDeclaration& tensor : signature.tensors) {
      const std::string shape = spelled(tensor.axes, signature.dimensions);
      Names& own = shapes[tensor.name];
      if (shape == "[B,Hq]" || shape == "[B,Hkv]") {
        own.insert(own.end(), {"[B,heads]", "[1,heads]", "[B]", "[1]"});
      } else {
        own.push_back(shape);
      }
      // A store's tokens may also be one list.
      if (shape.starts_with("[B,S,") || shape == "[B,S]") own.push_back("[T" + shape.substr(4));
    }
  }
  return shapes;
}

Names shapes_in(const Row& row) {
  Names shapes =
      enclosed(replaced(replaced(replaced(row.cell, "⌈", ""), "⌉", ""), "…", "..."), '[', ']');
  for (std::string& shape : shapes) shape = fmt::format("[{}]", shape);
  return shapes;
}

void check_tensors(const Page& page, Names& errors) {
  std::map<const Operation*, std::map<std::string, Names>> declared;
  for (const Operation* kernel : page.kernels) {
    declared[kernel] = shapes_of(*kernel);
    for (const auto& entry : declared[kernel]) {
      if (std::ranges::count(page.tensors, entry.first, &Row::name) > 0) continue;
      errors.push_back(fmt::format("{} lacks the tensor {}", kernel->name(), entry.first));
    }
  }
  for (const Row& row : page.tensors) {
    const Names listed = shapes_in(row);
    NameSet possible;
    for (const Operation* kernel : row.kernels) {
      const auto own = declared[kernel].find(row.name);
      if (own == declared[kernel].end()) continue;
      possible.insert(own->second.begin(), own->second.end());
      const auto is_default = [&](const std::string& shape) {
        return replaced(shape, "...,", "") == replaced(own->second.front(), "...,", "");
      };
      if (listed.empty() || std::ranges::any_of(listed, is_default)) continue;
      errors.push_back(fmt::format("{}'s {} is {}", kernel->name(), row.name, own->second.front()));
    }
    if (possible.empty()) errors.push_back("no kernel has the tensor " + row.name);
    for (const std::string& shape : listed) {
      if (!possible.contains(shape))
        errors.push_back(fmt::format("{} is never {}", row.name, shape));
    }
  }
}

Names errors_in(const std::string& text) {
  const Page page = parse_page(text);
  Names errors;
  check_keys(page, errors);
  check_tensors(page, errors);
  return errors;
}

TEST(ManualTables, ListEveryKernelsKeysAndTensorsAndNoOthers) {
  Kernels described;
  for (const std::string& name : kPages) {
    EXPECT_THAT(errors_in(page_named(name)), ::testing::IsEmpty()) << name;
    std::ranges::copy(parse_page(page_named(name)).kernels, std::back_inserter(described));
  }
  EXPECT_THAT(described, ::testing::UnorderedElementsAreArray(all_operations()));
}

TEST(ManualTables, AWrongOneIsNoticed) {
  const std::string page = page_named("gemm.md");
  const Names right = errors_in(page);
  for (const auto& [from, to] : std::vector<std::pair<const char*, const char*>>{
           {"| `accumulate` |", "| `accumulation` |"},
           {"`promoted`, `fast`", "`promoted`"},
           {"`promoted`, `fast`", "`fast`, `promoted`"},
           {"`promoted`, `fast`", "`promoted`, `fast`, `slow`"},
           {"`any`, or a number", "`any`"},
           {"| `bias` | [N]", "| `offset` | [N]"},
           {"| `b` | [N,K]", "| `b` | [K,N]"},
           {"| `b` | [N,K]", "| `b` | [N,K] or [K,N]"},
           {"[M,K/32]", "[M,K/128]"}}) {
    EXPECT_NE(errors_in(replaced(page, from, to)), right) << to;
  }
}

}  // namespace
}  // namespace fp8check::testing::manual_tables_test
