# Sets `out` to the folder with the headers of the LibTorch in `root`. conda keeps them in the environment's include/.
function(ferry_torch_headers root out)
  find_path(ferry_found ATen/core/Tensor.h PATHS "${root}/include" "${root}/../../../../include" NO_DEFAULT_PATH NO_CACHE)
  if(NOT ferry_found)
    message(FATAL_ERROR "No LibTorch in '${root}'. Pass -DFERRY_TORCH_ROOT=<the folder with its include/ and lib/>.")
  endif()
  set(${out} "${ferry_found}" PARENT_SCOPE)
endfunction()

# Defines ferry::torch for the LibTorch in `root`, a folder with include/ and lib/.
# find_package(Torch) would demand a CUDA toolkit of a CUDA build, and nothing here needs one.
function(ferry_import_torch root)
  if(TARGET ferry::torch)
    return()
  endif()
  ferry_torch_headers("${root}" headers)
  # conda keeps the libraries in the environment's lib/, three levels above the package.
  set(places "${root}/lib" "${root}/../../..")
  foreach(name c10 torch_cpu torch)
    find_library(ferry_library_${name} ${name} PATHS ${places} NO_DEFAULT_PATH NO_CACHE REQUIRED)
    # The package may hold only links, and a library finds those that it needs beside its real file.
    file(REAL_PATH "${ferry_library_${name}}" ferry_library_${name})
  endforeach()
  add_library(ferry::torch INTERFACE IMPORTED)
  target_include_directories(ferry::torch INTERFACE "${headers}" "${headers}/torch/csrc/api/include")
  target_link_libraries(ferry::torch INTERFACE "${ferry_library_torch_cpu}" "${ferry_library_c10}")
  # conda's LibTorch may need a newer libstdc++ than the compiler's, and finds it beside itself at run time.
  target_link_options(ferry::torch INTERFACE "LINKER:--allow-shlib-undefined")
  target_compile_features(ferry::torch INTERFACE cxx_std_20)
  # Accelerator back ends register themselves when libtorch is loaded, so a program needs it without using a symbol.
  add_library(ferry::torch_backends INTERFACE IMPORTED)
  target_link_libraries(ferry::torch_backends INTERFACE
    "-Wl,--push-state,--no-as-needed" "${ferry_library_torch}" "-Wl,--pop-state")
endfunction()

# Sets `out` to the release of the LibTorch in `root`, such as 2.10.0.
function(ferry_torch_release root out)
  ferry_torch_headers("${root}" folder)
  file(GLOB headers "${folder}/torch/headeronly/version.h" "${folder}/torch/csrc/api/include/torch/version.h")
  set(parts "")
  foreach(header IN LISTS headers)
    file(STRINGS "${header}" lines REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) [0-9]+")
    string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
    list(APPEND parts ${numbers})
  endforeach()
  list(SUBLIST parts 0 3 parts)
  list(JOIN parts "." release)
  set(${out} "${release}" PARENT_SCOPE)
endfunction()
