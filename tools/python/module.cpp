// fp8check._core: the checker, for the package's own use. _core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "commands.h"
#include "core/contract.h"
#include "core/plan.h"
#include "core/supports.h"
#include "fast/parallel.h"
#include "function.h"
#include "identify/profile.h"
#include "io/sources.h"
#include "io/text.h"
#include "report/ci.h"
#include "report/html.h"
#include "report/json.h"
#include "run/ledger.h"
#include "run/shrink.h"

namespace fp8check::python {
namespace {

namespace nb = nanobind;

// A dtype, a shape and contiguous elements, which are shared and never copied.
template <class Bytes>
using Packed = std::map<std::string, std::tuple<std::string, Shape, Bytes>>;
using GivenBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using OwnBytes = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;

// Releases the GIL, and takes it back now and then to let Ctrl-C through.
class Unlocked {
  using Clock = std::chrono::steady_clock;

  void poll() {
    if (Clock::now() - polled_ < std::chrono::milliseconds(100)) return;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    polled_ = Clock::now();
  }

  Clock::time_point polled_ = Clock::now();
  nb::gil_scoped_release released_;
  fast::Polling polling_{[this] { poll(); }};
};

Case make_case(const std::string& name, const std::string& kernel, const std::string& arch,
               const Keys& keys, const Packed<GivenBytes>& tensors, const Keys& notes) {
  Case made{name, kernel, arch, keys, {}, notes};
  for (const auto& [tensor_name, packed] : tensors) {
    const auto& [dtype, shape, bytes] = packed;
    // Nothing writes to a case's tensors: outputs that are filled in are new ones.
    auto* data = reinterpret_cast<std::byte*>(const_cast<uint8_t*>(bytes.data()));
    const Tensor& tensor = made.tensors[tensor_name] =
        Tensor(parse_dtype(dtype), shape, {std::make_shared<GivenBytes>(bytes), data});
    if (bytes.size() != static_cast<size_t>(tensor.size() * size_of(tensor.dtype()))) {
      throw Error("the bytes of tensor '" + tensor_name + "' do not match its shape");
    }
  }
  return made;
}

Packed<OwnBytes> outputs_of(const Case& filled) {
  Packed<OwnBytes> outputs;
  for (const auto& [name, tensor] : filled.tensors) {
    if (!is_output(name)) continue;
    const auto is_its_input = [&, data = tensor.data()](const auto& other) {
      return !is_output(other.first) && other.second.data() == data;
    };
    auto* kept = new Tensor(std::ranges::any_of(filled.tensors, is_its_input)
                                ? Tensor::copy_of(tensor.dtype(), tensor.shape(), tensor.data())
                                : tensor);
    const nb::capsule owner(kept, [](void* old) noexcept { delete static_cast<Tensor*>(old); });
    const auto size = static_cast<size_t>(tensor.size() * size_of(tensor.dtype()));
    outputs.try_emplace(name, std::string(name_of(tensor.dtype())), tensor.shape(),
                        OwnBytes(kept->data(), {size}, owner));
  }
  return outputs;
}

void save(Case saved, const std::string& path, Keys notes) {
  saved.notes.merge(notes);
  save_case(saved, path);
}

Request make_request(const std::string& kernel, const std::string& arch, const Names& shapes,
                     const Keys& keys, const std::string& level, uint64_t seed,
                     const std::string& checkpoint, const Keys& supports) {
  return {
      kernel, arch, shapes, keys, parse_level(level), seed, checkpoint, parse_supports(supports)};
}

// As bytes, since a message may have been cut inside a character.
nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// By name: a path and a checksum.
using Sources = std::map<std::string, std::pair<std::string, std::string>>;

SourceFiles files_of(const Sources& sources) {
  SourceFiles files;
  for (const auto& [name, file] : sources) files[name] = {file.first, file.second};
  return files;
}

// `known`, with these files and with the libraries that this process has loaded from beside
// `kernel_file`, unless that is empty.
Sources with_sources(const Sources& known, const Keys& paths, const std::string& kernel_file) {
  SourceFiles files = files_of(known);
  for (const auto& [name, path] : paths) add_source(files, name, path);
  if (!kernel_file.empty()) add_loaded_libraries(files, getpid(), kernel_file);
  Sources all;
  for (const auto& [name, file] : files) all[name] = {file.path, file.checksum};
  return all;
}

// The head of a function's report.
Report new_report(Function& function, const Request& request, bool chosen_cases,
                  const Keys& versions, const Sources& sources) {
  Ledger ledger(function.subject().new_report());
  Report& report = ledger.report();
  report.scope.chosen_cases = chosen_cases;
  report.versions = versions;
  report.sources = files_of(sources);
  ledger.describe(request);
  return report;
}

std::pair<nb::bytes, std::string> render(const std::vector<Verdict>& verdicts, const Report* head) {
  Ledger ledger(head != nullptr ? *head : Report());
  for (const Verdict& verdict : verdicts) ledger.add(verdict);
  const Report report = ledger.finish();
  return {as_bytes(report.to_text()), report.to_json()};
}

template <std::string (*Write)(const Report&)>
nb::bytes rewritten(const std::string& json) {
  return as_bytes(Write(parse_report(json)));
}

void shrink(Function& function, const Case& failed, const Keys& supports, const std::string& folder,
            Verdict& verdict, const std::vector<Verdict>& earlier) {
  if (!is_worth_shrinking(verdict, earlier)) return;
  shrink_and_save(function.subject(), failed, parse_supports(supports), folder, verdict);
}

class Package final : public cli::PythonSide {
 public:
  cli::OpenedImpl open(const cli::Options& options, const std::string& kernel,
                       const std::string& arch) override {
    try {
      const nb::object opened =
          nb::module_::import_("fp8check._subject")
              .attr("Subject")(options.impl, kernel, arch, options.framework, options.device,
                               options.supports, options.timeout);
      opened_.append(opened);
      return {nb::cast<Function&>(opened.attr("function")).subject(),
              nb::cast<Keys>(opened.attr("keys")), nb::cast<Keys>(opened.attr("supports"))};
    } catch (const nb::python_error& error) {
      rethrow_native(error);
    }
  }
  std::string adapters() override { return nb::cast<std::string>(adapters_.attr("listing")()); }
  std::string advice(const std::string& kernel, const std::string& arch) override {
    return nb::cast<std::string>(adapters_.attr("advice")(kernel, arch));
  }
  std::vector<cli::RemoteShard> run_on_ray(const cli::Options& options) override {
    Names arguments = options.arguments(options.paths);
    arguments.insert(arguments.end(), {"--failures", options.failures});
    if (options.threads > 0) {
      arguments.insert(arguments.end(), {"--threads", std::to_string(options.threads)});
    }
    try {
      const nb::object answers =
          nb::module_::import_("fp8check._ray")
              .attr("run_shards")(options.ray, arguments, options.paths, options.shards,
                                  options.backend != "emulated");
      std::vector<cli::RemoteShard> shards;
      for (const nb::handle answer : answers) {
        shards.push_back({nb::cast<std::string>(answer[0]), nb::cast<std::string>(answer[1])});
      }
      return shards;
    } catch (const nb::python_error& error) {
      rethrow_native(error);
    }
  }
  Keys versions() override {
    Keys all;
    for (const nb::handle one : opened_) all.merge(nb::cast<Keys>(one.attr("versions")()));
    return all;
  }
  SourceFiles sources() override {
    Sources all;
    for (const nb::handle one : opened_) all.merge(nb::cast<Sources>(one.attr("sources")()));
    return files_of(all);
  }
  std::vector<std::string> program() override {
    return nb::cast<Names>(nb::module_::import_("fp8check._worker").attr("command")());
  }

