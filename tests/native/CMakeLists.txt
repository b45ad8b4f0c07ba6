# One program holds all the native tests. `make test-native` builds it once for each sanitizer.
find_package(doctest REQUIRED)
file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${test_sources})
target_link_libraries(native_tests PRIVATE core doctest::doctest)
# The two forms of `operator new`, `Reserve::lend` and `mmap`: see shortage.cpp.
foreach(symbol _Znwm _ZnwmRKSt9nothrow_t _ZN2tw7Reserve4lendEm mmap)
  target_link_options(native_tests PRIVATE LINKER:--wrap=${symbol})
endforeach()
target_compile_definitions(native_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)

# Compiling takes far longer than running, so headers are read once and the tests' own code is not
# optimised. Nor are the reduction kernels, which these tests do not call.
target_compile_options(native_tests PRIVATE -O0)
set_target_properties(native_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(../../native/data/reduce.cpp TARGET_DIRECTORY core
  PROPERTIES COMPILE_OPTIONS -O0)
