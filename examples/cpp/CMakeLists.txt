cmake_minimum_required(VERSION 3.16)
project(generate LANGUAGES CXX)

find_package(expertly 0.1 REQUIRED)
add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE expertly::expertly)
