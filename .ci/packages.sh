# shellcheck shell=bash
# What CI needs beyond tools/test. Source tools/setup.sh first.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/fp8check
venv=$cache/lint-venv
torch_python=$cache/torch/bin/python
fms_path=$cache/torch/fms
ray_path=$cache/torch/ray
ci_options=(FP8CHECK_WERROR=ON FP8CHECK_BENCHMARKS=ON FP8CHECK_GPU_TARGETS=all)

# Formatters and linters change their minds between versions, so each is pinned.
need_ci_packages() {
  local hip=("${hip_compiler[@]}")
  [[ -z $(rocm_root) ]] || hip=()
  need_build_tools "${test_libraries[@]}" "${hip[@]}" ccache:ccache python3:python3 \
    clang-format-14:clang-format-14 clang-tidy-22:clang-tidy-22 \
    libbenchmark-dev:benchmark/benchmark.h
}

need_fuzzer() {
  need clang-22:clang++-22
  [[ -e $(clang++-22 -print-file-name=include)/fuzzer/FuzzedDataProvider.h ]] ||
    apt_install libclang-rt-22-dev
}

need_python() {
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
  python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' \
    2>/dev/null || apt_install python3-dev
}

need_python_tools() {
  local packages=(ruff==0.17.8 mypy==2.5.0 numpy==2.4.6 nanobind==3.1.0)
  [[ $(cat "$venv/packages" 2>/dev/null) != "${packages[*]}" ]] || return 0
  need_python
  say "installing with pip into $venv: ${packages[*]}"
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check "${packages[@]}"
  echo "${packages[*]}" >"$venv/packages"
}

# Sets `packaging` to the programs of an environment that is made from this Python.
need_packaging_tools() {
  local packages=(build==1.6.1 auditwheel==6.8.2 patchelf==0.19.3.0 twine==7.0.0) folder wanted
  folder=$cache/packaging-$("$1" -c 'import sys; print(sys.implementation.cache_tag)')
  wanted="$("$1" -c 'import sys; print(sys.base_prefix)') ${packages[*]}"
  packaging=$folder/bin
  [[ $(cat "$folder/packages" 2>/dev/null) != "$wanted" ]] || return 0
  say "installing with pip into $folder: ${packages[*]}"
  "$1" -m venv --clear "$folder"
  "$packaging/pip" install --quiet --disable-pip-version-check --no-compile "${packages[@]}"
  echo "$wanted" >"$folder/packages"
}

# PyPI's torch brings gigabytes of CUDA with it, and conda-forge's CPU build does not.
need_torch() {
  local folder=$cache/torch packages=(ml_dtypes pytest pytest-xdist torchao==0.18.0)
  local wanted=${packages[*]}
  [[ $(cat "$folder/packages" 2>/dev/null) != "$wanted" ]] || return 0
  say "installing torch into $folder"
  rm -rf "$folder"
  if ! command -v micromamba >/dev/null || ! micromamba create --yes --quiet --prefix "$folder" \
    --channel conda-forge python=3.12 pip 'pytorch=2.13=cpu_generic*' >&2; then
    python3 -m venv "$folder"
    packages+=(torch)
  fi
  "$torch_python" -m pip install --quiet --disable-pip-version-check "${packages[@]}"
  echo "$wanted" >"$folder/packages"
}

# FMS needs an older torchao than the other tests do, so it has a folder for PYTHONPATH. It imports
# transformers and pandas at once, and nothing else that it depends on is needed.
need_fms() {
  [[ ! -e $fms_path/complete ]] || return 0
  say "installing FMS into $fms_path"
  rm -rf "$fms_path"
  local install=("$torch_python" -m pip install --quiet --disable-pip-version-check --no-compile)
  "${install[@]}" transformers==5.12.1 pandas pkginfo
  "${install[@]}" --no-deps --target "$fms_path" \
    fms-model-optimizer==0.8.7 ibm-fms==1.13.1 torchao==0.11.0
  touch "$fms_path/complete"
}

# Before changing the version, see that property_tests/python/ray_cluster.py still turns off all
# of Ray's requests to other machines.
need_ray() {
  local wanted=ray==2.61.0
  [[ $(cat "$ray_path/packages" 2>/dev/null) != "$wanted" ]] || return 0
  say "installing Ray into $ray_path"
  rm -rf "$ray_path"
  "$torch_python" -m pip install --quiet --disable-pip-version-check --no-compile \
    --target "$ray_path" "$wanted"
  echo "$wanted" >"$ray_path/packages"
}
