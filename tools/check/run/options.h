// What a run is asked to do, the command line that asks for it again, and what a front end lends
// it.
#pragma once

#include <functional>
#include <string>

#include "fp8check/check.h"
#include "numerics/names.h"
#include "report/known_failures.h"

namespace fp8check {

// The kernel under test. Each member is the command's option of that name.
struct SubjectOptions {
  std::string backend = "auto";
  std::string plugin;
  std::string impl;
  std::string framework;  // of `impl`
  std::string device;     // of `impl`
  double timeout = 0;     // in seconds, for one call of a kernel; 0 for the default
  Keys supports;          // as typed
  // No option: the plan chooses the shapes, so an adapter's limits for a plan apply too.
  bool plans_shapes = false;

  // False for the default, the built-in kernel on whatever is there.
  [[nodiscard]] bool is_named() const { return !is_built_in() || backend != "auto"; }
  [[nodiscard]] bool is_built_in() const { return plugin.empty() && impl.empty(); }
};

struct KeptCases;

struct RunOptions {
  Request request;
  Names only;  // names of planned cases; none means all
  SubjectOptions subject;
  std::string profile;   // the file that `request` has loaded
  std::string program;   // starts the command that repeats a planned case; empty for no command
  std::string failures;  // where shrunk cases go; empty for no shrinking

  bool fail_fast = false;  // the run stops at the first failure that is not `known`
  KnownFailures known;

  // A case that no command can plan again is repeated from a file. This many of the first failures
  // are then saved whole, and so is the first of another fault; only those are shrunk. `test` sets
  // their names apart from others'.
  int most_saved_whole = 0;
  std::string test;

  // Set in a run that only tries further keys on a kernel that failed: see run/freedoms.h.
  KeptCases* trial = nullptr;

  // The arguments that choose the planned cases and the subject, with `more` among them.
  [[nodiscard]] Names arguments(const Names& more = {}) const;

  // The commands that run one planned case again, and that `run` or `verify` one file.
  [[nodiscard]] std::string repeating_case(const std::string& name) const;
  [[nodiscard]] std::string repeating_file(const char* command, const std::string& file) const;

  [[nodiscard]] std::string command_line(const Names& arguments) const;
};

// The word, quoted if need be.
std::string for_shell(const std::string& word);

// The arch's own name; empty for an empty one. Throws Error.
std::string canonical_arch(const std::string& arch);

struct OpenSubject {
  Subject subject;
  Keys keys;          // what an adapter's contract sets; the user's keys come before these
  Supports supports;  // the user's limits, with an adapter's
};

// Hears of each case as it starts, and with an empty name as its verdict joins the report.
using RunObserver =
    std::function<void(const Report& so_far, size_t total, const std::string& name)>;

struct Environment {
  // With a library's path added, these arguments start a process that calls serve_library(). If
  // there are none, libraries run in this process.
  Names worker;
  std::function<OpenSubject(const SubjectOptions&, const std::string& kernel,
                            const std::string& arch)>
      open_impl;
  RunObserver observer;
};

}  // namespace fp8check
