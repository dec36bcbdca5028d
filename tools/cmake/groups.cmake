# Reading the standard library and fmt, and compiling their templates, costs more than a typical
# source does. So the sources of each folder below `base` are compiled as one, and names in their
# unnamed namespaces must differ. Each argument of WITH is REGEX=GROUP, and puts the sources whose
# path starts so in that group; the last that matches counts. Sources whose path matches ALONE are
# left as they are.
function(fp8check_compile_by_folder target base)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" ALONE WITH)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${base} OUTPUT_VARIABLE relative)
    cmake_path(GET relative PARENT_PATH folder)
    if(arg_ALONE AND relative MATCHES "${arg_ALONE}")
      continue()
    endif()
    # An operation is one group, with the folders inside it.
    string(REGEX REPLACE "^(ops/[^/]+)/.*" "\\1" folder "${folder}")
    foreach(rule IN LISTS arg_WITH)
      string(REPLACE = ";" rule "${rule}")
      list(GET rule 0 pattern)
      if(relative MATCHES "^(${pattern})")
        list(GET rule 1 folder)
      endif()
    endforeach()
    string(MAKE_C_IDENTIFIER "in_${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

# Compiles these groups of the target with a lower optimisation level, which halves their time.
function(fp8check_optimise_less target level)
  foreach(folder IN LISTS ARGN)
    string(MAKE_C_IDENTIFIER "in_${folder}" group)
    set_source_files_properties(
      ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${target}.dir/Unity/unity_${group}_cxx.cxx
      PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:${level}>)
  endforeach()
endfunction()
