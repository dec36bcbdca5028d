// Checkpoints of each family, and case files that lie.
#include <fmt/format.h>

#include <cmath>

#include "core/checkpoint.h"
#include "io/file.h"
#include "io/safetensors.h"
#include "tools/command.h"

namespace fp8check::testing::files_test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Tensors = std::map<std::string, Tensor>;

constexpr int64_t kMostBytes = 100'000'000;

class Files : public Command {
 protected:
  // A safetensors file with this header and `data` zero bytes, which take no room on the disk.
  [[nodiscard]] std::string raw(const std::string& header, uint64_t data, uint64_t lie = 0) const {
    const uint64_t length = lie != 0 ? lie : header.size();
    const std::string file =
        written("raw.safetensors", std::string(reinterpret_cast<const char*>(&length), 8) + header);
    fs::resize_file(file, 8 + header.size() + data);
    return file;
  }

  // The shell's own limit on CPU time stands for a stopwatch, which a busy machine would upset.
  void expect_cheap(int status, const std::string& arguments, const std::string& said) const {
    int64_t peak = 0;
#ifdef __SANITIZE_ADDRESS__
    EXPECT_EQ(finish(start(arguments)), status);
#else
    EXPECT_EQ(finish(start(arguments, "ulimit -t 1"), &peak), status) << said;
#endif
    EXPECT_LT(peak, kMostBytes) << said;
    EXPECT_THAT(read_text(path("log")), HasSubstr(said));
  }
};

std::string entry(const char* name, const char* type, const std::string& shape, uint64_t from,
                  uint64_t to) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, type,
                     shape, from, to);
}

std::string header_of(const char* kernel, const std::vector<std::string>& entries) {
  return fmt::format(R"({{"__metadata__":{{"kernel":"{}","arch":"sm_90"}},{}}})", kernel,
                     fmt::join(entries, ","));
}

TEST_F(Files, ALyingHeaderIsRefusedCheaply) {
  const auto refused = [&](const std::string& file, const char* cause) {
    expect_cheap(2, "verify " + file, cause);
  };
  const auto with = [&](const std::vector<std::string>& entries, uint64_t data) {
    return raw(header_of("blockscale", entries), data);
  };
  refused(raw("{}", 0, UINT64_MAX), "claims a header of");
  refused(raw("{}", 1ULL << 32, 1ULL << 31), "the limit is 1048576");
  refused(raw(std::string(1 << 20, '['), 0), "nested too deeply");
  refused(with({entry("a", "U8", "8", 0, 8), entry("b", "U8", "8", 4, 12)}, 12), "overlaps");
  refused(with({entry("a", "U8", "4", 0, 4), entry("a", "U8", "4", 0, 4)}, 4), "two entries");
  refused(with({entry("a", "U8", "8", 8, 0)}, 8), "no range");
  refused(with({entry("a", "U8", "8", UINT64_MAX - 3, 4)}, 8), "data_offsets");
  refused(with({entry("a", "U8", "1099511627776", 0, 1ULL << 40)}, 8), "truncated");
  refused(with({entry("a", "F32", "4294967296,4294967296", 0, 0)}, 0), "tensor 'a'");
  refused(with({entry("a", "U8", "-1", 0, 0)}, 0), "shape");

  // Each tensor is out of line, and would have to be copied.
  std::vector<std::string> copies;
  for (int i = 0; i < 64; ++i) {
    copies.push_back(entry(std::to_string(i).c_str(), "F32", "67108864", 1, 1 + (1 << 28)));
  }
  std::string header = header_of("blockscale", copies);
  header.resize(1 << 14, ' ');
  refused(raw(header, 1 + (1 << 28)), "the one before it");
}

