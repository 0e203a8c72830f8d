include(GoogleTest.cmake)

# The simulator's own tests, and those of the engine and of the C++ interface, which run on it.
foreach(suite sim core api)
  file(GLOB sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  add_executable(${suite}_tests ${sources})
  target_link_libraries(${suite}_tests PRIVATE ferry::${suite} ferry::sim GTest::gtest_main)
  target_compile_options(${suite}_tests PRIVATE -O0)
  add_test(NAME ${suite} COMMAND ${suite}_tests)
endforeach()
target_link_libraries(sim_tests PRIVATE sim_checker)

# Only a program that asks for the checker has its signal handlers.
add_test(NAME checker_has_signal_handlers COMMAND ${CMAKE_NM} $<TARGET_FILE:sim_tests>)
add_test(NAME sim_has_no_signal_handlers COMMAND ${CMAKE_NM} $<TARGET_FILE:api_tests>)
set_tests_properties(checker_has_signal_handlers PROPERTIES PASS_REGULAR_EXPRESSION install_signal_handlers)
set_tests_properties(sim_has_no_signal_handlers PROPERTIES FAIL_REGULAR_EXPRESSION install_signal_handlers)
