# Builds the C example as a user's own project would.
set(library "${CMAKE_CURRENT_BINARY_DIR}/libsmooth.so")
add_custom_command(
  OUTPUT "${library}" "${CMAKE_CURRENT_BINARY_DIR}/libsmooth.h"
  COMMAND tgc build "${CMAKE_CURRENT_SOURCE_DIR}/c_api/smooth.tg" -o "${library}" --emit shared --target cpu
  DEPENDS tgc c_api/smooth.tg
  VERBATIM)
add_executable(example-c-api c_api/main.c "${CMAKE_CURRENT_BINARY_DIR}/libsmooth.h")
target_include_directories(example-c-api SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(example-c-api PRIVATE "${library}")
