find_library(torch_python torch_python PATHS "${torch_root}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
# A torch wheel carries the pybind11 that it was built with; conda installs it as a package.
find_path(pybind11_include pybind11/pybind11.h PATHS "${torch_root}/include" "${environment_include}"
  "${torch_root}/../pybind11/include" NO_DEFAULT_PATH NO_CACHE REQUIRED)

# A development build writes into the source package, which then runs with PYTHONPATH=python.
if(SKBUILD)
  set(default_package "${CMAKE_CURRENT_BINARY_DIR}")
else()
  set(default_package "${PROJECT_SOURCE_DIR}/python/torchferry")
endif()
set(FERRY_PACKAGE_DIR "${default_package}" CACHE PATH "The package that the build writes into")
# A package may hold builds for several releases of torch. _support/binary.py picks one by its folder's name.
set(binary_dir "_binaries/${torch_version}")

function(ferry_place_in_package name)
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${FERRY_PACKAGE_DIR}/${binary_dir}" INSTALL_RPATH "$ORIGIN")
  if(SKBUILD)
    install(TARGETS ${name} DESTINATION "torchferry/${binary_dir}")
  endif()
endfunction()

# Each library names libstdc++ before torch. Torch exports copies of some of its functions, but each build has others.

# Adds the extension module `name`, made of the sources that the remaining arguments match.
function(ferry_module name library)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  Python_add_library(${name} MODULE WITH_SOABI ${sources})
  target_include_directories(${name} SYSTEM PRIVATE "${pybind11_include}")
  target_link_libraries(${name} PRIVATE ${library} stdc++ "${torch_python}")
  ferry_place_in_package(${name})
endfunction()

ferry_module(_C ferry::core *.cpp walk/*.cpp)

# The model and the stand-in CUDA runtime are loaded before torch, so of torch's libraries they may need only c10.
add_library(ferry_model SHARED)
target_link_libraries(ferry_model PRIVATE sim_model stdc++)
file(GLOB sources CONFIGURE_DEPENDS ../sim/cuda/runtime/*.cpp)
add_library(ferry_cuda MODULE ${sources})
target_include_directories(ferry_cuda PRIVATE ../../include ..)
target_link_libraries(ferry_cuda PRIVATE ferry_model stdc++ ferry::torch ${CMAKE_DL_LIBS})
# Under this name it also answers when torch opens the driver.
target_link_options(ferry_cuda PRIVATE LINKER:-soname,libcuda.so.1)
foreach(library ferry_model ferry_cuda)
  target_link_options(${library} PRIVATE LINKER:--as-needed)
  ferry_place_in_package(${library})
endforeach()

ferry_module(_sim "sim_backend;sim_checker;ferry_model;${CMAKE_DL_LIBS}" sim/*.cpp ../sim/cuda/*.cpp)
target_compile_options(_sim PRIVATE ${light_optimization})

file(CONFIGURE OUTPUT "${FERRY_PACKAGE_DIR}/_build.py" CONTENT "VERSION = \"${PROJECT_VERSION}\"\n")
if(SKBUILD)
  install(FILES "${FERRY_PACKAGE_DIR}/_build.py" DESTINATION torchferry)
endif()
