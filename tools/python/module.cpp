// fp8check._core: the checker, for the package's own use. _core.pyi describes it.
#include <algorithm>

#include "binding.h"
#include "commands.h"
#include "core/contract.h"
#include "core/plan.h"
#include "core/supports.h"
#include "function.h"
#include "identify/profile_json.h"
#include "io/sources.h"
#include "io/text.h"
#include "judge/one_recipe.h"
#include "report/fault_groups.h"
#include "report/files.h"
#include "run/check_run.h"
#include "run/picked_keys.h"
#include "run/progress.h"
#include "sweep/tables/row_keys.h"

namespace fp8check::python {
namespace {

namespace nb = nanobind;

Case make_case(const std::string& name, const std::string& kernel, const std::string& arch,
               const Keys& keys, const std::map<std::string, GivenArray>& tensors,
               const Keys& notes) {
  Case made{name, kernel, arch, keys, {}, notes};
  for (const auto& [tensor_name, array] : tensors) made.tensors[tensor_name] = tensor_of(array);
  return made;
}

std::map<std::string, OwnArray> outputs_of(const Case& filled) {
  std::map<std::string, OwnArray> outputs;
  for (const auto& [name, tensor] : filled.tensors) {
    if (!is_output(name)) continue;
    const auto is_its_input = [&, data = tensor.data()](const auto& other) {
      return !is_output(other.first) && other.second.data() == data;
    };
    outputs[name] = array_of(std::ranges::any_of(filled.tensors, is_its_input)
                                 ? Tensor::copy_of(tensor.dtype(), tensor.shape(), tensor.data())
                                 : tensor);
  }
  return outputs;
}

void save(Case saved, const std::string& path, Keys notes) {
  saved.notes.merge(notes);
  save_case(saved, path);
}

std::shared_ptr<const Profile> profile_in(const std::string& file) {
  return file.empty() ? nullptr : load_profile(file);
}

Report verify_tensors(Case judged, const std::string& profile) {
  RunOptions options;
  judged.profile = options.request.profile = profile_in(profile);
  return verify_case(options, judged);
}

Case reference_tensors(Case inputs, const std::string& profile) {
  inputs.profile = profile_in(profile);
  return reference(inputs);
}

// The calls of a function that have been judged in a live model.
class JudgedCalls {
 public:
  JudgedCalls(std::string title, std::string kernel, std::string arch)
      : title_(std::move(title)), kernel_(std::move(kernel)), arch_(std::move(arch)) {}

  // Returns the verdict's name. A failure is saved as `file`, unless that is empty.
  std::string judge(Case call, const std::string& name, const std::string& file) {
    call.name = kernel_ + "-" + name + "-" + shape_text(find_operation(kernel_).lengths(call));
    call.notes["source"] = "fp8check.watch: " + title_;
    if (call.notes.contains("device")) device_ = call.notes.at("device");
    Verdict& verdict = verdicts_.emplace_back(verify(call));
    arch_ = verdict.arch;
    if (verdict.status == Status::fail && !file.empty()) {
      try {
        std::error_code ignored;  // saving says what is wrong
        std::filesystem::create_directories(std::filesystem::path(file).parent_path(), ignored);
        save_case(call, file);
        verdict.repeat = RunOptions().repeating_file("verify", file);
      } catch (const Error& error) {
        verdict.notes.push_back(std::string("it could not be saved: ") + error.what());
      }
    }
    return std::string(name_of(verdict.status));
  }

  void add_unjudged(const std::string& name, const std::string& why) {
    Verdict& verdict = verdicts_.emplace_back();
    verdict.name = kernel_ + "-" + name;
    verdict.kernel = kernel_;
    verdict.arch = arch_;
    verdict.notes = {why};
  }

  [[nodiscard]] Report report() const {
    CheckRun run{RunOptions()};
    run.report().subject = title_;
    run.report().device = device_;
    return run.judge_each(verdicts_.size(), Suites::one_for_each_case,
                          [&](size_t i) { return verdicts_[i]; });
  }

