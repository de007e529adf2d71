# tg_embed(TARGET SYMBOL BASE FILE...) adds the files to TARGET as the array `const EmbeddedFile SYMBOL[]` of
# ir/base/embedded.h. Each is named by its path relative to BASE.
function(tg_embed target symbol base)
  set(data "")
  set(table "")
  set(number 0)
  foreach(file IN LISTS ARGN)
    file(RELATIVE_PATH name "${base}" "${file}")
    string(APPEND data ".balign 16\n.Lstart${number}: .incbin \"${file}\"\n.Lend${number}: .byte 0\n")
    string(APPEND data ".Lname${number}: .asciz \"${name}\"\n")
    string(APPEND table ".quad .Lname${number}, .Lstart${number}, .Lend${number} - .Lstart${number}\n")
    math(EXPR number "${number} + 1")
  endforeach()
  set(assembly "${CMAKE_CURRENT_BINARY_DIR}/${symbol}.s")
  file(CONFIGURE OUTPUT "${assembly}" @ONLY CONTENT
       ".section .rodata\n@data@.section .data.rel.ro\n.balign 8\n.globl @symbol@\n@symbol@:\n@table@.quad 0, 0, 0
.section .note.GNU-stack, \"\", @progbits\n")
  set_source_files_properties("${assembly}" PROPERTIES OBJECT_DEPENDS "${ARGN}")
  target_sources(${target} PRIVATE "${assembly}")
endfunction()
