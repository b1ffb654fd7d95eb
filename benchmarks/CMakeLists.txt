add_executable(values_benchmark values_benchmark.cpp)
target_link_libraries(values_benchmark PRIVATE simple_trace_objects)
# The plain read that it is compared with should be as fast as this machine allows.
target_compile_options(values_benchmark PRIVATE -O3 -march=native)

add_executable(cpp_benchmark cpp_benchmark.cpp)
target_compile_options(cpp_benchmark PRIVATE -g)
target_link_libraries(cpp_benchmark PRIVATE simple_trace::simple_trace)