TEST_F(Files, AbsurdSizesAreRefusedCheaply) {
  const auto product = [&](uint64_t rows, uint64_t k) {
    const std::string shape = fmt::format("{},{}", rows, k);
    const uint64_t bytes = 2 * rows * k;
    return raw(header_of("a16w16", {entry("a", "BF16", shape, 0, bytes),
                                    entry("b", "BF16", shape, bytes, 2 * bytes)}),
               2 * bytes);
  };
  for (const std::string& command : {std::string("verify "), std::string("run --backend emulated "),
                                     "reference --out " + path("out") + " "}) {
    expect_cheap(2, command + product(2'000'000'000, 0), "absurd shape");
    expect_cheap(2, command + product(1'000'000, 0), "the limit for it");
    expect_cheap(2, command + product(100'000, 1), "the limit for it");
  }
}

class Model : public Files {
 protected:
  // The last blocks are partial.
  static constexpr int64_t kN = 160;
  static constexpr int64_t kK = 288;

  // Every code but the NaNs.
  static Tensor codes() {
    Tensor weight(Dtype::e4m3fn, {kN, kK});
    for (int64_t i = 0; i < weight.size(); ++i) weight.set_code(i, i % 127 + 128 * (i % 2));
    return weight;
  }

  static Tensor scales(Dtype dtype, const Shape& shape, double base = 1.25) {
    Tensor all(dtype, shape);
    for (int64_t i = 0; i < all.size(); ++i) all.set_value(i, std::ldexp(base, -3 - i % 7));
    return all;
  }

  // One shard for each tensor.
  void write_model(const Tensors& tensors, const std::string& scheme = "{}") const {
    fs::remove_all(path("model"));
    fs::create_directory(path("model"));
    std::vector<std::string> index;
    for (const auto& [name, tensor] : tensors) {
      const std::string shard = fmt::format("model-{}.safetensors", index.size());
      write_safetensors({{{"format", "pt"}}, {{name, tensor}}, {}}, path("model/" + shard));
      index.push_back(fmt::format(R"("{}": "{}")", name, shard));
    }
    write_file(path("model/model.safetensors.index.json"),
               {fmt::format(R"({{"weight_map": {{{}}}}})", fmt::join(index, ", "))});
    write_file(path("model/config.json"), {R"({"quantization_config": )", scheme, "}"});
    write_file(path("model/stale.safetensors"), {"not in the index"});
  }

  // The case that the model gives, on which the built-in kernel must pass.
  [[nodiscard]] Case passing_case(const std::string& kernel, const Keys& keys = {},
                                  const std::string& arch = "sm_90") const {
    Request request = request_for(kernel, arch, {"2x32x128"}, keys);
    request.checkpoint = path("model");
    Case made = case_of_kind(request, "checkpoint");
    const Verdict verdict = Subject::backend("emulated", arch).run(made);
    EXPECT_EQ(verdict.status, Status::pass) << text_of(verdict);
    return made;
  }

  static void expect_own(const Case& made, const Tensor& stored_scales) {
    EXPECT_TRUE(bytes_of(made.tensors.at("b")) == bytes_of(codes()));
    const Tensor& used = made.tensors.at("b_scale");
    ASSERT_EQ(used.size(), stored_scales.size());
    for (int64_t i = 0; i < used.size(); ++i) ASSERT_EQ(used.value(i), stored_scales.value(i));
  }

  [[nodiscard]] Names warnings(const std::string& kernel, const Keys& keys = {},
                               const std::string& where = "model") const {
    Request request = request_for(kernel, "sm_90", {}, keys);
    request.checkpoint = path(where);
    return checkpoint_warnings(request);
  }

  [[nodiscard]] std::string command() const {
    return "--kernel blockscale --arch sm_90 --backend emulated --level quick --checkpoint " +
           path("model");
  }
};

TEST_F(Model, DeepSeekV3AndQwen3) {
  for (const Tensor& stored :
       {scales(Dtype::f32, {2, 3}), scales(Dtype::bf16, {2, 3}), scales(Dtype::f32, {2, 3}, 1)}) {
    write_model({{"up.weight", codes()}, {"up.weight_scale_inv", stored}},
                R"({"quant_method": "fp8", "weight_block_size": [128, 128]})");
    expect_own(passing_case("blockscale"), stored);
  }
  EXPECT_THAT(expect_status(0, command() + " --case blockscale-checkpoint-48x160x288"),
              HasSubstr("1 case passed"));
}

TEST_F(Model, DeepSeekV41) {
  const Tensor stored = scales(Dtype::e8m0, {5, 9}, 1);
  for (const Dtype label : {Dtype::e8m0, Dtype::uint8}) {
    write_model({{"wq.weight", codes()},
                 {"wq.scale", stored.view(label, stored.shape())},
                 {"experts.0.weight", Tensor(Dtype::int8, {64, 32})},  // FP4
                 {"experts.0.scale", scales(Dtype::e8m0, {64, 2}, 1)}},
                R"({"weight_block_size": [32, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4"})");
    expect_own(passing_case("mxfp8"), stored);
  }
}

TEST_F(Model, PerTensorAndModelOpt) {
  for (const Shape& scalar : {Shape{}, Shape{1}}) {
    const Tensor stored = scales(Dtype::f32, scalar);
    write_model({{"q.weight", codes()},
                 {"q.weight_scale", stored},
                 {"q.input_scale", scales(Dtype::f32, scalar, 3)},
                 {"k_scale", stored}});
    fs::remove(path("model/config.json"));
    const Case made = passing_case("a8w8", {{"a_scale_per", "tensor"}, {"b_scale_per", "tensor"}});
    expect_own(made, stored);
    EXPECT_EQ(made.tensors.at("a_scale").value(0), 0.375);
  }
}

TEST_F(Model, CompressedTensors) {
  const Tensor by_channel = scales(Dtype::bf16, {kN, 1});
  write_model({{"q.weight", codes()}, {"q.weight_scale", by_channel}});
  expect_own(passing_case("a8w8"), by_channel);

  // Only the config tells these blocks from blocks of 128, which a kernel could take as they are.
  const Tensor by_block = scales(Dtype::f32, {2, 3});
  const Tensors tensors{{"q.weight", codes()}, {"q.weight_scale", by_block}};
  const auto scheme = [](int length) {
    return fmt::format(
        R"({{"config_groups": {{"g": {{"weights": {{"block_structure": [{0}, {0}]}}}}}}}})",
        length);
  };
  write_model(tensors, scheme(128));
  expect_own(passing_case("blockscale"), by_block);
  write_model(tensors, scheme(96));
  const Case again = passing_case("blockscale");
  const double real = codes().value(100 * kK + 100) * by_block.value(4);
  EXPECT_NEAR(again.tensors.at("b").value(100 * kK + 100) * again.tensors.at("b_scale").value(0),
              real, std::abs(real) / 16);
}

TEST_F(Model, Int8IsUsedAsStored) {
  Tensor weight(Dtype::int8, {kN, kK});
  for (int64_t i = 0; i < weight.size(); ++i) weight.set_code(i, i % 256);
  for (const Shape& shape : {Shape{kN, 1}, Shape{kN}, Shape{1}}) {
    const Tensor stored = scales(Dtype::f32, shape);
    write_model({{"up.weight", weight},
                 {"up.weight_scale", stored},
                 {"up.weight_zero_point", Tensor(Dtype::int8, shape)},
                 {"router.weight", Tensor(Dtype::f16, {8, kK})}});
    const Keys keys{{"a_dtype", "int8"}, {"b_scale_per", shape[0] == 1 ? "tensor" : "channel"}};
    const Case made = passing_case("a8w8", keys);
    EXPECT_TRUE(bytes_of(made.tensors.at("b")) == bytes_of(weight));
    EXPECT_TRUE(bytes_of(made.tensors.at("b_scale")) == bytes_of(stored));
    EXPECT_THAT(warnings("a8w8", keys), IsEmpty());
  }
  EXPECT_THAT(warnings("a8w8"), ElementsAre(HasSubstr("int8 weights are converted to this "
                                                      "contract's e4m3fn; --kernel a8w8 --set")));
}

TEST_F(Model, WeightsThatAreNotUsedAreNamed) {
  const Tensor bytes(Dtype::int8, {64, 32});
  const Tensor by_channel = scales(Dtype::f32, {64, 1});
  const std::vector<std::pair<Tensors, std::string>> unusable{
      {{{"l.7.weight", bytes}, {"l.7.scale", scales(Dtype::e8m0, {64, 2}, 1)}}, "how FP4"},
      {{{"l.7.weight", bytes}, {"l.7.SCB", scales(Dtype::f32, {64})}}, "no weight_scale"},
      {{{"l.7.weight", bytes},
        {"l.7.weight_scale", by_channel},
        {"l.7.weight_zero_point", scales(Dtype::int8, {64, 1}, 512)}},
       "zero point"},
      {{{"l.7.weight", Tensor(Dtype::uint8, {64, 32})},
        {"l.7.weight_scale", scales(Dtype::e4m3fn, {64, 4})}},
       "packed into uint8"},
      {{{"l.7.qweight", Tensor(Dtype::int32, {64, 8})},
        {"l.7.qzeros", Tensor(Dtype::int32, {1, 8})},
        {"l.7.scales", scales(Dtype::f16, {1, 64})}},
       "packed into int32"},
      {{{"l.7.gate_up_proj", Tensor(Dtype::bf16, {2, 64, 32})},
        {"l.7.gate_up_proj_bias", Tensor(Dtype::bf16, {2, 64})}},
       "stacked 16-bit experts"}};
  for (auto [tensors, cause] : unusable) {
    write_model(tensors);
    expect_refusal(command(), cause);
    tensors["l.7.mlp.gate.weight"] = Tensor(Dtype::bf16, {8, kK});
    write_model(tensors);
    EXPECT_THAT(expect_status(2, command()), AllOf(HasSubstr("but a router's"), HasSubstr(cause)));
    tensors.insert({{"q.weight", codes()}, {"q.weight_scale", scales(Dtype::f32, {1})}});
    write_model(tensors);
    EXPECT_THAT(warnings("a8w8"),
                ElementsAre(AllOf(HasSubstr(cause), HasSubstr("(1 in all): l.N."))));
  }
  expect_refusal("gen --kernel a8w8 --arch cpu --out " + path("cases") + " --checkpoint " +
                     raw("{" + entry("w.weight", "F4", "4,4", 0, 8) + "}", 8),
                 "of type F4 are not used (1 in all): w.weight");
}

TEST_F(Model, OneShardNamesWhatItLacksAndWhatIsGuessed) {
  const Tensors tensors{{"q.weight", codes()},
                        {"q.weight_scale_inv", scales(Dtype::f32, {2, 3})},
                        {"up.weight", codes()}};
  write_safetensors({{}, tensors, {}}, path("shard.safetensors"));
  EXPECT_THAT(warnings("blockscale", {}, "shard.safetensors"),
              ElementsAre(AllOf(HasSubstr("without scales"), HasSubstr("up.weight")),
                          HasSubstr("guessed from the scales' shape: q.weight")));
}

TEST_F(Model, TheBlockIsReadFromAConfigAsPythonSavesIt) {
  const Tensor stored = scales(Dtype::f32, {2, 3});
  write_model({{"q.weight", codes()}, {"q.weight_scale", stored}});
  const auto block_with = [&](const char* config) {
    write_file(path("model/config.json"), {config});
    return Checkpoint(path("model")).varied(1).at(0).block;
  };
  EXPECT_EQ(block_with(R"({"limit": [NaN, Infinity, -Infinity],
                           "quantization_config": {"weight_block_size": [96, 96]}})"),
            (Shape{96, 96}));
  EXPECT_EQ(block_with(R"({"compression_config": {"config_groups":
                           {"g": {"weights": {"block_structure": [96, 96]}}}}})"),
            (Shape{96, 96}));
  write_file(path("model/config.json"), {R"({"quantization_config": )"});
  expect_refusal(command(), "config.json: it is not JSON");
}

