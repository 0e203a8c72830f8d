cmake_minimum_required(VERSION 3.22)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
project(ferry VERSION ${version} LANGUAGES CXX)

option(FERRY_PYTHON "Build the Python extension modules" OFF)
option(FERRY_TESTS "Build the C++ tests" OFF)
set(FERRY_TORCH_ROOT "" CACHE PATH "LibTorch's folder; by default that of Python's torch")
set(FERRY_SANITIZE "" CACHE STRING "A value for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of a file's compile time goes into torch's headers, so by default files are compiled in batches.
option(CMAKE_UNITY_BUILD "Compile files in batches" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

include(cmake/FerryTorch.cmake)
include(cmake/LocateTorch.cmake)
ferry_import_torch("${torch_root}")
find_package(Threads REQUIRED)

add_compile_options(-Wall -Wextra "-ffile-prefix-map=${PROJECT_SOURCE_DIR}/=")
# With this, some of torch's headers include the operators that they use instead of all of them.
add_compile_definitions(AT_PER_OPERATOR_HEADERS)
# GCC would spend a tenth of its time collecting garbage. The unit is kB.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=1500000>)
# For code that only wraps torch's operators, whose speed is not worth the optimizer's time.
set(light_optimization $<$<CONFIG:Release>:-Og>)
if(FERRY_SANITIZE)
  add_compile_options(-fsanitize=${FERRY_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # sanitizers cause false ones
  add_link_options(-fsanitize=${FERRY_SANITIZE})
endif()

# Adds the library ferry::`name`, made of the remaining arguments, or else of the sources in src/`name`.
function(ferry_library name)
  set(sources ${ARGN})
  if(NOT sources)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  endif()
  add_library(ferry_${name} STATIC ${sources})
  add_library(ferry::${name} ALIAS ferry_${name})
  set_target_properties(ferry_${name} PROPERTIES EXPORT_NAME ${name})
  target_include_directories(ferry_${name} PUBLIC
    "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/src>" $<INSTALL_INTERFACE:include>)
  target_link_libraries(ferry_${name} PUBLIC ferry::torch Threads::Threads)
endfunction()

ferry_library(core)

# The simulator's layers. A C++ program gets the model and the back end, and so none of the checker's signal handlers.
foreach(layer model checker backend)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/sim/${layer}/*.cpp)
  add_library(sim_${layer} OBJECT ${sources})
  target_include_directories(sim_${layer} PUBLIC include src)
  target_link_libraries(sim_${layer} PUBLIC ferry::torch Threads::Threads)
endforeach()
target_compile_options(sim_backend PRIVATE ${light_optimization})
# Python's modules share one model with the stand-in CUDA runtime, as a shared library.
set_target_properties(sim_model PROPERTIES CXX_VISIBILITY_PRESET default)
ferry_library(sim $<TARGET_OBJECTS:sim_model> $<TARGET_OBJECTS:sim_backend>)

# The Python package has a walk of its own and no use for the C++ interface.
if(FERRY_TESTS OR NOT SKBUILD)
  ferry_library(api)
  target_link_libraries(ferry_api PUBLIC ferry::core)
  add_library(ferry INTERFACE)
  add_library(ferry::ferry ALIAS ferry)
  target_link_libraries(ferry INTERFACE ferry::api ferry::sim ferry::torch_backends)
endif()
if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()

if(FERRY_PYTHON)
  add_subdirectory(src/python)
endif()
if(FERRY_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
