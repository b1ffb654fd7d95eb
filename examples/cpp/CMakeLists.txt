# Builds inside this project, or on its own against an installed copy.
cmake_minimum_required(VERSION 3.25)
project(simple_trace_example LANGUAGES CXX)

if(NOT TARGET simple_trace::simple_trace)
  find_package(simple_trace REQUIRED)
endif()
add_executable(guard_example guard_example.cpp)
target_link_libraries(guard_example PRIVATE simple_trace::simple_trace)

add_executable(training training.cpp)
target_compile_options(training PRIVATE -g)
target_link_libraries(training PRIVATE simple_trace::simple_trace)

add_library(young_backend MODULE young_backend.cpp)
target_link_libraries(young_backend PRIVATE simple_trace::torch)