 private:
  std::string title_, kernel_, arch_, device_;
  std::vector<Verdict> verdicts_;
};

// As bytes, since a message may have been cut inside a character.
nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

std::string to_verbose_text(const Report& report) { return report.to_text(true); }

template <std::string (*Write)(const Report&)>
nb::bytes rewritten(const std::string& json) {
  return as_bytes(Write(parse_report(json)));
}

// `known`, with these files and with the libraries that this process has loaded from beside
// `kernel_file`, unless that is empty.
Sources with_sources(const Sources& known, const Keys& paths, const std::string& kernel_file) {
  SourceFiles files = files_of(known);
  for (const auto& [name, path] : paths) add_source(files, name, path);
  if (!kernel_file.empty()) add_loaded_libraries(files, kernel_file);
  Sources all;
  for (const auto& [name, file] : files) all[name] = {file.path, file.checksum};
  return all;
}

// Returns the subject, and its KernelFacts::placement. With no `runner`, the function is in a
// worker that `argv` starts. The subject must not outlive the handles.
std::pair<Subject, Keys> open_function(const std::string& name, const std::string& arch,
                                       nb::handle runner, const Names& argv, double seconds,
                                       nb::handle variables_for, const Keys& table_limits,
                                       bool has_picked_keys) {
  WorkerProgram program{argv, name, seconds,       {},           "Python",
                        true, {},   check_signals, table_limits, has_picked_keys};
  if (!variables_for.is_none()) {
    program.variables_for = [variables_for](const Keys& tuning) {
      const nb::gil_scoped_acquire gil;
      return nb::cast<Keys>(variables_for(tuning_of(tuning)));
    };
  }
  std::shared_ptr<KernelHost> host;
  if (!runner.is_none()) host = std::make_shared<Function>(name, runner, program);
  const nb::gil_scoped_release released;
  if (!host) host = std::make_shared<Worker>(program);
  if (arch.empty() && host->plugin().open == nullptr) {
    throw Error("the function runs on the host, so no GPU decides the arch: name one, such as cpu");
  }
  return {Subject(host, arch), host->facts().placement};
}

// The keys that ask something of a function, each with its first choice.
Keys demanding_keys(const std::string& kernel, const std::string& arch) {
  Keys keys;
  for (const Key& key : find_operation(kernel).keys(find_arch(arch))) {
    if (!is_only_judged(key)) keys[key.name] = key.choices.front();
  }
  return keys;
}

void serve(const std::string& name, const nb::callable& load) {
  nb::object runner;
  const auto host = [&] {
    const nb::gil_scoped_acquire gil;
    try {
      runner = load();
      return std::make_shared<Function>(name, runner);
    } catch (const nb::python_error& error) {
      rethrow_native(error);
    }
  };
  // The function's own threads go on while the worker waits.
  const nb::gil_scoped_release released;
  serve_kernel(host, false);
}

// The planned cases of one function.
class Suite {
 public:
  Suite(const std::string& kernel, const std::string& arch, const Names& shapes, const Keys& keys,
        const std::string& level, uint64_t seed, const std::string& checkpoint,
        const Keys& supports, const std::string& profile) {
    options_.profile = profile;
    options_.request = {kernel,
                        arch,
                        shapes,
                        keys,
                        parse_level(level),
                        seed,
                        checkpoint,
                        parse_supports(supports),
                        profile_in(profile)};
    options_.subject.supports = supports;
    planned_ = plan(options_.request);
  }

  [[nodiscard]] Names names() const { return names_in(planned_); }

  // Of one case, or else of all. `named` has the options that open the subject in the command.
  Report run(Subject& subject, std::optional<size_t> index, int most_saved, const std::string& test,
             const std::tuple<std::string, std::string, std::string, double>& named,
             bool fail_fast) {
    RunOptions options = options_;
    options.fail_fast = fail_fast;
    SubjectOptions& own = options.subject;
    std::tie(own.impl, own.framework, own.device, own.timeout) = named;
    if (!own.impl.empty()) options.program = "fp8check";
    if (index) options.only = {planned_.at(*index).name};
    if (most_saved > 0) options.failures = "fp8check-failures";
    options.most_saved_whole = most_saved;
    options.test = test;
    const auto recall = [&](const Case& made, Verdict& verdict) {
      if (verdict.status != Status::fail && early_failures_.contains(made.name)) {
        verdict = early_failures_.at(made.name);
      }
      if (index && RecipeSoFar::concerns(verdict)) recipe_so_far(subject).hold(verdict);
    };
    Progress progress;
    const RunObserver observer = std::bind_front(&Progress::observe, &progress);
    return CheckRun(options, index ? RunObserver() : observer)
        .run_check(subject, index ? std::vector{planned_[*index]} : planned_, run_library_tables,
                   recall);
  }

