#include "units/arch_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <optional>
#include <sstream>

#include "fp8check/error.h"
#include "units/arch.h"

namespace fp8check {
namespace {

constexpr std::string_view kDigits = "0123456789";

// In lower case, without what parts them.
Names words_in_name(std::string_view name) {
  std::string text = lower_case(name);
  std::ranges::replace_if(
      text, [](unsigned char letter) { return std::isalnum(letter) == 0; }, ' ');
  std::istringstream stream(text);
  Names words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

// Each arch's families and products, without their spaces. A name may be in several rows.
const std::vector<std::pair<std::string, Names>>& names_by_arch() {
  static const std::vector<std::pair<std::string, Names>> rows{
      {"sm_70", words_in_name("volta v100")},
      {"sm_75", words_in_name("turing t4")},
      {"sm_80", words_in_name("ampere a30 a100 a800")},
      {"sm_86", words_in_name("ampere a2 a10 a10g a16 a40 rtx3050 rtx3060 rtx3070 rtx3080 rtx3090 "
                              "rtxa2000 rtxa4000 rtxa4500 rtxa5000 rtxa6000")},
      {"sm_87", words_in_name("ampere orin")},
      {"sm_89", words_in_name("ada lovelace l2 l4 l20 l20y l40 l40s rtx4050 rtx4060 rtx4070 "
                              "rtx4080 rtx4090 rtx4090d")},
      {"sm_90", words_in_name("hopper h100 h200 h800 h20 gh200 l20y")},
      {"sm_100", words_in_name("blackwell b100 b200 gb200")},
      {"sm_103", words_in_name("blackwell blackwellultra b300 gb300")},
      {"sm_110", words_in_name("blackwell thor")},
      {"sm_120", words_in_name("blackwell rtx5050 rtx5060 rtx5070 rtx5080 rtx5090 rtx5090d "
                               "rtxpro2000 rtxpro4000 rtxpro4500 rtxpro5000 rtxpro6000")},
      {"sm_121", words_in_name("blackwell gb10 dgxspark")},
      {"gfx908", words_in_name("cdna1 mi100")},
      {"gfx90a", words_in_name("cdna2 mi200 mi210 mi250 mi250x")},
      {"gfx942", words_in_name("cdna3 mi300 mi300a mi300x mi308x mi325 mi325x radeongraphics")},
      {"gfx950", words_in_name("cdna4 mi350 mi350p mi350x mi355 mi355x radeongraphics")},
      {"gfx1100", words_in_name("rdna3 rx7900 rx7900xt rx7900xtx w7800 w7900 radeongraphics")},
      {"gfx1101", words_in_name("rdna3 rx7700 rx7700xt rx7800 rx7800xt w7700")},
      {"gfx1102", words_in_name("rdna3 rx7600 rx7600xt")},
      {"gfx1151", words_in_name("strixhalo 8050s 8060s radeongraphics")},
      {"gfx1200", words_in_name("rdna4 rx9060 rx9060xt")},
      {"gfx1201", words_in_name("rdna4 r9700 rx9070 rx9070xt radeongraphics")},
      {"gfx1250", words_in_name("mi450 mi455 mi455x")}};
  return rows;
}

Names archs_with_name(const std::string& name) {
  Names archs;
  for (const auto& [arch, names] : names_by_arch()) {
    if (std::ranges::count(names, name) > 0) archs.push_back(arch);
  }
  return archs;
}

// Those that fit every known name among the words: "RTX PRO 6000 Blackwell" has two.
Names archs_of_product(std::string_view product) {
  constexpr size_t kMostWords = 3;  // in one name
  const Names words = words_in_name(product);
  std::optional<Names> fitting;
  for (size_t first = 0; first < words.size(); ++first) {
    std::string name;
    for (size_t last = first; last < std::min(first + kMostWords, words.size()); ++last) {
      name += words[last];
      const Names archs = archs_with_name(name);
      if (archs.empty()) continue;
      if (!fitting) fitting = archs;
      std::erase_if(*fitting, [&](const auto& x) { return std::ranges::count(archs, x) == 0; });
    }
  }
  return fitting.value_or(Names());
}

// From sm_90, sm90, sm_90a, sm_100f, compute_90, 9.0 or 12.0+PTX. Empty for anything else.
std::string nvidia_arch_in(std::string text) {
  if (text.ends_with("+ptx")) text.resize(text.size() - 4);
  if (text.ends_with('a') || text.ends_with('f')) text.pop_back();
  if (text.size() > 2 && text[text.size() - 2] == '.') text = "sm" + text.erase(text.size() - 2, 1);
  for (const std::string_view prefix : {"sm_", "sm", "compute_"}) {
    if (!text.starts_with(prefix)) continue;
    const std::string number = text.substr(prefix.size());
    const bool is_capability =
        (number.size() == 2 && number[0] >= '5') || (number.size() == 3 && number[0] != '0');
    if (is_capability && number.find_first_not_of(kDigits) == std::string::npos) {
      return "sm_" + number;
    }
  }
  return "";
}

// A major version, a minor one, and a stepping in hexadecimal.
bool is_amd_arch(std::string_view text) {
  if (!text.starts_with("gfx")) return false;
  const std::string_view number = text.substr(3);
  if (!(number.size() == 3 && number[0] >= '6') && !(number.size() == 4 && number[0] != '0')) {
    return false;
  }
  // The gfx90x series is complete, so gfx905 can only be a slip for gfx950.
  const std::string_view steppings = number.starts_with("90") ? "024689ac" : "0123456789abcdef";
  return number.find_first_not_of(kDigits) >= number.size() - 1 &&
         steppings.find(number.back()) != std::string_view::npos;
}

}  // namespace

Names archs_named(std::string_view name) {
  constexpr size_t kLongest = 256;
  name = name.substr(0, std::min(name.find(':'), kLongest));
  std::string text = lower_case(name);
  std::erase(text, ' ');
  // torch on ROCm gives these as capabilities, and no NVIDIA GPU has them.
  if (text == "9.4" || text == "9.5") return {text == "9.4" ? "gfx942" : "gfx950"};
  if (text == "cpu" || is_amd_arch(text)) return {text};
  const std::string nvidia = nvidia_arch_in(text);
  return nvidia.empty() ? archs_of_product(name) : Names{nvidia};
}

std::string arch_named(std::string_view name) {
  const Names archs = archs_named(name);
  if (archs.size() == 1) return archs.front();
  if (!archs.empty()) {
    throw Error(fmt::format("'{:.80}' may be any of several archs: name one of {}", name,
                            fmt::join(archs, ", ")));
  }
  // A product's number that is one digit off is another product, so none is given as a hint.
  Names hints = names_in(all_archs());
  for (const auto& [arch, names] : names_by_arch()) {
    hints.push_back(arch);
    std::ranges::copy_if(names, std::back_inserter(hints), [](const std::string& other) {
      return other.find_first_of(kDigits) == std::string::npos;
    });
  }
  throw Error(
      fmt::format("unknown arch '{:.80}'{} (valid: {}; any other sm_NN, sm_NNN, gfxNNN or gfxNNNN, "
                  "which has no "
                  "model; or a GPU's name, such as H100)",
                  name, hint_for(name, hints), fmt::join(names_in(all_archs()), ", ")));
}

Names products_of_arch(const std::string& arch) {
  Names own;
  for (const auto& [holder, names] : names_by_arch()) {
    if (holder != arch) continue;
    std::ranges::copy_if(names, std::back_inserter(own),
                         [](const std::string& name) { return archs_with_name(name).size() == 1; });
  }
  return own;
}

bool is_listed_arch(std::string_view arch) {
  return std::ranges::count(all_archs(), arch, &Arch::name) > 0;
}

}  // namespace fp8check