TEST_F(Model, IsFoundFromItsIndexOrInAHubCache) {
  write_model({{"up.weight", codes()}, {"up.weight_scale", scales(Dtype::f32, {1})}});
  const auto first_in = [&](const std::string& where) {
    return Checkpoint(path(where)).varied(1).at(0).name;
  };
  EXPECT_EQ(first_in("model/model.safetensors.index.json"), "up.weight");
  EXPECT_EQ(first_in("model/config.json"), "up.weight");

  const std::string repository = "home/hub/models--a--b";
  fs::create_directories(path(repository + "/snapshots"));
  fs::create_directories(path("home/hub/datasets--c--d"));
  fs::rename(path("model"), path(repository + "/snapshots/f00d"));
  EXPECT_EQ(first_in("home"), "up.weight");
  fs::create_directories(path(repository + "/snapshots/0123"));
  const std::string command = "--kernel a8w8 --arch sm_90 --backend emulated --checkpoint ";
  expect_refusal(command + path(repository), "2 snapshots; name the folder of one: 0123, f00d");
  fs::create_directories(path(repository + "/refs"));
  write_file(path(repository + "/refs/main"), {"f00d"});
  EXPECT_EQ(first_in(repository + "/"), "up.weight");
  fs::create_directories(path("home/hub/models--a--c"));
  expect_refusal(command + path("home/hub"), "models--a--b, models--a--c");
  expect_refusal(command + path("home/hub/models--a--c"), "holds no .safetensors file");
}

