add_executable(serving_bench main.cc)
target_link_libraries(serving_bench PRIVATE quire_http quire_grpc)
