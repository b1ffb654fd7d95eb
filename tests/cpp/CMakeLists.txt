find_package(Catch2 QUIET)
if(NOT Catch2_FOUND)
  FetchContent_Declare(Catch2
    URL https://github.com/catchorg/Catch2/archive/refs/tags/v3.7.1.tar.gz
    DOWNLOAD_EXTRACT_TIMESTAMP ON)
  FetchContent_MakeAvailable(Catch2)
endif()
# The tests' own speed hardly matters, and Catch2 is slow to optimise.
add_compile_options(-O0)
add_compile_definitions(SIMPLE_TRACE_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
add_library(test_main OBJECT main.cpp)
target_link_libraries(test_main PUBLIC Catch2::Catch2)
target_include_directories(test_main PUBLIC .)

# The folders mirror those of csrc/. All but capture/ and stats/cuda/ are tested without torch.
file(GLOB core_tests CONFIGURE_DEPENDS */*_test.cpp)
list(FILTER core_tests EXCLUDE REGEX "/capture/[^/]*$")
add_executable(core_tests ${core_tests})
set_target_properties(core_tests PROPERTIES UNITY_BUILD ${SIMPLE_TRACE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(core_tests PRIVATE simple_trace_objects test_main)
add_test(NAME core COMMAND core_tests)

# Built by tools/fuzz.sh.
foreach(fuzzer reader_fuzzer options_fuzzer)
  add_executable(${fuzzer} EXCLUDE_FROM_ALL fuzz/${fuzzer}.cpp)
  target_link_libraries(${fuzzer} PRIVATE simple_trace_objects -fsanitize=fuzzer)
endforeach()

if(NOT SIMPLE_TRACE_WITH_TORCH)
  return()
endif()

add_executable(torch_tests capture/fork_test.cpp capture/storage_map_test.cpp
  capture/tracing_test.cpp)
target_include_directories(torch_tests PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(torch_tests PRIVATE simple_trace::simple_trace test_main)
add_test(NAME with_torch COMMAND torch_tests)

include(${PROJECT_SOURCE_DIR}/cmake/find_torch.cmake)
if(EXISTS ${SIMPLE_TRACE_TORCH_ROOT}/lib/libtorch_cuda.so)
  add_executable(cuda_kernel_tests stats/cuda/kernel_image_test.cpp)
  target_include_directories(cuda_kernel_tests PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_link_libraries(cuda_kernel_tests PRIVATE simple_trace::simple_trace test_main)
  add_test(NAME cuda_kernel COMMAND cuda_kernel_tests)
endif()

# These are used by the Python tests.
add_library(poor_file_system MODULE programs/poor_file_system.cpp)
add_executable(unaware_program programs/unaware_program.cpp)
target_link_libraries(unaware_program PRIVATE simple_trace::simple_trace)
add_executable(libtorch_program programs/libtorch_program.cpp)
# With inlining, torch's headers come between the dispatcher and the program's lines.
target_compile_options(libtorch_program PRIVATE -O1 -g1)
target_link_libraries(libtorch_program PRIVATE simple_trace::simple_trace)
add_library(late_device MODULE programs/late_device.cpp)
target_link_libraries(late_device PRIVATE simple_trace::torch)
target_compile_definitions(late_device PRIVATE NDEBUG)
