find_package(GTest REQUIRED)

# The simulator's own tests, and those of the engine and of the C++ interface, which run on it.
foreach(suite sim core api)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  if(sources)
    add_executable(${suite}_tests ${sources})
    target_link_libraries(${suite}_tests PRIVATE ferry::${suite} ferry::sim GTest::gtest_main)
    add_test(NAME ${suite} COMMAND ${suite}_tests)
  endif()
endforeach()
