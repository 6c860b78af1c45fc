file(GLOB test_sources CONFIGURE_DEPENDS */*.cpp)
add_executable(expertly_tests ${test_sources})
target_include_directories(expertly_tests PRIVATE .)
target_link_libraries(expertly_tests PRIVATE expertly hwy::hwy GTest::gmock_main)
target_compile_options(expertly_tests PRIVATE -O1)
target_compile_definitions(expertly_tests PRIVATE EX_HAS_CUDA=$<BOOL:${EXPERTLY_HAS_CUDA}>)
add_test(NAME expertly_tests COMMAND expertly_tests)

# The tests with threads again, under ThreadSanitizer, where that works.
include(CheckSourceRuns)
set(CMAKE_REQUIRED_FLAGS -fsanitize=thread)
check_source_runs(CXX "int main() {}" EXPERTLY_HAS_TSAN)
if(EXPERTLY_HAS_TSAN)
  # These are compiled again with it. The library has what they call for several ranks, which no test here does.
  set(model_free attention_groups balancer cache_layout cache_manager draft_policy expert_log group_texts page_pool
      pipeline prefix_index report request sample_rules scheduler step_inputs)
  list(TRANSFORM model_free REPLACE ".+" "../src/engine/\\0.cpp")
  add_executable(expertly_tsan_tests engine/scheduler_test.cpp ops/sample_teams_test.cpp ${model_free})
  target_include_directories(expertly_tsan_tests PRIVATE . ../include ../src)
  target_link_libraries(expertly_tsan_tests PRIVATE expertly GTest::gmock_main)
  target_compile_options(expertly_tsan_tests PRIVATE -O1 -g1 -fsanitize=thread)
  target_link_options(expertly_tsan_tests PRIVATE -fsanitize=thread)
  add_test(NAME expertly_tsan_tests COMMAND expertly_tsan_tests)
endif()
