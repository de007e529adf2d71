# What `pip install .` builds: the compiler, and beside it the prelude's source, from which the module learns
# which operators the compiler has.
cmake_minimum_required(VERSION 3.22)
project(tg_compiler_wheel LANGUAGES C CXX ASM)

add_subdirectory(.. compiler)

install(TARGETS tgc DESTINATION tgc/bin)
install(DIRECTORY ../frontend/prelude/core ../frontend/prelude/aten DESTINATION tgc/operators)
install(FILES _tgc_command.py DESTINATION .)
