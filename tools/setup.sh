# shellcheck shell=bash
# Installs what is missing and builds, for tools/run, tools/test and .ci/. Prints only to stderr.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${FP8CHECK_BUILD_DIR:-$root/build}
cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)

say() { echo "fp8check: $*" >&2; }

# Status 3 is the command's "could not run". Status 1 would blame the kernel.
give_up() {
  say "$*"
  exit 3
}

have_header() {
  local prefix prefixes
  IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}:${CONDA_PREFIX:-}:/usr/local:/usr"
  for prefix in "${prefixes[@]}"; do
    [[ -n $prefix && -e $prefix/include/$1 ]] && return
  done
  return 1
}

# Each argument is PACKAGE:PROGRAM or PACKAGE:FOLDER/HEADER. Prints the packages that are absent.
missing() {
  local entry sign
  for entry; do
    sign=${entry#*:}
    if [[ $sign == */* ]]; then have_header "$sign"; else command -v "$sign" >/dev/null; fi ||
      echo "${entry%%:*}"
  done
}

as_root() {
  if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi
}

have_apt() { [[ -e /etc/debian_version ]] && command -v apt-get >/dev/null; }

# Each argument is a package, or PREFERRED|OTHERWISE.
apt_install() {
  local package packages=() wait=(-o DPkg::Lock::Timeout=300)
  [[ $EUID == 0 ]] || command -v sudo >/dev/null || return
  # One unreachable source fails the update, though the others may have all that is needed.
  [[ -n ${apt_updated:-} ]] || as_root apt-get "${wait[@]}" -qq update >&2 || true
  apt_updated=1
  for package; do
    if apt-cache show "${package%|*}" 2>/dev/null | grep '^Version' >/dev/null; then
      packages+=("${package%|*}")
    else
      packages+=("${package#*|}")
    fi
  done
  say "installing with apt-get: ${packages[*]}"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get "${wait[@]}" -qq install \
    --no-install-recommends "${packages[@]}" >/dev/null </dev/null && installed=1
}

need() {
  local absent
  mapfile -t absent < <(missing "$@")
  ((${#absent[@]})) || return 0
  have_apt || give_up "install these, given by their Debian names: ${absent[*]#*|}" \
    "(libraries are looked for in /usr, /usr/local and \$CMAKE_PREFIX_PATH)"
  apt_install "${absent[@]}" || give_up "as root, run: apt-get install ${absent[*]#*|}"
}

# The same for what the build can do without. The first argument says what is lost.
want() {
  local absent
  mapfile -t absent < <(missing "${@:2}")
  ((${#absent[@]})) || return 0
  if ! have_apt || ! apt_install "${absent[@]}"; then say "going on without $1"; fi
}

need_build_tools() {
  local ninja=()
  have_apt && ninja=(ninja-build:ninja)
  need "g++:${CXX:-c++}" cmake:cmake "${ninja[@]}" libeigen3-dev:eigen3/Eigen/Core \
    'libboost-context1.81-dev|libboost-context-dev:boost/context/fiber.hpp' \
    libhwy-dev:hwy/highway.h libtbb-dev:oneapi/tbb.h libfmt-dev:fmt/format.h \
    nlohmann-json3-dev:nlohmann/json.hpp libcli11-dev:CLI/CLI.hpp "$@"
}

test_libraries=(libgtest-dev:gtest/gtest.h libgmock-dev:gmock/gmock.h
  librapidcheck-dev:rapidcheck/Gen.h)
hip_compiler=(clang-22:clang++-22 lld-22:ld.lld-22 llvm-22:llvm-objdump-22
  clang-tools-22:clang-offload-bundler-22 libamdhip64-dev:hip/hip_runtime.h)

# The folder of the ROCm to build with, if there is one. The build folder remembers $ROCM_PATH.
rocm_root() {
  local folder
  for folder in "${ROCM_PATH:-}" "$(cached ROCM_PATH)" /opt/rocm; do
    [[ -n $folder && -e $folder/include/hip/hip_runtime.h ]] || continue
    (cd "$folder" && pwd)
    return
  done
}

# After ROCm arrives, moves or is upgraded, the AMD back end would ask for the wrong libamdhip64.
forget_other_rocm() {
  local now=
  [[ -z $1 ]] || now=$(echo "$1"; readlink -f "$1"/lib*/libamdhip64.so* || true)
  [[ $now != "$(cat "$build/rocm.txt" 2>/dev/null)" ]] || return 0
  rm -f "$build/libfp8check-hip.so" "$build"/device/hip-*.o
  mkdir -p "$build" 2>/dev/null && echo "$now" >"$build/rocm.txt" || true
  installed=1
}

# Each argument is a CMake option, NAME=VALUE. Does nothing if the build folder has them all.
configure() {
  local option stale=${installed:-} generator=() log=$build/configure.log
  if [[ ! -e $build/CMakeCache.txt ]]; then
    command -v ninja >/dev/null && generator=(-G Ninja)
  fi
  is_configured || stale=1
  for option; do
    grep -qsx "${option%%[:=]*}:[A-Z]*=${option#*=}" "$build/CMakeCache.txt" || stale=1
  done
  [[ -n $stale ]] || return 0
  say "configuring $build"
  mkdir -p "$build" || give_up "set FP8CHECK_BUILD_DIR to a folder that can be written"
  if ! cmake -S "$root" -B "$build" "${generator[@]}" "${@/#/-D}" >"$log" </dev/null; then
    rm -f "$build/build.ninja" "$build/Makefile"
    give_up "CMake failed; its log is $log"
  fi
  sed -n 's/^-- \(.* back ends\?: \)/fp8check: \1/p' "$log" >&2
}

is_configured() { [[ -e $build/build.ninja || -e $build/Makefile ]]; }

# The archs of this machine's GPUs. The AMD driver lists a version, in which 90500 is gfx950.
gpus_present() {
  local version
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    sed -n 's/^\([0-9]*\)\.\([0-9]\)$/sm_\1\2/p' || true
  for version in $(awk '$1 == "gfx_target_version" && $2 > 0 { print $2 }' \
    "${FP8CHECK_SYSFS:-/sys}"/class/kfd/kfd/topology/nodes/*/properties 2>/dev/null); do
    printf 'gfx%d%x%x\n' $((version / 10000)) $((version / 100 % 100)) $((version % 100))
  done
}

# The value of a CMake option that the build folder remembers.
cached() { sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt" 2>/dev/null || true; }

# Configures with the options after the first argument. GPU code is built for the archs in that
# argument, for those of the GPUs that are present, and for those that the folder had before.
configure_for_gpus() {
  local buildable before targets rocm options=("${@:2}")
  buildable=$(sed -n 's/^set(buildable "\(.*\)")$/\1/p' "$root/device/backends/gpu.cmake")
  for targets in ${1//,/ }; do
    [[ $targets =~ ^($buildable|all|none)$ ]] || give_up "there is no GPU target '$targets';" \
      "there are: sm_80 and every later one, gfx942, gfx950, gfx1200, gfx1201 and all"
  done
  before=$(cached FP8CHECK_GPU_TARGETS)
  targets=$({ gpus_present; tr , '\n' <<<"$before,$1"; } | grep -xE "$buildable|all" |
    sort -u | paste -sd,) || true
  # `all` has the archs with a model, so only the others are named beside it.
  if [[ ,$targets, == *,all,* ]]; then
    targets=$(tr , '\n' <<<"$targets" | grep -vxF "$(sed -n 's/^set(modelled \(.*\))$/\1/p' \
      "$root/device/backends/gpu.cmake" | xargs -n1)" | paste -sd,)
  fi
  if [[ $targets =~ gfx|all ]]; then
    rocm=$(rocm_root)
    if [[ -n ${ROCM_PATH:-} && ! -e $ROCM_PATH/include/hip/hip_runtime.h ]]; then
      say "ROCM_PATH is $ROCM_PATH, which has no include/hip/hip_runtime.h"
    fi
    # An installed CUDA is used and never installed. The HIP compiler is installed for a new target.
    [[ -n $rocm || $targets == "$before" ]] || want "the AMD back end" "${hip_compiler[@]}"
    [[ -z $rocm ]] || options+=("ROCM_PATH:PATH=$rocm")
    forget_other_rocm "$rocm"
  fi
  # A toolkit may have arrived since a back end was left out.
  if grep -qs 'back ends\?: not built' "$build/configure.log"; then installed=1; fi
  configure "FP8CHECK_GPU_TARGETS=${targets:-none}" "${options[@]}"
}

# A build's output, without the lines that say nothing happened. A terminal gets one progress line.
show_progress() {
  local line step='^\[[ 0-9/%]+\]' shown=
  while IFS= read -r line; do
    case $line in *'Re-checking globbed'* | *'no work to do'* | *'Built target'*) continue ;; esac
    [[ -z $shown ]] || printf '\r\033[K'
    shown=
    if [[ -t 1 && $line =~ $step ]]; then
      printf 'fp8check: building %s' "${BASH_REMATCH[0]}"
      shown=1
    else
      echo "$line"
    fi
  done
  [[ -z $shown ]] || printf '\r\033[K'
}

build_target() {
  cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$cores}" --target "$1" \
    2>&1 </dev/null | show_progress >&2 || give_up "the build failed"
}

# Runs a function while no other script works in this checkout, as shards of one sweep would.
alone() {
  {
    if command -v flock >/dev/null; then flock 9 || true; fi
    "$@" 9<&-
  } 9<"$root/CMakeLists.txt"
}
