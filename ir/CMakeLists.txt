file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(tgc_ir STATIC ${sources})
target_link_libraries(tgc_ir PUBLIC m)
