#include "options.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "core/plan.h"
#include "core/supports.h"

namespace fp8check::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  fp8check list blockscale                                 its tensors, and a function to copy
  fp8check --kernel blockscale --arch gfx950               the built-in kernel, emulated if need be
  fp8check --kernel blockscale --arch h100 --backend cublaslt --checkpoint models/Qwen3-0.6B-FP8
  fp8check --kernel blockscale --plugin ./my_kernel.so --shape 6x576x7168 --set out_dtype=f16
  fp8check --kernel blockscale --impl vllm-triton          a library's kernel, through an adapter
  fp8check --kernel blockscale --impl kernels.py:gemm --supports K=128 --supports strided=false
  fp8check gen --kernel blockscale --arch gfx942 --out cases/    then add 'out' to each file, and
  fp8check verify cases/ --json report.json
  fp8check sweep a8w8_blockscale_tuned_gemm.csv --impl aiter --junit report.xml

Exit status: 0 pass; 1 the kernel is wrong or crashed; 2 bad input or usage; 3 a case could not
run, or too little was judged.)";

constexpr int kMostShards = 4096;

Keys split_pairs(const char* option, const Names& pairs) {
  Keys keys;
  for (const std::string& pair : pairs) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos) throw Error(option + (" " + pair) + " must be KEY=VALUE");
    keys[pair.substr(0, equals)] = pair.substr(equals + 1);
  }
  return keys;
}

Shard parse_shard(const std::string& text) {
  Shard shard{0, 0};
  const char* end = text.data() + text.size();
  const char* slash = std::from_chars(text.data(), end, shard.index).ptr;
  if (*slash != '/' || std::from_chars(slash + 1, end, shard.count).ptr != end || shard.index < 1 ||
      shard.index > shard.count || shard.count > kMostShards) {
    throw Error(fmt::format("--shard {} must be I/N, with I from 1 to N, and N at most {}", text,
                            kMostShards));
  }
  return shard;
}

// `type` stands for the value in the help. An option that may be repeated takes one at a time.
template <class Value>
CLI::Option* add_option(CLI::App& app, const char* name, const char* type, Value& value,
                        const char* help) {
  CLI::Option* option = app.add_option(name, value, help)->type_name(type);
  return option->nonpositional() ? option->allow_extra_args(false) : option;
}

// A range that the help does not show.
template <class Number>
CLI::Validator within(Number least, Number most) {
  return CLI::Range(least, most).description("");
}

