find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

function(expertly_add_module name library)
  nanobind_add_module(${name} NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${name} PRIVATE ${library})
  # PyTorch brings its own CUDA runtime and fmt, so ours stay private.
  target_link_options(${name} PRIVATE LINKER:--exclude-libs,ALL)
  if(SKBUILD)
    install(TARGETS ${name} LIBRARY DESTINATION expertly COMPONENT python)
  else()
    set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/expertly)
  endif()
endfunction()

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
expertly_add_module(_core expertly ${binding_sources})
# nanobind compiles for size, and these run for every step.
set_source_files_properties(async_inbox.cpp bell.cpp events.cpp frames.cpp inbox.cpp line.cpp waking.cpp
                            PROPERTIES COMPILE_OPTIONS -O2)
# At -O2, GCC 12 takes the unused half of a variant or an optional for an uninitialised value.
target_compile_options(_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
if(Gloo_FOUND)
  expertly_add_module(_gloo expertly_gloo gloo/module.cpp)
endif()
