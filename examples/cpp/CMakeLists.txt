# Builds inside this project, or on its own against an installed copy.
cmake_minimum_required(VERSION 3.25)
project(simple_trace_example LANGUAGES CXX)

if(NOT TARGET simple_trace::simple_trace)
  find_package(simple_trace REQUIRED)
endif()
add_executable(guard_example guard_example.cpp)
target_link_libraries(guard_example PRIVATE simple_trace::simple_trace)