  // The report of the cases of this probe, or if it is empty of all, if each of them is skipped.
  std::optional<Report> gap(Subject& subject, const std::string& probe) {
    std::vector<PlannedCase> cases = planned_;
    std::erase_if(cases, [&](const auto& one) { return !probe.empty() && one.probe != probe; });
    CheckRun run(options_);
    bool is_gap = true;
    const Report report =
        run.run_plan(subject, cases, [&](const Case& made, const Verdict& verdict) {
          if (verdict.status == Status::fail) early_failures_[made.name] = verdict;
          is_gap = verdict.status == Status::skipped;
          if (!is_gap) run.skip_the_rest();
        });
    return is_gap ? std::optional(report) : std::nullopt;
  }

 private:
  // A test may run alone, or in one of several processes. So each process first runs the same few
  // cases, which show a quantizer's floor, its divisions and a fused kernel's roundings.
  RecipeSoFar& recipe_so_far(Subject& subject) {
    if (recipe_) return *recipe_;
    std::vector<Verdict> verdicts;
    for (const char* probe : {"recipes", "magnitudes", "scale-range", "realistic"}) {
      std::vector<PlannedCase> cases = planned_;
      std::erase_if(cases, [&](const PlannedCase& one) { return one.probe != probe; });
      CheckRun run(options_);
      size_t next = 0;
      bool has_judged = false;
      // It stops after the first shape that the kernel takes.
      run.run_plan(subject, cases, [&](const Case& made, const Verdict& verdict) {
        if (verdict.status == Status::fail) early_failures_[made.name] = verdict;
        verdicts.push_back(verdict);
        has_judged = has_judged || verdict.status != Status::skipped;
        const bool ends_shape = ++next < cases.size() && cases[next].shape != cases[next - 1].shape;
        if (has_judged && ends_shape) run.skip_the_rest();
      });
    }
    return recipe_.emplace(verdicts);
  }

  RunOptions options_;
  std::vector<PlannedCase> planned_;
  std::optional<RecipeSoFar> recipe_;
  // A case that fails ahead of its own test may not fail again, as if only first calls do.
  std::map<std::string, Verdict> early_failures_;
};

class Package final : public cli::PythonSide {
 public:
  OpenSubject open(const SubjectOptions& options, const std::string& kernel,
                   const std::string& arch) override {
    try {
      const nb::object opened = unloaded(options, kernel, arch);
      opened_.append(opened);
      return {nb::cast<Subject>(opened.attr("opened")), nb::cast<Keys>(opened.attr("keys")),
              parse_supports(nb::cast<Keys>(opened.attr("supports")))};
    } catch (const nb::python_error& error) {
      rethrow_native(error);
    }
  }
  void complete(const SubjectOptions& options, Request& request) override {
    try {
      const nb::object subject =
          unloaded(options, find_operation(request.kernel).name(), request.arch);
      request.keys.merge(nb::cast<Keys>(subject.attr("keys")));
      request.supports = parse_supports(nb::cast<Keys>(subject.attr("supports")));
    } catch (const nb::python_error& error) {
      rethrow_native(error);
    }
  }
  std::string adapters(const std::string& kernel) override {
    return nb::cast<std::string>(adapters_.attr("listing")(kernel));
  }
  std::string advice(const std::string& kernel, const std::string& arch) override {
    return nb::cast<std::string>(adapters_.attr("advice")(kernel, arch));
  }
  std::vector<RemoteShard> run_on_ray(const cli::Options& options) override {
    Names arguments = options.sweep.arguments(options);
    arguments.insert(arguments.end(), {"--failures", options.failures});
    if (options.threads > 0) {
      arguments.insert(arguments.end(), {"--threads", std::to_string(options.threads)});
    }
    try {
      const nb::object answers =
          nb::module_::import_("fp8check._ray")
              .attr("run_shards")(options.ray, arguments, options.paths, options.shards,
                                  options.subject.backend != "emulated");
      std::vector<RemoteShard> shards;
      for (const nb::handle answer : answers) {
        shards.push_back({nb::cast<std::string>(answer[0]), nb::cast<std::string>(answer[1])});
      }
      return shards;
    } catch (const nb::python_error& error) {
      rethrow_native(error);
    }
  }
  std::vector<std::string> program() override {
    return nb::cast<Names>(nb::module_::import_("fp8check._subject").attr("command")());
  }

