include(FetchContent)

set(SIMPLE_TRACE_HEADERS "" CACHE PATH "A folder with all the header-only libraries, to build offline")

# Makes simple_trace_<package>, a target with only the library's headers: from the system if it has
# them, else from a pinned tag. Nothing is linked, so a wheel needs none of them at run time.
function(simple_trace_use_headers package)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "TARGET;HEADER;REPOSITORY;TAG;INCLUDE;DEBIAN" "")
  add_library(simple_trace_${package} INTERFACE)
  if(SIMPLE_TRACE_HEADERS)
    target_include_directories(simple_trace_${package} SYSTEM INTERFACE "${SIMPLE_TRACE_HEADERS}")
    return()
  endif()
  find_package(${package} QUIET CONFIG)
  if(arg_HEADER)  # for libraries that are packaged without CMake files
    find_path(${package}_HEADERS ${arg_HEADER})
  endif()
  if(TARGET ${arg_TARGET})
    set(headers "$<TARGET_PROPERTY:${arg_TARGET},INTERFACE_INCLUDE_DIRECTORIES>")
  elseif(${package}_HEADERS)
    set(headers "${${package}_HEADERS}")
  else()
    message(STATUS "Downloading ${package}. To build offline, install it (Debian: ${arg_DEBIAN}).")
    FetchContent_Declare(${package}
      URL https://github.com/${arg_REPOSITORY}/archive/refs/tags/${arg_TAG}.tar.gz
      DOWNLOAD_EXTRACT_TIMESTAMP ON
      SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${package})
    string(TOLOWER ${package} lower)
    set(headers "${${lower}_SOURCE_DIR}/${arg_INCLUDE}")
  endif()
  target_include_directories(simple_trace_${package} SYSTEM INTERFACE "${headers}")
endfunction()

simple_trace_use_headers(spdlog TARGET spdlog::spdlog
  REPOSITORY gabime/spdlog TAG v1.15.3 INCLUDE include DEBIAN libspdlog-dev)
target_compile_definitions(simple_trace_spdlog INTERFACE FMT_HEADER_ONLY=1)
# A packaged spdlog may leave out its copy of fmt.
if(SIMPLE_TRACE_HEADERS AND NOT EXISTS "${SIMPLE_TRACE_HEADERS}/spdlog/fmt/bundled")
  target_compile_definitions(simple_trace_spdlog INTERFACE SPDLOG_FMT_EXTERNAL=1)
elseif(TARGET spdlog::spdlog AND TARGET fmt::fmt)
  get_target_property(spdlog_definitions spdlog::spdlog INTERFACE_COMPILE_DEFINITIONS)
  list(FILTER spdlog_definitions INCLUDE REGEX FMT_EXTERNAL)
  target_compile_definitions(simple_trace_spdlog INTERFACE ${spdlog_definitions})
  target_include_directories(simple_trace_spdlog SYSTEM INTERFACE
    "$<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>")
endif()

simple_trace_use_headers(hwy TARGET hwy::hwy
  REPOSITORY google/highway TAG 1.2.0 INCLUDE . DEBIAN libhwy-dev)
# Highway's debug assertions call into its library.
target_compile_definitions(simple_trace_hwy INTERFACE HWY_IS_DEBUG_BUILD=0)

simple_trace_use_headers(nlohmann_json TARGET nlohmann_json::nlohmann_json
  REPOSITORY nlohmann/json TAG v3.11.3 INCLUDE include DEBIAN nlohmann-json3-dev)

simple_trace_use_headers(CLI11 TARGET CLI11::CLI11
  REPOSITORY CLIUtils/CLI11 TAG v2.4.2 INCLUDE include DEBIAN libcli11-dev)

simple_trace_use_headers(xxHash TARGET xxHash::xxhash HEADER xxhash.h
  REPOSITORY Cyan4973/xxHash TAG v0.8.3 INCLUDE . DEBIAN libxxhash-dev)
target_compile_definitions(simple_trace_xxHash INTERFACE XXH_INLINE_ALL)

# libbacktrace reads debug information. It is linked statically. Debian's and Ubuntu's GCC has it.
add_library(simple_trace_backtrace INTERFACE)
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-libgcc-file-name OUTPUT_VARIABLE libgcc)
get_filename_component(gcc_folder "${libgcc}" DIRECTORY)
find_library(SIMPLE_TRACE_BACKTRACE_ARCHIVE libbacktrace.a HINTS "${gcc_folder}")
find_file(SIMPLE_TRACE_BACKTRACE_HEADER backtrace.h HINTS "${gcc_folder}/include")
if(SIMPLE_TRACE_BACKTRACE_ARCHIVE AND SIMPLE_TRACE_BACKTRACE_HEADER)
  # It is copied because Clang cannot use GCC's other headers.
  configure_file("${SIMPLE_TRACE_BACKTRACE_HEADER}" libbacktrace/backtrace.h COPYONLY)
  target_include_directories(simple_trace_backtrace SYSTEM INTERFACE "${PROJECT_BINARY_DIR}/libbacktrace")
  target_link_libraries(simple_trace_backtrace INTERFACE "${SIMPLE_TRACE_BACKTRACE_ARCHIVE}")
else()
  message(STATUS "Downloading libbacktrace. To build offline, install it.")
  set(commit 5f4a6d4941de23180e7c412cc9ddf5ce440e3829)
  FetchContent_Declare(libbacktrace
    URL https://github.com/ianlancetaylor/libbacktrace/archive/${commit}.tar.gz
    DOWNLOAD_EXTRACT_TIMESTAMP ON)
  FetchContent_MakeAvailable(libbacktrace)
  set(archive ${libbacktrace_BINARY_DIR}/.libs/libbacktrace.a)
  add_custom_command(OUTPUT ${archive} WORKING_DIRECTORY ${libbacktrace_BINARY_DIR}
    COMMAND sh ${libbacktrace_SOURCE_DIR}/configure --quiet --with-pic
    COMMAND make --quiet
    VERBATIM)
  add_custom_target(simple_trace_libbacktrace DEPENDS ${archive})
  add_dependencies(simple_trace_backtrace simple_trace_libbacktrace)
  target_include_directories(simple_trace_backtrace SYSTEM INTERFACE ${libbacktrace_SOURCE_DIR})
  target_link_libraries(simple_trace_backtrace INTERFACE ${archive})
endif()

find_package(Threads REQUIRED)
