foreach(program expr_check number_convert)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE tgc_ir)
endforeach()
