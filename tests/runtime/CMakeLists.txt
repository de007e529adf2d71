add_library(runtime_fixture STATIC fixture.c)
target_link_libraries(runtime_fixture PUBLIC tgc_runtime_linked)

add_executable(sim_check sim_check.c sim_threads.c sim_tiles.c)
target_link_libraries(sim_check PRIVATE runtime_fixture)
