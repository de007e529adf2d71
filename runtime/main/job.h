/* One run of an executable, and the parts that carry it out. */
#ifndef TG_RUNTIME_MAIN_JOB_H
#define TG_RUNTIME_MAIN_JOB_H

#include "runtime/context.h"
#include "runtime/error.h"
#include "runtime/main/options.h"

#include <limits.h>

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
    TgMembership self;
    TgArchive weights, inputs, data;
    int64_t data_rows, batch_rows; /* along the first axis of each tensor of --data */
    TgProgress progress;
    int64_t *dims;
    TgModel *model;
    TgContext *context;
    TgOperand *operands; /* the inputs, then the outputs */
    DLTensor *views;     /* parallel to `operands` */
} TgJob;

/* One that is too long stays too long for the system, which says so. */
typedef struct {
    char text[PATH_MAX + 1];
} TgPath;

/* The word with this process's rank in place of each "{rank}". */
TgPath tg_job_path(const TgJob *job, const char *word);

/* Whether this rank writes the file: rank 0 does, and the others only where the path tells them apart. */
bool tg_job_writes(const TgJob *job, const char *word);

void tg_describe(const TgImage *image);

/* Carries out any --nproc. It returns in each rank, and in the launcher once they have ended. */
TgStatus tg_job_spawn(const TgJob *job, bool *is_rank, TgError *error);

/* Reads the files of the inputs, and settles every dim. Touches no device. */
TgStatus tg_job_read_inputs(TgJob *job, TgError *error);

/* Puts the first batch of --data among the inputs. */
TgStatus tg_job_take_first_batch(TgJob *job, TgError *error);
int64_t tg_job_last_step(const TgJob *job);

/* Checks that each --output can be written, before any work is done for it. */
TgStatus tg_job_check_outputs(const TgJob *job, TgError *error);

TgStatus tg_job_load_model(TgJob *job, const TgHooks *hooks, TgError *error);

/* The rest expect that the device has been entered. */

/* Allocates the operands, and fills the inputs. */
TgStatus tg_job_make_operands(TgJob *job, TgError *error);
void tg_job_free_operands(TgJob *job);

/* Enqueues one call. */
TgStatus tg_job_call(TgJob *job, TgError *error);

TgStatus tg_job_feed_batch(TgJob *job, TgError *error);
TgStatus tg_job_train(TgJob *job, TgError *error);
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
