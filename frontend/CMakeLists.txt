set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")
bison_target(parser syntax/parser.y "${generated}/parser.c" DEFINES_FILE "${generated}/parser.h"
             COMPILE_FLAGS "-Wall -Werror=conflicts-sr -Werror=conflicts-rr")
flex_target(lexer syntax/lexer.l "${generated}/lexer.c")
add_flex_bison_dependency(lexer parser)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(tgc_frontend STATIC ${sources} ${BISON_parser_OUTPUTS} ${FLEX_lexer_OUTPUTS})
target_include_directories(tgc_frontend SYSTEM PRIVATE "${generated}")
target_link_libraries(tgc_frontend PUBLIC tgc_ir)

file(GLOB_RECURSE prelude CONFIGURE_DEPENDS prelude/*.tg)
tg_embed(tgc_frontend tg_prelude_files "${CMAKE_CURRENT_SOURCE_DIR}" ${prelude})
