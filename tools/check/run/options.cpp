#include "run/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "core/plan.h"

namespace fp8check {
namespace {

void add_option(Names& argv, const char* option, const std::string& value, const char* usual = "") {
  if (value != usual) argv.insert(argv.end(), {option, value});
}

// Those that apply to planned cases and to files alike.
Names with_subject(Names argv, const RunOptions& options) {
  const SubjectOptions& subject = options.subject;
  for (const auto& [key, value] : options.request.keys) {
    add_option(argv, "--set", (key + "=").append(value));
  }
  add_option(argv, "--backend", subject.backend, "auto");
  add_option(argv, "--plugin", subject.plugin);
  add_option(argv, "--impl", subject.impl);
  add_option(argv, "--framework", subject.framework);
  add_option(argv, "--device", subject.device);
  add_option(argv, "--profile", options.profile);
  add_option(argv, "--timeout", fmt::to_string(subject.timeout), "0");
  for (const auto& [name, limit] : subject.supports) {
    add_option(argv, "--supports", (name + "=").append(limit));
  }
  return argv;
}

}  // namespace

Names RunOptions::arguments(const Names& more) const {
  Names argv;
  add_option(argv, "--kernel", request.kernel);
  add_option(argv, "--arch", request.arch);
  for (const std::string& shape : request.shapes) add_option(argv, "--shape", shape);
  add_option(argv, "--level", name_of(request.level), "standard");
  add_option(argv, "--seed", std::to_string(request.seed), "1");
  add_option(argv, "--checkpoint", request.checkpoint);
  argv.insert(argv.end(), more.begin(), more.end());
  for (const std::string& name : only) add_option(argv, "--case", name);
  return with_subject(argv, *this);
}

std::string RunOptions::repeating_case(const std::string& name) const {
  RunOptions one = *this;
  one.only = {name};
  return program.empty() ? "" : command_line(one.arguments());
}

std::string RunOptions::repeating_file(const char* command, const std::string& file) const {
  return command_line(with_subject({command, file}, *this));
}

std::string RunOptions::command_line(const Names& arguments) const {
  std::string text = program.empty() ? "fp8check" : for_shell(program);
  for (const std::string& word : arguments) text += ' ' + for_shell(word);
  return text;
}

std::string for_shell(const std::string& word) {
  const auto plain = [](unsigned char c) { return std::isalnum(c) || std::strchr("_-+=.,/:@", c); };
  if (!word.empty() && std::all_of(word.begin(), word.end(), plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

std::string canonical_arch(const std::string& arch) {
  return arch.empty() ? "" : find_arch(arch).name;
}

}  // namespace fp8check
