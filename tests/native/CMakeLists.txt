# One program holds all the native tests. `make test-native` builds it once for each sanitizer.
file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${test_sources})
target_link_libraries(native_tests PRIVATE core)
