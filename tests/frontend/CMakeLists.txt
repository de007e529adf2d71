# Compiled here so that it keeps building; fuzz_source.py links it with libFuzzer.
add_library(fuzz_source OBJECT fuzz_source.c)
