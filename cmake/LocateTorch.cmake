# Sets torch_root, and for a Python build torch_version, from the torch that the user already has.
if(FERRY_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
elseif(NOT FERRY_TORCH_ROOT)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
endif()

if(FERRY_TORCH_ROOT AND NOT FERRY_PYTHON)
  set(torch_root "${FERRY_TORCH_ROOT}")
else()
  # pip hides the environment from an isolated build through these variables. Without them torch is in sight again.
  foreach(prefix "" "${CMAKE_COMMAND};-E;env;--unset=PYTHONPATH;--unset=PYTHONNOUSERSITE")
    execute_process(COMMAND ${prefix} "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/describe_torch.py"
      OUTPUT_VARIABLE description RESULT_VARIABLE failed)
    if(NOT failed)
      break()
    endif()
  endforeach()
  if(failed)
    message(FATAL_ERROR
      "torchferry is built against your own torch, and ${Python_EXECUTABLE} has none.\n"
      "With pip, run this and then repeat your command:\n"
      "  python -m pip install 'torch>=2.10'\n"
      "With `uv pip`, run this and then repeat your command with --no-build-isolation:\n"
      "  uv pip install 'torch>=2.10' scikit-build-core cmake ninja\n"
      "With `uv add`, put this into your pyproject.toml and then repeat your command:\n"
      "  [tool.uv.extra-build-dependencies]\n"
      "  torchferry = [{ requirement = \"torch\", match-runtime = true }]\n")
  endif()
  list(GET description 0 torch_version)
  list(GET description 1 torch_root)
  list(GET description 2 environment_include)
endif()

ferry_torch_release("${torch_root}" torch_release)
if(torch_release VERSION_LESS 2.10)
  message(FATAL_ERROR "torchferry needs torch 2.10 or newer, and ${torch_root} has '${torch_release}'. Run:\n"
    "  python -m pip install --upgrade 'torch>=2.10'")
endif()
message(STATUS "Building against torch ${torch_release} in ${torch_root}")
