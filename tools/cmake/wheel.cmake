# What a wheel holds beside the Python sources: the module, the back ends, and licence notices. It
# uses this machine's libraries, until tools/package has auditwheel copy them in.
add_custom_target(fp8check_wheel)
add_dependencies(fp8check_wheel fp8check_python ${back_ends})

# The libraries may be where the loader does not look, as in a conda environment.
set_target_properties(fp8check_python PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
# A RUNPATH would hide the interpreter's RPATH. Under conda, the system's older libstdc++ would then
# be loaded, and torch could not be imported afterwards. auditwheel writes an RPATH too.
target_link_options(fp8check_python PRIVATE LINKER:--disable-new-dtags)
install(TARGETS fp8check_python ${back_ends} LIBRARY DESTINATION fp8check COMPONENT wheel)

include(${CMAKE_CURRENT_LIST_DIR}/notices.cmake)
