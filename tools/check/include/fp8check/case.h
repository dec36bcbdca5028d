#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "fp8check/error.h"
#include "fp8check/tensor.h"

namespace fp8check {

using Keys = std::map<std::string, std::string>;

enum class Level : uint8_t { quick, standard, thorough };

/// What `fp8check probe` measured of a tensor core: see docs/matrix-units.md#probing-a-gpu.
struct Profile;

/// How hard a kernel is tried on a case.
struct Effort {
  bool seeks_races = true;   ///< It runs 32 times, and not just twice.
  bool far_strides = false;  ///< It also runs with strides that take a tensor past 2^31 elements.
  bool only_once = false;    ///< It is so large that one call is enough, if that call is right.
  /// If not 0, a kernel gets a paged cache inside a large pool, with the second half of its blocks
  /// numbered from this one on. The case itself holds only the blocks that are in use.
  int64_t far_block = 0;
};

/// What `fp8check gen` records in each file, so that changed inputs and missing files show.
struct Generated {
  std::string set;    ///< The same in all the files of one request.
  int64_t count = 0;  ///< Of the files that were written together.
  std::string name;   ///< The case's, whatever its file is called now.
  Level level = Level::standard;
  Keys supports;              ///< As --supports takes them.
  Keys checksums;             ///< Of each input.
  bool chosen_cases = false;  ///< They were asked for by name.
  int64_t left_out = 0;       ///< How many planned cases were too large to be written.
};

/// One call of a kernel: what a case file holds. `fp8check list KERNEL` lists the tensors and keys.
struct Case {
  std::string name;
  std::string kernel;
  std::string arch;
  Keys keys;                              ///< The contract. Missing keys take their defaults.
  std::map<std::string, Tensor> tensors;  ///< The names of outputs start with "out".
  Keys notes;                             ///< Free text, such as "source", "device" and "seed".
  Keys tuning{};                          ///< The columns of a tuning table's row, for the kernel.
  std::string probe{};                    ///< The kind that made it, such as "realistic", if known.
  std::string optional{};  ///< Why a kernel may refuse it, if the contract allows that.
  Effort effort{};
  std::optional<Generated> generated{};
  std::shared_ptr<const Profile> profile{};  ///< Of its arch, or null. No file holds it.
};

/// `settings` override the file's metadata. Throws Error.
Case load_case(const std::filesystem::path& path, const Keys& settings = {});

/// Replaces `path` whole, or leaves it as it was and throws Error.
void save_case(const Case& saved, const std::filesystem::path& path);

/// The lengths that a kernel takes in one dimension.
struct Range {
  int64_t multiple = 1;
  int64_t min = 1;
  int64_t max = std::numeric_limits<int32_t>::max();
  std::string at_most{};  ///< Another dimension, whose length this one never exceeds.
};

/// What a kernel takes. Cases are built within it.
struct Supports {
  std::map<std::string, Range> dimensions;  ///< By name: "M", "N", "K", ...
  bool strided = true;                      ///< Rows with gaps between them.
  bool nan = true;                          ///< NaN and Inf inputs.
  bool promises_strides = false;            ///< To refuse gaps between rows is a failure.
  std::set<std::string> waived{};           ///< Kinds of probe that are left out.
  double magnitude = std::numeric_limits<double>::infinity();  ///< Of the largest finite input.
};

/// Which cases to make.
struct Request {
  std::string kernel;
  std::string arch;
  std::vector<std::string> shapes;  ///< "6x576x7168" or "M=6,N=576,K=7168". None: the level's own.
  Keys keys;
  Level level = Level::standard;
  uint64_t seed = 1;
  std::filesystem::path checkpoint;  ///< A safetensors file or model folder with real weights.
  Supports supports;
  std::shared_ptr<const Profile> profile{};  ///< For each case.
};

/// A case whose tensors are not built yet.
struct PlannedCase {
  std::string name;
  std::function<Case()> make;  ///< Inputs only, with the same bytes on every machine.
  std::string probe{};         ///< Its kind, such as "realistic".
  Shape shape{};
  /// Its shape is from the covering design (see docs/cases.md#shapes), and not from a list. A run
  /// that cannot afford all of these leaves out the large ones, and says so.
  bool is_covering = false;
};

/// Throws Error.
std::vector<PlannedCase> plan(const Request& request);

}  // namespace fp8check
