# Each library comes from the system if it is there, and else from a pinned release.
include(FetchContent)

function(expertly_find name version repository tag)
  find_package(${name} ${version} CONFIG QUIET GLOBAL)
  if(NOT ${name}_FOUND)
    message(STATUS "${name} ${version} or later is not installed: downloading ${repository} ${tag}")
    FetchContent_Declare(${name} URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz
                         DOWNLOAD_EXTRACT_TIMESTAMP ON SYSTEM)
    FetchContent_MakeAvailable(${name})
  endif()
endfunction()

foreach(extra HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS FMT_INSTALL INSTALL_GTEST
              PCRE2_BUILD_PCRE2GREP PCRE2_BUILD_TESTS)
  set(${extra} OFF CACHE BOOL "")
endforeach()

find_package(Threads REQUIRED)
expertly_find(fmt 9 fmtlib/fmt 10.2.1)
expertly_find(nlohmann_json 3.10 nlohmann/json v3.11.3)
expertly_find(hwy 1.0.3 google/highway 1.2.0)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

# Debian's PCRE2 has no CMake package.
find_path(PCRE2_INCLUDE_DIR pcre2.h)
find_library(PCRE2_LIBRARY pcre2-8)
add_library(expertly_pcre2 INTERFACE)
if(PCRE2_INCLUDE_DIR AND PCRE2_LIBRARY)
  target_include_directories(expertly_pcre2 SYSTEM INTERFACE ${PCRE2_INCLUDE_DIR})
  target_link_libraries(expertly_pcre2 INTERFACE ${PCRE2_LIBRARY})
else()
  message(STATUS "PCRE2 is not installed: downloading PCRE2Project/pcre2 pcre2-10.46")
  # SOURCE_SUBDIR names no folder, so that the project is added below, where its install rules can be left out.
  FetchContent_Declare(pcre2 URL https://github.com/PCRE2Project/pcre2/archive/refs/tags/pcre2-10.46.tar.gz
                       DOWNLOAD_EXTRACT_TIMESTAMP ON SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(pcre2)
  set(PCRE2_STATIC_PIC ON CACHE BOOL "")
  add_subdirectory(${pcre2_SOURCE_DIR} ${pcre2_BINARY_DIR} EXCLUDE_FROM_ALL SYSTEM)
  target_link_libraries(expertly_pcre2 INTERFACE pcre2-8-static)
endif()

find_package(Gloo CONFIG QUIET)  # optional: only several ranks on CPUs need it
if(EXPERTLY_TESTS)
  expertly_find(GTest 1.11 google/googletest v1.15.2)
endif()