 private:
  static nb::object unloaded(const SubjectOptions& options, const std::string& kernel,
                             const std::string& arch) {
    return nb::module_::import_("fp8check._subject")
        .attr("Subject")(options.impl, kernel, arch, options.framework, options.device,
                         options.supports, options.timeout, options.plans_shapes);
  }

  nb::module_ adapters_ = nb::module_::import_("fp8check._adapters");
  nb::list opened_;  // their subjects use them
};

void bind(nb::module_& core) {
  const nb::call_guard<Unlocked> unlocked;
  // pytest keeps its parameters until the interpreter has gone.
  nb::set_leak_warnings(false);
  nb::exception<Error>(core, "Error", PyExc_ValueError).attr("__module__") = "fp8check";
  nb::exception<Unavailable>(core, "Unavailable", PyExc_RuntimeError).attr("__module__") =
      "fp8check";

  nb::class_<Case>(core, "Case")
      .def_ro("keys", &Case::keys)
      .def("outputs", outputs_of)
      .def("save", save, unlocked);
  nb::class_<Report>(core, "Report")
      .def("to_text", [](const Report& report) { return as_bytes(report.to_text()); })
      .def("to_json", &Report::to_json);
  nb::class_<JudgedCalls>(core, "JudgedCalls")
      .def(nb::init<std::string, std::string, std::string>())
      .def("judge", &JudgedCalls::judge, unlocked)
      .def("add_unjudged", &JudgedCalls::add_unjudged)
      .def("report", &JudgedCalls::report);
  nb::class_<Subject>(core, "Subject").def_prop_ro("arch", &Subject::arch);
  nb::class_<Suite>(core, "Suite")
      .def(nb::init<std::string, std::string, Names, Keys, std::string, uint64_t, std::string, Keys,
                    std::string>(),
           unlocked)
      .def("names", &Suite::names)
      .def("run", &Suite::run, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), unlocked)
      .def("gap", &Suite::gap, unlocked);

  bind_numerics(core);
  core.def("make_case", make_case);
  core.def("with_complete_contract", with_complete_contract, unlocked);
  core.def("with_blank_outputs", with_blank_outputs, unlocked);
  core.def("verify", verify_tensors, unlocked);
  core.def("reference", reference_tensors, unlocked);
  core.def("open_function", open_function, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  core.def("serve", serve);
  core.def("with_sources", with_sources);
  core.def("to_verbose_text", rewritten<to_verbose_text>);
  core.def("describe_faults", rewritten<describe_faults>);
  core.def("to_junit", rewritten<to_junit>);
  core.def("to_html", rewritten<to_html>);
  core.def("to_markdown", rewritten<to_markdown>);
  core.def("inputs", [](const std::string& kernel) { return find_operation(kernel).inputs(); });
  core.def("demanding_keys", demanding_keys);
  core.def("aiter_row_keys", aiter_row_keys);
  core.def("arch", [](const std::string& name) { return std::string(find_arch(name).name); });
  core.def("find_name", [](const std::string& what, const std::string& name, const Names& valid) {
    return valid[find_name(what, name, valid)];
  });
  core.def("version", version);
  core.def("run_command", [](const Names& arguments) {
    Package package;
    return cli::run_command(arguments, package);
  });
}

}  // namespace
}  // namespace fp8check::python

NB_MODULE(_core, core) { fp8check::python::bind(core); }
