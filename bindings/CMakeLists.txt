find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB native_sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${native_sources})
set_target_properties(_native PROPERTIES UNITY_BUILD ${SIMPLE_TRACE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_link_libraries(_native PRIVATE simple_trace_core simple_trace_nlohmann_json)

install(TARGETS _native simple_trace_core LIBRARY DESTINATION torch_simple_trace)
install(FILES _torch_simple_trace_autoload.py _torch_simple_trace_pytest.py DESTINATION .)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION torch_simple_trace)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(simple_trace-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  ${PROJECT_SOURCE_DIR}/cmake/find_torch.cmake
  ${PROJECT_SOURCE_DIR}/cmake/pip/simple_trace-config.cmake
  ${CMAKE_CURRENT_BINARY_DIR}/simple_trace-config-version.cmake
  DESTINATION torch_simple_trace/share/cmake/simple_trace)
# csrc/capture travels as source, with the headers it includes, to meet the user's own torch.
set(sources torch_simple_trace/_sources)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/csrc/capture DESTINATION ${sources})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/csrc/ ${PROJECT_SOURCE_DIR}/include/
  DESTINATION ${sources} FILES_MATCHING PATTERN *.h)
