include(GoogleTest.cmake)

# The simulator's own tests, and those of the engine and of the C++ interface, which run on it.
foreach(suite sim core api)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  add_executable(${suite}_tests ${sources})
  target_link_libraries(${suite}_tests PRIVATE ferry::${suite} ferry::sim GTest::gtest_main)
  add_test(NAME ${suite} COMMAND ${suite}_tests)
endforeach()