class Parser {
 public:
  Parser() {
    options_.failures = "fp8check-failures";
    app_.footer(kFooter);
    app_.set_version_flag("--version", "fp8check " + version());
    app_.require_subcommand(0, 1);
    add_request(app_);
    app_.add_flag("--list", options_.list, "Show the planned cases, and run nothing");
    app_.add_flag("--fail-fast", options_.fail_fast,
                  "Stop at the first failure that is not a known one");
    add_subject(app_);
    add_reports(app_);
    add_common(app_);

    CLI::App& gen = add(app_, Command::gen, "gen", "Write the cases as files, with inputs only");
    add_request(gen);
    add_supports(gen);
    add_option(gen, "--out", "DIR", options_.out, "Where to put them")->required();

    add_reports(add_paths(add(app_, Command::verify, "verify",
                              "Judge files whose outputs another program filled in")));

    CLI::App& run =
        add_paths(add(app_, Command::run, "run", "Run a kernel on saved inputs, and judge it"));
    add_subject(run);
    add_reports(run);

    CLI::App& reference = add(app_, Command::reference, "reference",
                              "Fill in a file's outputs with the reference's, for its arch");
    add_option(reference, "file", "FILE", options_.paths, "A case file")->required();
    add_option(reference, "--out", "FILE", options_.out, "The file to write")->required();
    add_settings(reference);

    add_sweep(add(app_, Command::sweep, "sweep", "Check every row of tuning tables"));

    CLI::App& merge = add(app_, Command::merge, "merge", "Join the JSON reports of all shards");
    add_option(merge, "reports", "REPORT.json", options_.paths, "One from each shard")->required();
    add_reports(merge);

    CLI::App& golden = *app_.add_subcommand("golden", "Check or regenerate the golden files");
    golden.require_subcommand(1)->fallthrough();
    add_option(golden, "--dir", "DIR", options_.golden, "The golden set (default: golden)");
    CLI::App& check =
        *add(golden, Command::golden_check, "check", "Check every file").fallthrough();
    add_reports(check);
    add_subject(check);
    CLI::App& regen =
        *add(golden, Command::golden_regen, "regen", "Recompute the computed files").fallthrough();
    add_request(regen);
    add_subject(regen);
    add_verbose(regen);

    CLI::App& probe = add(app_, Command::probe, "probe",
                          "Learn a tensor core's or MFMA's rounding from its outputs");
    add_option(probe, "dir", "DIR", options_.paths, "Case files of `mma`, in place of a GPU");
    add_option(probe, "--arch", "A", options_.request.arch, "(default: the GPU present)");
    add_option(probe, "--out", "PROFILE.json", options_.out, "The profile to write")->required();
    add_seed(probe);
    add_settings(probe);
    add_subject(probe);

    CLI::App& selftest = add(app_, Command::selftest, "selftest",
                             "Score the checker on wrong kernels and on right ones");
    add_option(selftest, "--kernel", "K", options_.request.kernel, "Only this operation");
    add_option(selftest, "--fault", "KIND", options_.only,
               "Only this kind of fault; may be repeated");
    add_option(selftest, "--legal", "N", options_.legal_cases,
               "Cases of right kernels (default: 10000)")
        ->check(within(0, 1 << 30));
    add_seed(selftest);

    CLI::App& list = add(app_, Command::list, "list",
                         "Show the kernels, or one's tensors and keys, with a function to copy");
    add_option(list, "kernel", "KERNEL", options_.request.kernel,
               "A kernel; or archs, or adapters");
    add_option(list, "--arch", "A", options_.request.arch,
               "Whose defaults to show (default: gfx950)");
    add_settings(list);
    list.add_flag("--verbose", options_.verbose, "Every kernel's keys, the archs and the adapters");
  }

  std::optional<Options> parse(const Names& arguments) {
    options_.program = arguments.at(0);
    try {
      app_.parse(Names(arguments.rbegin(), arguments.rend() - 1));
    } catch (const CLI::Success& request) {
      app_.exit(request);
      return std::nullopt;
    } catch (const CLI::ParseError& error) {
      suggest();
      throw Error(std::string(error.what()) + " (see --help)");
    }
    finish();
    return options_;
  }