TEST_F(Model, KeepsEveryValueInFnuz) {
  const Tensor stored = scales(Dtype::f32, {2, 3});
  const Tensor weight = codes();
  write_model({{"up.weight", weight}, {"up.weight_scale_inv", stored}});
  const Case made = passing_case("blockscale", {}, "gfx942");
  ASSERT_EQ(made.tensors.at("b").dtype(), Dtype::e4m3fnuz);
  for (int64_t i = 0; i < weight.size(); ++i) {
    const int64_t block = i / kK / 128 * 3 + i % kK / 128;
    ASSERT_EQ(made.tensors.at("b").value(i) * made.tensors.at("b_scale").value(block),
              weight.value(i) * stored.value(block));
  }
}

TEST_F(Model, ReadsLittleOfAHugeShard) {
  constexpr uint64_t kBytes = 1ULL << 34;
  const std::string shard =
      raw(fmt::format("{{{},{}}}", entry("w.weight_scale", "F32", "", 0, 4),
                      entry("w.weight", "F8_E4M3", "67108864,256", 4, 4 + kBytes)),
          4 + kBytes);
  expect_cheap(0,
               fmt::format("gen --kernel a8w8 --arch sm_90 --level quick --checkpoint {} --out {} "
                           "--case a8w8-checkpoint-48x512x256",
                           shard, path("cases")),
               "wrote 1 case");
}

TEST_F(Model, SaysWhatIsWrong) {
  write_model({{"up.weight", codes()}});
  expect_refusal(command(), "'up.weight' has no scales");
  write_model({{"up.weight", codes()}, {"up.weight_scale", scales(Dtype::f32, {7})}});
  expect_refusal(command(), "cannot cover");
  write_model({{"up.weight", codes()}, {"up.weight_scale", scales(Dtype::f32, {1}, NAN)}});
  expect_refusal(command(), "a scale of nan");
  write_file(path("model/model-1.safetensors"), {"version https://git-lfs.github.com/spec/v1\n"});
  expect_refusal(command(), "git lfs pull");
  fs::remove(path("model/model-1.safetensors"));
  expect_refusal(command(), "model-1.safetensors, which is missing");
  write_file(path("model/model.safetensors.index.json"), {R"({"weight_map": {"w": "../x"}})"});
  expect_refusal(command(), "no file of its folder");
}

}  // namespace
}  // namespace fp8check::testing::files_test
