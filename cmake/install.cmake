# What `cmake --install` gives a C++ program: one shared library and its headers. They name no other library,
# so find_package(expertly) needs neither CUDA's toolkit nor the libraries that this build downloaded.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(expertly_shared SHARED $<TARGET_OBJECTS:expertly>)
target_link_libraries(expertly_shared PRIVATE expertly)
if(Gloo_FOUND)
  target_sources(expertly_shared PRIVATE $<TARGET_OBJECTS:expertly_gloo>)
  target_link_libraries(expertly_shared PRIVATE expertly_gloo)
endif()
target_link_options(expertly_shared PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
target_compile_features(expertly_shared INTERFACE cxx_std_20)
set_target_properties(expertly_shared PROPERTIES OUTPUT_NAME expertly EXPORT_NAME expertly LINKER_LANGUAGE CXX
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} INSTALL_RPATH_USE_LINK_PATH ON)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/expertly)
write_basic_package_version_file(expertlyConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS expertly_shared EXPORT expertly COMPONENT library INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE COMPONENT library)
install(EXPORT expertly NAMESPACE expertly:: FILE expertlyConfig.cmake DESTINATION ${package_folder}
        COMPONENT library)
install(FILES ${PROJECT_BINARY_DIR}/expertlyConfigVersion.cmake DESTINATION ${package_folder} COMPONENT library)
