if(EXPERTLY_HAS_CUDA)
  add_executable(tile_forms tile_forms.cpp)
  target_link_libraries(tile_forms PRIVATE expertly)
endif()