 private:
  CLI::App& add(CLI::App& parent, Command command, const char* name, const char* summary) {
    CLI::App& added = *parent.add_subcommand(name, summary);
    added.callback([this, command] { options_.command = command; });
    add_common(added);
    return added;
  }
  void add_common(CLI::App& app) {
    add_option(app, "--threads", "N", options_.threads, "CPU threads (default: all)")
        ->check(within(1, 1 << 16));
    add_option(app, "--profile", "PROFILE.json", options_.profile,
               "A tensor core's rounding, as `probe` measured it");
  }
  void add_verbose(CLI::App& app) {
    app.add_flag("--verbose", options_.verbose,
                 "Print every failing case, and the details that a short report leaves out");
  }
  void add_reports(CLI::App& app) {
    add_verbose(app);
    add_option(app, "--json", "FILE", options_.json,
               "Also write a JSON report; - for standard output alone");
    add_option(app, "--junit", "FILE", options_.junit, "Also write a JUnit report");
    add_option(app, "--html", "FILE", options_.html, "Also write a page with maps of the errors");
    add_option(app, "--summary", "FILE", options_.summary,
               "Append a Markdown summary (default: to $GITHUB_STEP_SUMMARY, if that is set)");
    add_option(app, "--known-failures", "FILE", options_.known_failures,
               "Cases that are expected to fail");
  }
  void add_seed(CLI::App& app) {
    add_option(app, "--seed", "N", seed_, "Of the data (default: 1)");
  }
  void add_settings(CLI::App& app) {
    add_option(app, "--set", "KEY=VALUE", settings_,
               "A contract key, as `list KERNEL` shows them; may be repeated");
  }
  CLI::App& add_paths(CLI::App& app) {
    add_option(app, "paths", "FILE|DIR", options_.paths, "Case files, or folders of them")
        ->required();
    add_settings(app);
    return app;
  }
  void add_sweep(CLI::App& app) {
    add_option(app, "tables", "TABLE", options_.paths,
               "aiter's CSVs, Triton configs, or a config.json")
        ->required();
    add_cases(app);
    app.add_flag("--list", options_.list, "Show the cases, and run nothing");
    app.add_flag("--between", options_.sweep.between,
                 "Add other M that the library sends to each row");
    app.add_flag("--shapes-only", options_.sweep.shapes_only,
                 "Run every row's shape here, whichever GPU and kernel it names");
    add_option(app, "--tp", "N", options_.sweep.tp, "GPUs that share a model's layers (default: 1)")
        ->check(within(1, 1 << 16));
    CLI::Option* shard =
        app.add_option_function<std::string>(
               "--shard",
               [this](const std::string& text) { options_.sweep.shard = parse_shard(text); },
               "Run part I of N, from 1/N to N/N; `merge` joins their reports")
            ->type_name("I/N");
    CLI::Option* ray =
        add_option(app, "--ray", "ADDRESS", options_.ray,
                   "Run the shards on this Ray cluster, one GPU each")
            // With "local", Ray would start a cluster, and with it its own telemetry.
            ->check([](const std::string& text) {
              return text.empty() || text == "local" ? "it needs a running cluster's address" : "";
            })
            ->excludes(shard);
    add_option(app, "--shards", "N", options_.shards,
               "How many, on Ray (default: one for each GPU)")
        ->check(within(1, kMostShards))
        ->needs(ray);
    add_subject(app);
    add_reports(app);
  }
  void add_request(CLI::App& app) {
    add_cases(app);
    add_option(app, "--shape", "MxNxK", options_.request.shapes,
               "Test at this shape alone; may be repeated");
    add_option(app, "--checkpoint", "PATH", checkpoint_,
               "Add cases with a safetensors model's weights");
  }
  void add_cases(CLI::App& app) {
    Request& request = options_.request;
    add_option(app, "--kernel", "K", request.kernel, "The operation, such as blockscale");
    add_option(app, "--arch", "A", request.arch,
               "Such as gfx950 or h100 (default: the GPU present)");
    add_settings(app);
    add_option(app, "--level", "L", level_, "quick, standard (the default) or thorough");
    add_seed(app);
    add_option(app, "--case", "NAME", options_.only, "Only the case of this name; may be repeated");
  }
  void add_subject(CLI::App& app) {
    CLI::Option* backend =
        add_option(app, "--backend", "B", options_.subject.backend,
                   "auto, device or emulated for the built-in kernel; or cublaslt");
    CLI::Option* plugin = add_option(app, "--plugin", "LIB.so", options_.subject.plugin,
                                     "Test the kernel in this library")
                              ->excludes(backend);
    CLI::Option* impl = add_option(app, "--impl", "NAME|MODULE:FUNCTION", options_.subject.impl,
                                   "Test an adapter's kernel, or a Python function")
                            ->excludes(backend, plugin);
    add_option(app, "--framework", "F", options_.subject.framework,
               "The function's arrays: torch or numpy")
        ->needs(impl);
    add_option(app, "--device", "D", options_.subject.device,
               "Where its torch tensors live, such as cuda:1")
        ->needs(impl);
    add_option(app, "--timeout", "SECONDS", options_.subject.timeout,
               "Fail a call of the kernel that takes longer")
        ->check(within(1e-3, 1e7));
    add_option(app, "--failures", "DIR", options_.failures,
               "Where to save small failing cases (default: fp8check-failures); '' for nowhere");
    add_supports(app);
  }
  void add_supports(CLI::App& app) {
    add_option(app, "--supports", "LIMIT", limits_,
               "The kernel's limits, such as K=128, M=1..64, Sq=1..Sk, strided=false, nan=false, "
               "magnitude=1e4, or PROBE=false to waive a kind of probe");
  }

