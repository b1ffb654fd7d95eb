# find_package(simple_trace) for the copy in the pip package. Its part that includes torch's headers
# is compiled for the installed torch at first use, so this asks the package's Python for it.

get_filename_component(simple_trace_package "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
find_program(SIMPLE_TRACE_PYTHON NAMES python3 python NAMES_PER_DIR
  HINTS "${simple_trace_package}/../../../../bin"
  DOC "The Python in which torch-simple-trace is installed")
execute_process(
  COMMAND "${CMAKE_COMMAND}" -E env --unset=SIMPLE_TRACE --unset=IPEX_SIMPLE_TRACE
    "${SIMPLE_TRACE_PYTHON}" -m torch_simple_trace libraries
  OUTPUT_VARIABLE simple_trace_libraries OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE simple_trace_error RESULT_VARIABLE simple_trace_status)
if(NOT simple_trace_status EQUAL 0)
  set(simple_trace_FOUND FALSE)
  set(simple_trace_NOT_FOUND_MESSAGE "'${SIMPLE_TRACE_PYTHON}' cannot provide the tracer. If that is \
the wrong Python, set SIMPLE_TRACE_PYTHON. It said: ${simple_trace_error}")
  return()
endif()
string(REPLACE ":" ";" simple_trace_libraries "${simple_trace_libraries}")
list(POP_FRONT simple_trace_libraries simple_trace_torch simple_trace_core simple_trace_adapter)

get_filename_component(simple_trace_torch "${simple_trace_torch}/../.." ABSOLUTE)
list(APPEND CMAKE_PREFIX_PATH "${simple_trace_torch}")
include("${CMAKE_CURRENT_LIST_DIR}/find_torch.cmake")
list(POP_BACK CMAKE_PREFIX_PATH)
file(REAL_PATH "${simple_trace_torch}" simple_trace_torch)
if(NOT SIMPLE_TRACE_TORCH_ROOT STREQUAL simple_trace_torch)
  set(simple_trace_FOUND FALSE)
  set(simple_trace_NOT_FOUND_MESSAGE "This copy of simple_trace is for the torch in \
${simple_trace_torch}, not for ${SIMPLE_TRACE_TORCH_ROOT}. Use that one, or build simple_trace from source.")
  return()
endif()

if(NOT TARGET simple_trace::simple_trace)
  add_library(simple_trace::simple_trace INTERFACE IMPORTED)
  target_include_directories(simple_trace::simple_trace INTERFACE "${simple_trace_package}/include")
  target_link_libraries(simple_trace::simple_trace INTERFACE
    "${simple_trace_adapter}" "${simple_trace_core}" simple_trace::torch)
  # A program obeys SIMPLE_TRACE even if it calls nothing here, so the linker must keep the library.
  target_link_options(simple_trace::simple_trace INTERFACE "LINKER:--no-as-needed")
endif()
