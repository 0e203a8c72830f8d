# The C++ package: find_package(ferry) and ferry::ferry.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/ferry")
configure_file(cmake/ferryConfig.cmake.in ferryConfig.cmake @ONLY)
write_basic_package_version_file(ferryConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(DIRECTORY include/ferry TYPE INCLUDE)
install(TARGETS ferry ferry_api ferry_core ferry_sim EXPORT ferryTargets)
install(EXPORT ferryTargets NAMESPACE ferry:: DESTINATION "${package_dir}")
install(FILES cmake/FerryTorch.cmake "${PROJECT_BINARY_DIR}/ferryConfig.cmake"
  "${PROJECT_BINARY_DIR}/ferryConfigVersion.cmake" DESTINATION "${package_dir}")
