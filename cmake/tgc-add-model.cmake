# tgc_add_model(NAME SOURCE [OPTIONS option...] [DEPENDS file...])
#
# Makes the static library NAME from a .tg file. Whatever links it can include NAME.h, which declares
# tg_program_NAME. OPTIONS go to `tgc build`. DEPENDS lists the files that the source imports.
function(tgc_add_model name source)
  cmake_parse_arguments(PARSE_ARGV 2 model "" "" "OPTIONS;DEPENDS")
  if(model_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "tgc_add_model: put OPTIONS or DEPENDS before '${model_UNPARSED_ARGUMENTS}'")
  endif()
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}.tgc")
  file(MAKE_DIRECTORY "${folder}")
  add_custom_command(
    OUTPUT "${folder}/${name}.o" "${folder}/${name}.h"
    COMMAND tgc::tgc build "${source}" -o "${folder}/${name}.o" --emit object ${model_OPTIONS}
    DEPENDS tgc::tgc "${source}" ${model_DEPENDS}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Compiling model ${source}"
    VERBATIM)
  add_library(${name} STATIC "${folder}/${name}.o" "${folder}/${name}.h")
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE C)
  target_include_directories(${name} SYSTEM INTERFACE "${folder}")
  target_link_libraries(${name} INTERFACE mvec m pthread dl)
endfunction()
