cmake_minimum_required(VERSION 3.16)
project(subpool_examples CXX)

find_package(subpool 0.1 REQUIRED)
add_executable(usm_layer usm_layer.cpp)
target_compile_features(usm_layer PRIVATE cxx_std_17)
target_link_libraries(usm_layer PRIVATE subpool::subpool)
