# What a wheel holds beside the Python sources: the module, the back ends, their libraries, and
# licence notices.
option(FP8CHECK_FOR_AUDITWHEEL "Leave the libraries to auditwheel, and demand every notice" OFF)

add_custom_target(fp8check_wheel)
add_dependencies(fp8check_wheel fp8check_python ${back_ends})

if(FP8CHECK_FOR_AUDITWHEEL)
  # The libraries may be where the loader does not look, as in a conda environment.
  set_target_properties(fp8check_python PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
else()
  # The C and C++ run-time libraries are the machine's own, and so are the GPUs'. A wheel has no
  # links, so each library is stored under the name that the module asks for.
  set_target_properties(fp8check_python PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES MODULES $<TARGET_FILE:fp8check_python>
      RESOLVED_DEPENDENCIES_VAR libraries
      PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc[+][+])[.]so")
    foreach(library IN LISTS libraries)
      cmake_path(GET library FILENAME name)
      file(REAL_PATH ${library} real)
      file(INSTALL ${real} DESTINATION ${CMAKE_INSTALL_PREFIX}/fp8check/lib RENAME ${name})
    endforeach()
  ]] COMPONENT wheel)
endif()
# A RUNPATH would hide the interpreter's RPATH. Under conda, the system's older libstdc++ would then
# be loaded, and torch could not be imported afterwards. auditwheel writes an RPATH too.
target_link_options(fp8check_python PRIVATE LINKER:--disable-new-dtags)
install(TARGETS fp8check_python ${back_ends} LIBRARY DESTINATION fp8check COMPONENT wheel)

include(${CMAKE_CURRENT_LIST_DIR}/notices.cmake)
