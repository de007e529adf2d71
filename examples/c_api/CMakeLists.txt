# A project of its own, with tgc installed:  cmake -B build && cmake --build build && build/example-c-api
cmake_minimum_required(VERSION 3.22)
project(smooth C)

find_package(tgc REQUIRED)
tgc_add_model(smooth smooth.tg OPTIONS --target cpu)
add_executable(example-c-api main.c)
target_link_libraries(example-c-api PRIVATE smooth)
