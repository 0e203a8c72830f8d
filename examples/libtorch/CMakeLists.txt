# A project of its own, built against an installed ferry:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<ferry's prefix> && cmake --build build && build/train
cmake_minimum_required(VERSION 3.22)
project(train LANGUAGES CXX)

find_package(ferry REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE ferry::ferry)
