# Defines simple_trace::torch and SIMPLE_TRACE_TORCH_VERSION from the torch on CMAKE_PREFIX_PATH.
# find_package(Torch) is avoided because it demands a CUDA toolkit whenever torch is a CUDA build.

find_path(SIMPLE_TRACE_TORCH_ROOT lib/libtorch_cpu.so
  HINTS ${TORCH_INSTALL_PREFIX} ${Torch_DIR} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
  PATH_SUFFIXES . ../.. ../../..
  NO_CACHE)
if(NOT SIMPLE_TRACE_TORCH_ROOT)
  message(FATAL_ERROR "simple_trace: torch was not found. Add libtorch's folder, or the value of "
    "torch.utils.cmake_prefix_path, to CMAKE_PREFIX_PATH.")
endif()
file(REAL_PATH "${SIMPLE_TRACE_TORCH_ROOT}" SIMPLE_TRACE_TORCH_ROOT)

set(version_header "${SIMPLE_TRACE_TORCH_ROOT}/include/torch/headeronly/version.h")
set(SIMPLE_TRACE_TORCH_VERSION 0)
if(EXISTS "${version_header}")
  file(READ "${version_header}" version_text)
  string(REGEX MATCH "\"([0-9]+\\.[0-9]+\\.[0-9]+)" version_text "${version_text}")
  set(SIMPLE_TRACE_TORCH_VERSION ${CMAKE_MATCH_1})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${version_header}")
endif()
if(SIMPLE_TRACE_TORCH_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "simple_trace needs torch 2.10 or newer; ${SIMPLE_TRACE_TORCH_ROOT} is older.")
endif()

if(NOT TARGET simple_trace::torch)
  add_library(simple_trace::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(simple_trace::torch INTERFACE
    "${SIMPLE_TRACE_TORCH_ROOT}/include"
    "${SIMPLE_TRACE_TORCH_ROOT}/include/torch/csrc/api/include")
  # libstdc++ comes first: torch 2.10 exports a copy of std::filesystem::remove_all that crashes.
  target_link_libraries(simple_trace::torch INTERFACE
    stdc++
    "${SIMPLE_TRACE_TORCH_ROOT}/lib/libtorch.so"
    "${SIMPLE_TRACE_TORCH_ROOT}/lib/libtorch_cpu.so"
    "${SIMPLE_TRACE_TORCH_ROOT}/lib/libc10.so")
  target_compile_features(simple_trace::torch INTERFACE cxx_std_20)
endif()