  // Throws if the first stray word is a misspelt option or command.
  void suggest() const {
    const Names stray = app_.remaining(true);
    if (stray.empty()) return;
    const CLI::App* app = &app_;
    while (!app->get_subcommands().empty()) app = app->get_subcommands().front();
    if (stray[0] == "--kernel" && app->get_name() == "list") {
      throw Error("list takes the kernel's name alone, as in `fp8check list blockscale`");
    }
    if ((stray[0] == "--kernel" || stray[0] == "--arch") &&
        app->get_option_no_throw("--set") != nullptr) {
      throw Error("a file names its own kernel and arch; override one with --set " +
                  stray[0].substr(2) + "=NAME");
    }
    const bool option = stray[0].starts_with("--");
    Names valid;
    if (option) {
      for (const CLI::Option* known : app->get_options()) {
        if (known->nonpositional()) valid.push_back(known->get_name());
      }
    } else {
      for (const CLI::App* known : app->get_subcommands({})) valid.push_back(known->get_name());
    }
    if (valid.empty()) return;
    find_name(option ? "option" : "command", stray[0].substr(0, stray[0].find('=')), valid);
  }

  // An unset shell variable must not turn an option off: with no --plugin, for one, the built-in
  // kernel is tested. Only the places where output goes may be empty, which means nowhere.
  static void refuse_empty_values(const CLI::App& app) {
    const Names outputs{"--failures", "--json", "--junit", "--html", "--summary"};
    for (const CLI::Option* option : app.get_options()) {
      if (std::ranges::count(option->results(), "") > 0 &&
          std::ranges::count(outputs, option->get_name()) == 0) {
        throw Error(option->get_name() + " is empty, and needs a value: is a variable unset?");
      }
    }
    for (const CLI::App* command : app.get_subcommands()) refuse_empty_values(*command);
  }

  void finish() {
    refuse_empty_values(app_);
    Request& request = options_.request;
    const bool plans = options_.command == Command::check || options_.command == Command::gen;
    for (const CLI::Option* option : app_.get_options()) {
      if (option->count() > 0 && options_.command != Command::check &&
          option->get_name() != "--threads" && option->get_name() != "--profile") {
        throw Error(option->get_name() + " must come after the name of the command");
      }
    }
    if (plans && request.kernel.empty()) {
      throw Error("name a kernel, as in --kernel blockscale (see --help and `fp8check list`)");
    }
    if (options_.command == Command::list && request.kernel.empty() &&
        (!request.arch.empty() || !settings_.empty())) {
      throw Error("--arch and --set need a kernel, as in `fp8check list blockscale --arch h100`");
    }
    if (options_.command == Command::reference && options_.paths.size() > 1) {
      throw Error("reference takes one file");
    }
    if (options_.command == Command::selftest && !options_.profile.empty()) {
      throw Error("selftest runs on every arch, and takes no --profile");
    }
    options_.sweep.tables = options_.paths;
    request.level = parse_level(level_);
    request.checkpoint = checkpoint_;
    const char* end = seed_.data() + seed_.size();
    if (const auto read = std::from_chars(seed_.data(), end, request.seed);
        read.ptr != end || read.ec != std::errc()) {
      throw Error("--seed " + seed_ + " must be a whole number from 0 to 2^64-1");
    }
    request.keys = split_pairs("--set", settings_);
    options_.subject.supports = split_pairs("--supports", limits_);
    options_.subject.plans_shapes = plans && request.shapes.empty();
    request.supports = parse_supports(options_.subject.supports);
  }

  CLI::App app_{"Tells whether an FP8 GPU kernel is right, with no tolerance to choose.",
                "fp8check"};
  Options options_;
  Names settings_;
  Names limits_;
  std::string level_ = "standard";
  std::string seed_ = "1";
  std::string checkpoint_;
};

}  // namespace

std::optional<Options> parse_options(const Names& arguments) { return Parser().parse(arguments); }

}  // namespace fp8check::cli
