# A project of someone else's, which knows fp8check only as it is installed.
cmake_minimum_required(VERSION 3.22)
project(outside CXX)

if(NOT TARGET fp8check::fp8check)
  find_package(fp8check 0.1 REQUIRED)
endif()
find_package(GTest REQUIRED)

add_executable(outside_test outside_test.cpp numerics_test.cpp)
target_link_libraries(outside_test PRIVATE fp8check::fp8check GTest::gmock_main)
