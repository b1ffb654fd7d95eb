include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/simple_trace)
install(TARGETS simple_trace simple_trace_core EXPORT simple_trace_targets)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT simple_trace_targets NAMESPACE simple_trace:: DESTINATION ${package_dir})

get_target_property(built_for_torch simple_trace TORCH_VERSION)
configure_file(cmake/simple_trace-config.cmake.in simple_trace-config.cmake @ONLY)
write_basic_package_version_file(simple_trace-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  cmake/find_torch.cmake
  ${PROJECT_BINARY_DIR}/simple_trace-config.cmake
  ${PROJECT_BINARY_DIR}/simple_trace-config-version.cmake
  DESTINATION ${package_dir})
