# Stands in for CUDA's runtime and driver, and for cuBLAS and cuDNN. tools/simulated_gpu.sh builds it.
cmake_minimum_required(VERSION 3.25)
project(simulated_gpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(SITE_PACKAGES "" CACHE PATH "The folder that holds torch and the CUDA packages that it brings")

# torch's own copy of the headers has the right version of each struct. It lacks crt/, which Triton has.
find_path(RUNTIME_HEADERS cuda_runtime_api.h REQUIRED NO_CACHE
  HINTS ${SITE_PACKAGES}/nvidia/cu13/include ${SITE_PACKAGES}/nvidia/cuda_runtime/include)
find_path(COMPILER_HEADERS crt/host_defines.h REQUIRED NO_CACHE
  HINTS ${RUNTIME_HEADERS} ${SITE_PACKAGES}/triton/backends/nvidia/include)
find_package(Threads REQUIRED)

add_library(simulated_gpu SHARED
  blocks.cpp driver.cpp gpu.cpp math_libraries.cpp runtime.cpp unsupported.cpp)
set_target_properties(simulated_gpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(simulated_gpu PRIVATE ../../csrc)
target_include_directories(simulated_gpu SYSTEM PRIVATE ${RUNTIME_HEADERS} ${COMPILER_HEADERS})
target_compile_options(simulated_gpu PRIVATE -O2 -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(simulated_gpu PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# A GPU stops at a misaligned load, so this must too. Fortified longjmp refuses to change stacks.
set_source_files_properties(blocks.cpp PROPERTIES COMPILE_OPTIONS
  "-fno-tree-vectorize;-fsanitize=alignment;-fsanitize-undefined-trap-on-error;-U_FORTIFY_SOURCE;-fno-strict-aliasing;-Wno-unknown-pragmas")
