/* The command line. */
#ifndef TG_DRIVER_OPTIONS_H
#define TG_DRIVER_OPTIONS_H

#include <stdbool.h>

#include "passes/pipeline.h"

enum { EXIT_USAGE = 2 };

/* Each of these enumerations is in the order of its spellings in options.c. */
typedef enum {
    COMMAND_BUILD,
    COMMAND_RUN,
    COMMAND_CHECK,
    COMMAND_DUMP,
    COMMAND_OPT,
    COMMAND_EXPLAIN,
    COMMAND_TUNE
} Command;
typedef enum { EMIT_EXE, EMIT_SHARED, EMIT_OBJECT } Emit;
typedef enum { WANT_AUTO, WANT_CUDA, WANT_CUDA_SIM, WANT_CPU, WANT_OPENCL, WANT_HIP } WantedTarget;
typedef enum { STAGE_ATEN, STAGE_CORE, STAGE_PRIMS, STAGE_FUSED, STAGE_PLAN, STAGE_LLVM, STAGE_PTX } Stage;
typedef enum { FORMAT_TEXT, FORMAT_DOT, FORMAT_HTML } Format;

typedef VEC(const char *) Strings;

typedef struct {
    Command command;
    const char *source;
    const char *output;        /* NULL for the default */
    const char *arch;          /* the first of `archs`, or NULL */
    const char *tuning;        /* the path of a tuning file, or NULL */
    const char *schedule_seed; /* any text, or NULL */
    WantedTarget target;
    Emit emit;
    Stage stage;
    Format format;
    Quantization quantization;
    int world_size; /* 0 unless given */
    Strings defines, passes;
    Strings archs;     /* of --arch, each once, the latest first */
    Strings dims;      /* each NAME=VALUE, for `explain` */
    Strings given;     /* each of the compiler's own options, and its value */
    Strings forwarded; /* the arguments that `run` and `tune` give to the program */
    bool has_stage, tf32_matmul, tf32_conv, deterministic, line_info, no_fusion, print_after_all, time_passes,
        interpret, verify;
} Options;

/* Returns false, with the exit status in `status`, when it has printed the help, the version or an error. */
bool options_parse(Arena *arena, int argc, char **argv, Options *options, int *status);

const char *stage_name(Stage stage);

#endif
