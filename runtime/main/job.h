/* One run of an executable, and the parts that carry it out. */
#ifndef TG_RUNTIME_MAIN_JOB_H
#define TG_RUNTIME_MAIN_JOB_H

#include "runtime/context.h"
#include "runtime/error.h"
#include "runtime/main/options.h"

/* An input or output in the device's memory. */
typedef struct {
    const TgBuffer *buffer;
    TgItem item;
    TgSlot slot;
} TgOperand;

typedef struct {
    const TgProgram *program;
    const TgImage *image;
    const TgEntry *entry;
    TgOptions options;
    TgArchive weights, inputs;
    int64_t *dims;
    TgModel *model;
    TgContext *context;
    TgOperand *operands; /* the inputs, then the outputs */
    DLTensor *views;     /* parallel to `operands` */
} TgJob;

void tg_describe(const TgImage *image);

/* Reads the files of the inputs, and settles every dim. Touches no device. */
TgStatus tg_job_read_inputs(TgJob *job, TgError *error);

/* Checks that each --output can be written, before any work is done for it. */
TgStatus tg_job_check_outputs(const TgJob *job, TgError *error);

/* The rest expect that the device has been entered. */

/* Allocates the operands, and fills the inputs. */
TgStatus tg_job_make_operands(TgJob *job, TgError *error);
void tg_job_free_operands(TgJob *job);

/* Enqueues one call. */
TgStatus tg_job_call(TgJob *job, TgError *error);

TgStatus tg_job_report_results(TgJob *job, TgError *error);
TgStatus tg_job_save_state(TgJob *job, TgError *error);
TgStatus tg_job_bench(TgJob *job, TgError *error);
TgStatus tg_job_profile(TgJob *job, TgError *error);

/* Hooks that stop at the first NaN, after doing what `inner` does. That outlives them, and has no `execute`.
 */
TgHooks tg_nan_hooks(const TgHooks *inner);

/* Fill a contiguous host tensor from the int64_t at `seed` and the name alone, so alike on every target. */
void tg_random_input(const void *seed, const char *name, const TgTensor *tensor);
void tg_random_weight(const void *seed, const char *name, const TgTensor *tensor);

/* Prints a host tensor as PyTorch does. */
void tg_print_tensor(const TgTensor *tensor);

#endif
