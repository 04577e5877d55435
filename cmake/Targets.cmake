# A folder is one library, and a folder of tests is one program.

# Lists the sources of the current folder, less main.cc. Files named *_sm90.cu are compiled for Hopper alone.
function(quire_folder_sources out)
  file(GLOB sources CONFIGURE_DEPENDS *.cc *.cu)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  foreach(source IN LISTS sources)
    if(source MATCHES "\\.cu$" AND NOT source MATCHES "_sm90\\.cu$")
      set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${QUIRE_CUDA_PORTABLE_CODE}")
    endif()
  endforeach()
  set(${out} ${sources} PARENT_SCOPE)
endfunction()

# quire_library(NAME [DEPENDENCY...])
function(quire_library name)
  quire_folder_sources(sources)
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

# quire_test(NAME [DEPENDENCY...]). The program finds tests/data through the macro QUIRE_TEST_DATA.
function(quire_test name)
  quire_folder_sources(sources)
  add_executable(${name} ${sources})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/test-bin)
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  # Relative to the source root, where tests run, so that objects do not depend on the checkout's path.
  target_compile_definitions(${name} PRIVATE QUIRE_TEST_DATA="tests/data")
  # Test bodies take several times longer to optimise than to run.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

# Adds every folder below the current one that has a CMakeLists.txt.
function(quire_add_subdirectories)
  file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
  foreach(list IN LISTS lists)
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endfunction()
