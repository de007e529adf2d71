/* One run of the command. */
#ifndef TG_DRIVER_SESSION_H
#define TG_DRIVER_SESSION_H

#include "driver/tuning.h"
#include "frontend/frontend.h"
#include "passes/pipeline.h"

typedef struct {
    const char *name;
    double seconds;
} Timing;

typedef struct {
    Context ctx;
    Options options;
    Program program;
    Unit unit;
    NodeList kernel_files; /* a prim.cuda_kernel for each */
    Tuning tuning;         /* what --tuning names */
    Tuner tuner;
    int passes_run;      /* of the pipeline */
    const char *scratch; /* NULL until it is needed */
    VEC(Timing) timings;
    double start, lap_start;
} Session;

/* Evaluates the source into `program` and `unit`. */
void session_load(Session *session);

/* Sets the unit's target from the options. */
void session_choose_target(Session *session, WantedTarget instead_of_auto);

/* Chooses the target for text that should be the same on every machine, so `auto` looks at no hardware. */
void session_choose_portable_target(Session *session);

void session_run_pass(Session *session, const Pass *pass);

/* Runs the pipeline on to the end of one of its passes; or not at all, for NULL. */
void session_run_through(Session *session, const Pass *last);

/* Runs the pipeline on to a stage no later than STAGE_PLAN. */
void session_run_to(Session *session, Stage stage);

/* Fills in every option but the symbol, the assembler and the scratch folder. */
BackendOptions session_backend_options(Session *session);

/* Fills in every option but the symbol. */
BackendOptions session_assembly_options(Session *session);

/* Books the time since the last lap to the step of that name. */
void session_lap(Session *session, const char *name);

/* The path of a file in a private folder, or of the folder itself when `name` is NULL. */
const char *session_scratch(Session *session, const char *name);

/* Fails if writing `path` would destroy a file that the compilation reads, or a file of tensors. */
void session_check_output(Session *session, const char *path);

/* The arguments for the compiled program: the user's, after those that keep it from replacing tgc's files. */
Strings session_program_arguments(Session *session);

/* Removes the private folder, and prints the times if they were asked for. It may be called again. */
void session_finish(Session *session);

#endif