 private:
  nb::module_ adapters_ = nb::module_::import_("fp8check._adapters");
  nb::list opened_;
};

void bind(nb::module_& core) {
  const nb::call_guard<Unlocked> unlocked;
  // pytest keeps its parameters until the interpreter has gone.
  nb::set_leak_warnings(false);
  nb::exception<Error>(core, "Error", PyExc_ValueError).attr("__module__") = "fp8check";
  nb::exception<Unavailable>(core, "Unavailable", PyExc_RuntimeError).attr("__module__") =
      "fp8check";

  nb::class_<Case>(core, "Case")
      .def_ro("arch", &Case::arch)
      .def_ro("keys", &Case::keys)
      .def("outputs", outputs_of)
      .def("save", save, unlocked);
  nb::class_<PlannedCase>(core, "PlannedCase")
      .def_ro("name", &PlannedCase::name)
      .def_ro("probe", &PlannedCase::probe)
      .def(
          "make", [](const PlannedCase& planned) { return planned.make(); }, unlocked);
  nb::class_<Verdict>(core, "Verdict")
      .def_prop_ro("status", [](const Verdict& of) { return std::string(name_of(of.status)); })
      .def_prop_ro("refuses_probe",
                   [](const Verdict& of) {
                     return std::ranges::count(of.refused, false, &Refused::optional) > 0;
                   })
      .def_rw("repeat", &Verdict::repeat);
  const nb::class_<Request> request(core, "Request");
  const nb::class_<Report> head(core, "ReportHead");
  nb::class_<Function>(core, "Function")
      .def(nb::init<std::string, nb::callable, const std::string&, Gpu>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none())
      .def(
          "run",
          [](Function& function, Case& inputs, const Keys& supports) {
            return function.subject().run(inputs, parse_supports(supports));
          },
          unlocked)
      .def("new_report", new_report)
      .def("shrink", shrink, unlocked);

  core.def("make_case", make_case);
  core.def("with_complete_contract", with_complete_contract, unlocked);
  core.def("with_blank_outputs", with_blank_outputs, unlocked);
  core.def("verify", verify, unlocked);
  core.def("reference", reference, unlocked);
  core.def("make_request", make_request);
  core.def("plan", plan, unlocked);
  core.def("render", render, nb::arg(), nb::arg().none());
  core.def("with_sources", with_sources);
  core.def("to_junit", rewritten<to_junit>);
  core.def("to_html", rewritten<to_html>);
  core.def("to_markdown", rewritten<to_markdown>);
  core.def("use_profile", [](const std::string& file) {
    file.empty() ? use_no_profile() : use_profile(load_profile(file));
  });
  core.def("inputs", [](const std::string& kernel) { return find_operation(kernel).inputs(); });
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
