# `cmake --install`: the command, the back ends, the public headers, and one shared library that
# hides every dependency from its users.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(header_folders reference/include tools/check/include device/include)
list(TRANSFORM header_folders PREPEND ${PROJECT_SOURCE_DIR}/)

add_library(fp8check_shared SHARED $<TARGET_OBJECTS:fp8check_check>)
add_library(fp8check::fp8check ALIAS fp8check_shared)
target_link_libraries(fp8check_shared PRIVATE fp8check_check)
target_link_options(fp8check_shared PRIVATE $<$<NOT:$<BOOL:${FP8CHECK_SANITIZE}>>:LINKER:-z,defs>)
target_compile_features(fp8check_shared INTERFACE cxx_std_20)
target_include_directories(fp8check_shared INTERFACE "$<BUILD_INTERFACE:${header_folders}>")
set_target_properties(fp8check_shared PROPERTIES
  OUTPUT_NAME fp8check EXPORT_NAME fp8check LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
set_target_properties(fp8check fp8check_shared ${back_ends} PROPERTIES
  INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS fp8check)
install(TARGETS fp8check_shared EXPORT fp8check INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(back_ends)
  install(TARGETS ${back_ends} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/fp8check)
endif()
list(TRANSFORM header_folders APPEND /fp8check)
install(DIRECTORY ${header_folders} TYPE INCLUDE)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/fp8check)
install(EXPORT fp8check NAMESPACE fp8check:: FILE fp8check-config.cmake DESTINATION ${package})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/install/fp8check-config-version.cmake
  COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/install/fp8check-config-version.cmake DESTINATION ${package})
