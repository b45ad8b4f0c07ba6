cmake_minimum_required(VERSION 3.22...4.1)
project(tensorwire LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

option(TENSORWIRE_MODULE "Build the Python module" ON)
option(TENSORWIRE_TESTS "Build the native tests" OFF)
option(TENSORWIRE_LTO "Optimise across files, so that a message's path is inlined" ON)

if(TENSORWIRE_LTO AND CMAKE_BUILD_TYPE STREQUAL "Release")
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
endif()

find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
  native/os/*.cpp native/data/*.cpp native/link/*.cpp native/protocol/*.cpp native/engine/*.cpp)
add_library(core OBJECT ${core_sources})
target_include_directories(core PUBLIC native)
target_compile_options(core PUBLIC -Wall -Wextra -fno-plt)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 takes joining two strings for an overlapping copy.
  target_compile_options(core PUBLIC -Wno-restrict)
endif()
target_link_libraries(core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(TENSORWIRE_MODULE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS native/binding/*.cpp)
  nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # By default GCC stops inlining long before it reaches the small functions on a message's path.
    target_link_options(_core PRIVATE --param=inline-unit-growth=150)
  endif()
  # See native/binding/thread_exit.cpp.
  target_link_options(_core PRIVATE LINKER:--wrap=__gxx_personality_v0)
  target_link_libraries(_core PRIVATE core Python::NumPy)
  install(TARGETS _core LIBRARY DESTINATION tensorwire)
endif()

if(TENSORWIRE_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
endif()
