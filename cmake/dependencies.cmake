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

foreach(extra HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS FMT_INSTALL INSTALL_GTEST)
  set(${extra} OFF CACHE BOOL "")
endforeach()

find_package(OpenMP REQUIRED COMPONENTS CXX)
expertly_find(fmt 9 fmtlib/fmt 10.2.1)
expertly_find(nlohmann_json 3.10 nlohmann/json v3.11.3)
expertly_find(hwy 1.0.3 google/highway 1.2.0)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
find_package(Gloo CONFIG QUIET)  # optional: only several ranks on CPUs need it
if(EXPERTLY_TESTS)
  expertly_find(GTest 1.11 google/googletest v1.15.2)
endif()
