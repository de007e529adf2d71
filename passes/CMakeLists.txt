file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(tgc_passes STATIC ${sources})
target_link_libraries(tgc_passes PUBLIC tgc_ir)
