// Joining reports.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <set>
#include <tuple>

#include "io/checksum.h"
#include "io/file.h"
#include "io/sources.h"
#include "report/coverage.h"
#include "report/files.h"
#include "sweep/plan.h"

namespace fp8check {
namespace {

struct ReportPart {
  std::string source;
  Report report;
};

// A sweep that was cut short has a case that says so.
bool has_only_rows(const Report& report) {
  return std::ranges::all_of(report.cases, [](const Verdict& one) { return one.row.has_value(); });
}

// Throws Error unless the parts are all the shards of one sweep, each whole and each once.
void check_shards(const std::vector<ReportPart>& parts, const ReportPart& first,
                  const Shard& common) {
  std::map<int64_t, std::string> sources;
  size_t cases = 0;
  for (const auto& [source, report] : parts) {
    if (!report.shard) {
      throw Error(fmt::format("{} is a shard, but {} is not{}", first.source, source,
                              report.cases.empty() ? ": that run judged nothing" : ""));
    }
    const Shard& shard = *report.shard;
    if (!has_only_rows(report)) {
      throw Error(fmt::format("{} did not finish ({}): run shard {}/{} again", source,
                              fmt::join(report.cases.back().notes, "; "), shard.index,
                              shard.count));
    }
    if (shard.count != common.count || shard.plan != common.plan ||
        report.seed != first.report.seed ||
        report.sources.empty() != first.report.sources.empty()) {
      throw Error(fmt::format(
          "{} and {} are shards of different sweeps: their number, tables, arch, kernel, options "
          "and release must be the same",
          first.source, source));
    }
    if (const auto [other, fresh] = sources.try_emplace(shard.index, source); !fresh) {
      throw Error(fmt::format("{} and {} are both shard {}/{}", other->second, source, shard.index,
                              shard.count));
    }
    cases += report.cases.size();
  }
  Names absent;
  for (int64_t index = 1; index <= common.count && absent.size() < 16; ++index) {
    if (!sources.contains(index)) absent.push_back(fmt::format("{}/{}", index, common.count));
  }
  if (!absent.empty()) throw Error(fmt::format("missing shard {}", fmt::join(absent, ", ")));
  // A plan starts with its number of cases and a colon, if it gives that number.
  size_t planned = 0;
  const std::string& plan = common.plan;
  const auto [end, error] = std::from_chars(plan.data(), plan.data() + plan.size(), planned);
  if (error == std::errc() && *end == ':' && planned != cases) {
    throw Error(fmt::format("the shards hold {} cases, but the sweep has {}", cases, planned));
  }
}

// A report names one subject, and says in one line where it ran.
void check_subjects(const std::vector<ReportPart>& parts) {
  std::map<std::string, std::string> sources;
  for (const auto& [source, report] : parts) {
    const auto judged = std::ranges::find_if(
        report.cases, [](const Verdict& one) { return one.method.has_value(); });
    if (judged == report.cases.end()) continue;
    sources.try_emplace(report.subject + (judged->ran_on == RanOn::emulated ? ", emulated" : ""),
                        source);
  }
  if (sources.size() <= 1) return;
  const auto& [one, other] = std::tie(*sources.begin(), *sources.rbegin());
  throw Error(fmt::format("{} tested {}, but {} tested {}", one.second, one.first, other.second,
                          other.first));
}

// A file or library that two reports both name must be the same in both. Drivers differ between
// the machines of a cluster, and shards of different releases have different plans.
void check_one_build(const std::vector<ReportPart>& parts) {
  std::map<std::string, std::pair<std::string, std::string>> first;  // the report, and its value
  const auto expect_same = [&](const std::string& source, const std::string& what,
                               const std::string& value) {
    const auto& [other, known] = first.try_emplace(what, source, value).first->second;
    if (known == value) return;
    throw Error(fmt::format(
        "{} and {} tested different builds, since {} is {} in one and {} in the other: run them "
        "all again on one build",
        other, source, what, known, value));
  };
  for (const auto& [source, report] : parts) {
    for (const auto& [name, file] : report.sources) {
      expect_same(source, "the checksum of " + name, file.checksum);
    }
    for (const auto& [name, number] : report.versions) {
      if (!name.ends_with("driver") && name != "fp8check") expect_same(source, name, number);
    }
  }
}

// A shard that never started leaves its last report as it was.
void check_fresh(const std::vector<ReportPart>& parts) {
  std::set<std::string> seen;
  for (const auto& [source, report] : parts) {
    for (const auto& [name, file] : report.sources) {
      if (!seen.insert(file.path).second || !has_changed(file)) continue;
      throw Error(
          fmt::format("{} is stale, since {} has changed: run it again", source, file.path));
    }
  }
}

// Cases of the same name are the same, unless the arch, the GPU, the seed, the contract or the
// command's input files differ.
void check_distinct(const std::vector<ReportPart>& parts) {
  std::map<std::string, const ReportPart*> first;
  for (const ReportPart& part : parts) {
    const Report& report = part.report;
    Names inputs;
    for (const auto& entry : report.sources) {
      if (is_input(entry.first)) inputs.push_back(entry.first);
    }
    // A report of the first release states no contract, so only its twin is known to repeat it.
    const uint64_t run =
        checksum(report.scope.contract.empty()
                     ? report.to_json()
                     : fmt::format("{} {} {} {}", inputs, report.device, report.seed.value_or(0),
                                   report.scope.contract));
    for (const Verdict& verdict : report.cases) {
      if (!verdict.method) continue;
      const std::string key = fmt::format("{} {} {}", run, verdict.arch, verdict.name);
      const ReportPart* other = first.try_emplace(key, &part).first->second;
      if (other == &part) continue;
      throw Error(fmt::format("{} and {} both hold the case {}: give each result once",
                              other->source, part.source, verdict.name));
    }
  }
}

// The distinct values, in one text.
std::string listed(std::set<std::string> values) {
  values.erase("");
  return fmt::to_string(fmt::join(values, ", "));
}

// Only if every part that failed names the same keys. It has the greatest of their costs.
std::optional<PassesWith> common_passing_keys(const std::vector<ReportPart>& parts) {
  std::optional<PassesWith> common;
  for (const auto& [source, report] : parts) {
    if (report.status() != Status::fail) continue;
    const std::optional<PassesWith>& own = report.passes_with;
    if (!own || (common && common->keys != own->keys)) return std::nullopt;
    if (!common) common = PassesWith{own->keys};
    common->cases += own->cases;
    if (own->cost && (!common->cost || own->cost->error > common->cost->error)) {
      common->cost = own->cost;
    }
  }
  return common;
}

Report joined_reports(const std::vector<ReportPart>& parts) {
  check_subjects(parts);
  check_one_build(parts);
  check_distinct(parts);
  Report whole;
  whole.seed = parts.front().report.seed;
  std::set<std::string> devices;
  std::set<std::string> warnings;
  std::map<std::string, std::set<std::string>> versions;
  for (const auto& [source, report] : parts) {
    if (report.subject != Report().subject) whole.subject = report.subject;
    if (report.seed != whole.seed) whole.seed.reset();
    devices.insert(report.device);
    add_scope(whole.scope, report.scope);
    whole.sources.insert(report.sources.begin(), report.sources.end());
    for (const auto& [name, version] : report.versions) versions[name].insert(version);
    for (const std::string& warning : report.warnings) {
      if (warnings.insert(warning).second) whole.warnings.push_back(warning);
    }
    whole.cases.insert(whole.cases.end(), report.cases.begin(), report.cases.end());
    if (report.cases.empty() && !report.shard) {
      whole.cases.push_back(not_run(source, "that run judged nothing"));
    }
  }
  whole.scope.chosen_cases = std::ranges::all_of(
      parts, [](const ReportPart& part) { return part.report.scope.chosen_cases; });
  whole.passes_with = common_passing_keys(parts);
  whole.device = listed(devices);
  for (const auto& [name, all] : versions) whole.versions[name] = listed(all);
  if (has_only_rows(whole)) sort_by_row(whole.cases);
  add_gaps(whole);
  return whole;
}

Report merged(const std::vector<ReportPart>& parts) {
  for (const ReportPart& part : parts) {
    if (!part.report.shard) continue;
    check_shards(parts, part, *part.report.shard);
    break;
  }
  return joined_reports(parts);
}

}  // namespace

Report merge_reports(const Names& files) {
  std::vector<ReportPart> parts;
  for (const std::string& path : files) parts.push_back({path, parse_file(path, parse_report)});
  Report whole = merged(parts);
  check_fresh(parts);
  whole.merged = !parts.front().report.shard;
  return whole;
}

Report merge_shards(const std::vector<RemoteShard>& shards, uint64_t seed) {
  std::vector<ReportPart> parts;
  bool whole = true;
  for (const RemoteShard& shard : shards) {
    const std::string name = fmt::format("shard {}/{}", parts.size() + 1, shards.size());
    if (!shard.json.empty()) {
      parts.push_back({name, naming_errors(name, [&] { return parse_report(shard.json); })});
      whole = whole && has_only_rows(parts.back().report);
      continue;
    }
    parts.push_back({name, {}});
    parts.back().report.cases = {not_run(name, shard.lost)};
    parts.back().report.seed = seed;
    whole = false;
  }
  // The verdicts of the other shards are kept.
  return whole ? merged(parts) : joined_reports(parts);
}

}  // namespace fp8check
