# The C++ package: find_package(ferry) and ferry::ferry.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/ferry")
string(REGEX MATCH "^[0-9]+\\.[0-9]+" torch_minor "${torch_release}")
configure_file(cmake/ferryConfig.cmake.in ferryConfig.cmake @ONLY)
write_basic_package_version_file(ferryConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(DIRECTORY include/ferry TYPE INCLUDE)
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATADIR}/licenses/ferry")
install(TARGETS ferry ferry_api ferry_core ferry_sim EXPORT ferryTargets)
install(EXPORT ferryTargets NAMESPACE ferry:: DESTINATION "${package_dir}")
install(FILES cmake/FerryTorch.cmake "${PROJECT_BINARY_DIR}/ferryConfig.cmake"
  "${PROJECT_BINARY_DIR}/ferryConfigVersion.cmake" DESTINATION "${package_dir}")

# The target `package` writes the same files into an archive.
set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "ferry-${PROJECT_VERSION}-torch${torch_minor}-linux-${CMAKE_SYSTEM_PROCESSOR}")
include(CPack)
