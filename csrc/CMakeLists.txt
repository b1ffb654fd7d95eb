# The tracer is always optimised, whatever the build type of the project that includes it.
add_compile_options(-O2 -fno-semantic-interposition -fno-plt)

# Makes the header FILE.h, in which the constant NAME is the text of FILE.
function(embed name file)
  file(READ ${file} text)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(CONFIGURE OUTPUT ${file}.h @ONLY CONTENT "constexpr char ${name}[] = R\"file(@text@)file\";")
endfunction()

file(GLOB stats_sources CONFIGURE_DEPENDS stats/*.cpp)
set_source_files_properties(${stats_sources} PROPERTIES COMPILE_OPTIONS -O3)
add_library(simple_trace_objects OBJECT ${stats_sources})
# A translation unit for each folder, since header-only libraries are most of the compile time.
set_target_properties(simple_trace_objects PROPERTIES
  UNITY_BUILD ${SIMPLE_TRACE_UNITY} UNITY_BUILD_MODE GROUP)
foreach(folder base stats/cuda event report tree recording dump model check rules diff summary job
    page session)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  target_sources(simple_trace_objects PRIVATE ${sources})
  get_filename_component(group ${folder} NAME)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endforeach()
# The CUDA kernel travels as text, which NVRTC compiles on the user's machine.
foreach(name base/mix.h stats/scalar.h stats/hash.h stats/sketch.h stats/row_sums.h
    stats/float8.h stats/cuda/launch.h stats/cuda/kernel.cuh)
  file(READ ${name} text)
  string(APPEND kernel_sources "{\"${name}\", R\"source(${text})source\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name})
endforeach()
configure_file(stats/cuda/sources.h.in stats/cuda/sources.h @ONLY)
embed(kReplayScript dump/replay.py)
embed(kPageHtml page/page.html)
embed(kPageStyle page/page.css)
foreach(script Elements Plots Trace Viewer Page)
  string(TOLOWER ${script} name)
  embed(k${script}Script page/${name}.js)
endforeach()
target_include_directories(simple_trace_objects
  PUBLIC . ${PROJECT_SOURCE_DIR}/include PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(simple_trace_objects PUBLIC
  simple_trace_spdlog simple_trace_hwy simple_trace_nlohmann_json simple_trace_xxHash
  simple_trace_backtrace Threads::Threads ${CMAKE_DL_LIBS})

add_library(simple_trace_core SHARED)
target_link_libraries(simple_trace_core PRIVATE simple_trace_objects)
target_link_options(simple_trace_core PRIVATE
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
  "LINKER:-z,nodelete")  # its signal and exit handlers stay registered
target_include_directories(simple_trace_core PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")

if(SKBUILD OR NOT SIMPLE_TRACE_WITH_TORCH)
  return()
endif()

# bindings/torch_simple_trace/_build.py compiles the same sources for the Python package.
include(${PROJECT_SOURCE_DIR}/cmake/find_torch.cmake)
file(GLOB_RECURSE capture_sources CONFIGURE_DEPENDS capture/*.cpp)
add_library(simple_trace SHARED ${capture_sources})
add_library(simple_trace::simple_trace ALIAS simple_trace)
set_target_properties(simple_trace PROPERTIES
  UNITY_BUILD ${SIMPLE_TRACE_UNITY}
  UNITY_BUILD_BATCH_SIZE 0
  CXX_VISIBILITY_PRESET hidden
  INSTALL_RPATH_USE_LINK_PATH ON
  TORCH_VERSION ${SIMPLE_TRACE_TORCH_VERSION})
target_include_directories(simple_trace PRIVATE .)
target_compile_definitions(simple_trace PRIVATE NDEBUG)
target_link_libraries(simple_trace PUBLIC simple_trace_core simple_trace::torch PRIVATE ${CMAKE_DL_LIBS})
# A program obeys SIMPLE_TRACE even if it calls nothing here, so the linker must keep the library.
target_link_options(simple_trace INTERFACE "LINKER:--no-as-needed")
# The dispatcher and each thread's state keep pointers into the library.
target_link_options(simple_trace PRIVATE "LINKER:-z,nodelete")
