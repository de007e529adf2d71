file(GLOB sources CONFIGURE_DEPENDS *.c)
file(GLOB interpreter CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/ir/interpret/*.c")
file(GLOB layers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/*/CMakeLists.txt")
set(missing "")
set(libraries "")
foreach(layer frontend passes backend)
  string(TOUPPER ${layer} name)
  if(TARGET tgc_${layer})
    list(APPEND libraries tgc_${layer})
  else()
    list(APPEND missing NO_${name})
  endif()
endforeach()
if(NOT TARGET tgc_runtime OR NOT interpreter)
  list(APPEND missing NO_RUNTIME)
  list(FILTER sources EXCLUDE REGEX "/(interpret|call|describe|explain|verify|compare).c$")
endif()

add_executable(tgc ${sources})
target_compile_definitions(tgc PRIVATE TGC_VERSION="${PROJECT_VERSION}" ${missing})
target_link_libraries(tgc PRIVATE ${libraries} tgc_ir ${CMAKE_DL_LIBS})
target_link_options(tgc PRIVATE -Wl,--gc-sections)
add_executable(tgc::tgc ALIAS tgc)

if(NOT NO_RUNTIME IN_LIST missing)
target_link_libraries(tgc PRIVATE tgc_runtime_linked)

# tgc carries what it links programs with, so that it works from any folder.
set(carried "${CMAKE_CURRENT_BINARY_DIR}/carried")
set(texts "${PROJECT_SOURCE_DIR}/runtime/tg.h" "${CMAKE_CURRENT_SOURCE_DIR}/page.html")
set(files runtime.a main.a tg.h page.html)
list(TRANSFORM files PREPEND "${carried}/")
add_custom_command(
  OUTPUT ${files}
  COMMAND "${CMAKE_COMMAND}" -E copy "$<TARGET_FILE:tgc_runtime>" "${carried}/runtime.a"
  COMMAND "${CMAKE_COMMAND}" -E copy "$<TARGET_FILE:tgc_runtime_main>" "${carried}/main.a"
  COMMAND "${CMAKE_COMMAND}" -E copy ${texts} "${carried}"
  DEPENDS tgc_runtime tgc_runtime_main ${texts}
  VERBATIM)
tg_embed(tgc CARRIED_FILES "${carried}" ${files})
endif()
