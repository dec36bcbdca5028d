// A call that one built-in kernel makes to another, on some of its own tensors and on scratch.
#pragma once

#include <list>
#include <map>
#include <vector>

#include "kernels/launch.h"

namespace fp8check::device {

// Contiguous scratch for `count` matrices.
class ScratchTensor {
 public:
  ScratchTensor(Format format, int64_t count, int64_t rows, int64_t columns)
      : memory_(count * rows * columns * bytes_in(format)), batch_{} {
    const int64_t size = bytes_in(format);
    batch_.first = {memory_.data(), format, rows, columns, columns * size, size};
    batch_.count = batch_.shape[0] = count;
    batch_.leading = 1;
    batch_.strides[0] = rows * columns * size;
  }
  [[nodiscard]] const Batch& batch() const { return batch_; }
  [[nodiscard]] const Matrix& matrix() const { return batch_.first; }

 private:
  Scratch memory_;
  Batch batch_;
};

// It starts with the outer call's tensors and keys.
class Subcall {
 public:
  Subcall(const Call& outer, std::string kernel) : outer_(outer), kernel_(std::move(kernel)) {
    const fp8check_call& raw = outer.raw();
    for (size_t i = 0; i < raw.tensor_count; ++i) tensors_[raw.tensors[i].name] = raw.tensors[i];
    for (size_t i = 0; i < raw.key_count; ++i) keys[raw.keys[i].key] = raw.keys[i].value;
  }

  void set(const char* name, const ScratchTensor& tensor) {
    const Batch& all = tensor.batch();
    const Matrix& first = all.first;
    const int64_t* numbers =
        numbers_
            .emplace_back(std::vector<int64_t>{all.count, first.rows, first.columns, all.strides[0],
                                               first.row_stride, first.column_stride})
            .data();
    const char* dtype = dtypes_.emplace_back(name_of(first.format)).c_str();
    tensors_[name] = {name, dtype, 3, numbers, numbers + 3, first.data};
  }

  void run() const {
    std::vector<fp8check_tensor> tensors;
    tensors.reserve(tensors_.size());
    for (const auto& entry : tensors_) tensors.push_back(entry.second);
    std::vector<fp8check_setting> settings;
    settings.reserve(keys.size());
    for (const auto& [key, value] : keys) settings.push_back({key.c_str(), value.c_str()});
    fp8check_call raw = outer_.raw();
    raw.kernel = kernel_.c_str();
    raw.tensor_count = tensors.size();
    raw.tensors = tensors.data();
    raw.key_count = settings.size();
    raw.keys = settings.data();
    run_operation(outer_.with(raw));
  }

  std::map<std::string, std::string> keys;

 private:
  const Call& outer_;
  std::string kernel_;
  std::map<std::string, fp8check_tensor> tensors_;
  std::list<std::string> dtypes_;
  std::list<std::vector<int64_t>> numbers_;  // shapes and strides
};

}  // namespace fp8check::device
