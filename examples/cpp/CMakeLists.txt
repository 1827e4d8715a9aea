cmake_minimum_required(VERSION 3.22)
project(RunModel LANGUAGES CXX)

find_package(Steppe 0.1 REQUIRED)
add_executable(run_model run_model.cpp)
target_link_libraries(run_model PRIVATE Steppe::steppe)
