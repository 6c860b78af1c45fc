cmake_minimum_required(VERSION 3.26)
file(STRINGS python/expertly/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(expertly VERSION ${version} LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Expertly needs GCC 12 or later, and this is ${CMAKE_CXX_COMPILER_VERSION}: set CXX")
endif()

set(EXPERTLY_CUDA AUTO CACHE STRING "Build the GPU backend: AUTO, ON or OFF")
option(EXPERTLY_PYTHON "Build the Python extension" OFF)
option(EXPERTLY_FUZZ "Build the fuzz targets, with the flags that fuzz/run gives" OFF)
option(EXPERTLY_TESTS "Build the C++ tests and benchmarks" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(EXPERTLY_CCACHE ccache)
foreach(language CXX CUDA)
  if(EXPERTLY_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER
     AND NOT DEFINED ENV{CMAKE_${language}_COMPILER_LAUNCHER})
    set(CMAKE_${language}_COMPILER_LAUNCHER ${EXPERTLY_CCACHE})
  endif()
endforeach()

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)

file(GLOB sources CONFIGURE_DEPENDS src/*/*.cpp src/model/*/*.cpp src/backends/cpu/*.cpp)
list(FILTER sources EXCLUDE REGEX "(_cuda|/gloo)\\.cpp$")
add_library(expertly STATIC ${sources})
target_include_directories(expertly PUBLIC include src)
target_link_libraries(expertly PUBLIC fmt::fmt
                      PRIVATE expertly_pcre2 hwy::hwy nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
# Without contraction, the CPU quantises to the same bits as a GPU, whatever its instruction set.
target_compile_options(expertly PUBLIC
                       $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off>)
# Lets loops with comparisons vectorise. It changes no result.
set_source_files_properties(src/backends/cpu/products.cpp src/backends/cpu/backend.cpp src/backends/cpu/jobs.cpp
                            src/backends/cpu/rows.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
# The kernels keep vectors in arrays, which scalable vectors do not allow.
target_compile_definitions(expertly PRIVATE "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")

if(EXPERTLY_HAS_CUDA)
  expertly_add_gpu_backends(expertly)
else()
  target_sources(expertly PRIVATE src/core/runtime_no_cuda.cpp src/core/ipc_no_cuda.cpp src/backends/no_cuda.cpp)
endif()

if(Gloo_FOUND)
  add_library(expertly_gloo STATIC src/ranks/gloo.cpp)
  target_link_libraries(expertly_gloo PUBLIC expertly PRIVATE gloo)
endif()

include(cmake/install.cmake)
if(EXPERTLY_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(EXPERTLY_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
if(EXPERTLY_FUZZ)
  add_subdirectory(fuzz)
endif()
