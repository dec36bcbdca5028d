# The licence notices of other people's code in a wheel, copied from the packages that it is built
# with into .dist-info/licenses/third-party/NAME/.

# Sets `files` to the copyright file of the Debian package that owns a path, if one does.
function(fp8check_debian_notice path)
  execute_process(COMMAND dpkg-query --search ${path} OUTPUT_VARIABLE owner ERROR_QUIET)
  string(REGEX MATCH "^[^:,]+" owner "${owner}")
  file(GLOB files /usr/share/doc/${owner}/copyright)
  if(files)
    # Such a file has the text of every licence that applies here, but only refers to Apache's.
    file(STRINGS ${files} apache REGEX common-licenses/Apache-2.0)
    if(apache)
      list(APPEND files /usr/share/common-licenses/Apache-2.0)
    endif()
  endif()
  set(files ${files} PARENT_SCOPE)
endfunction()

# A notice is FP8CHECK_NOTICE_<name>; or else is in the release that was downloaded under this name;
# or else matches one of the GLOB patterns; or else is that of the package which installed OWNER_OF.
function(fp8check_notice name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" OWNER_OF GLOB)
  FetchContent_GetProperties(${name} SOURCE_DIR downloaded)
  set(files ${FP8CHECK_NOTICE_${name}})
  if(NOT files AND downloaded)
    file(GLOB files ${downloaded}/LICENSE* ${downloaded}/COPYING* ${downloaded}/third-party-programs*)
  elseif(NOT files AND arg_GLOB)
    file(GLOB files LIST_DIRECTORIES false ${arg_GLOB})
  endif()
  if(NOT files AND arg_OWNER_OF)
    fp8check_debian_notice(${arg_OWNER_OF})
  endif()
  if(NOT files AND FP8CHECK_FOR_AUDITWHEEL)
    message(SEND_ERROR "No licence notice of ${name} was found. Set FP8CHECK_NOTICE_${name} to it.")
  endif()
  foreach(file IN LISTS files)
    file(REAL_PATH ${file} file)
    install(FILES ${file} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/third-party/${name}
      COMPONENT wheel)
  endforeach()
endfunction()

fp8check_notice(eigen OWNER_OF ${Eigen3_DIR})
fp8check_notice(json OWNER_OF ${nlohmann_json_DIR})
fp8check_notice(cli11 OWNER_OF ${CLI11_DIR})
fp8check_notice(fmt OWNER_OF ${fmt_DIR})
fp8check_notice(highway OWNER_OF ${hwy_DIR})
fp8check_notice(tbb OWNER_OF ${TBB_DIR})
fp8check_notice(boost OWNER_OF ${boost_context_DIR})
fp8check_notice(nanobind GLOB ${NB_DIR}/../nanobind-*.dist-info/licenses/*)

# nanobind ships robin-map without its licence file. Each header opens with the whole notice.
file(READ ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h header)
string(FIND "${header}" "#ifndef" end)
string(SUBSTRING "${header}" 0 ${end} header)
file(WRITE ${PROJECT_BINARY_DIR}/robin-map/LICENSE "${header}")
fp8check_notice(robin-map GLOB ${PROJECT_BINARY_DIR}/robin-map/LICENSE)

# The NVIDIA back ends hold the static CUDA runtime, and the AMD one holds code from HIP's headers.
if(TARGET fp8check-cuda)
  set(cuda ${CUDAToolkit_BIN_DIR}/..)
  fp8check_notice(cuda-runtime OWNER_OF ${CUDA_cudart_static_LIBRARY}
    GLOB ${cuda}/EULA.txt ${cuda}/dist-info/nvidia_cuda_runtime-*/licenses/*)
endif()
if(TARGET fp8check-hip)
  get_directory_property(rocm DIRECTORY device DEFINITION rocm)
  fp8check_notice(hip OWNER_OF ${rocm}/include/hip/hip_runtime.h GLOB ${rocm}/share/doc/hip/LICENSE*)
endif()
