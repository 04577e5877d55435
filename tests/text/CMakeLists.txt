add_executable(text_driver driver.cc)
set_target_properties(text_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/test-bin)
target_link_libraries(text_driver PRIVATE quire_text)
target_compile_options(text_driver PRIVATE -O0)
