/* One run of an executable, and the parts that carry it out. */
#ifndef TG_RUNTIME_MAIN_JOB_H
#define TG_RUNTIME_MAIN_JOB_H

#include "runtime/base/error.h"
#include "runtime/call/context.h"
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
    const TgFile *unmatched;       /* the first of --weights that is of no use, if any */
    const TgFile *updated;         /* the file of `weights` that --save-state rewrites, if any */
    double load_start;             /* when the reading of the weights began */
    int64_t data_rows, batch_rows; /* along the first axis of each tensor of --data */
    TgProgress progress;
    int stop_signal; /* the signal that stopped training, on this rank or another; or 0 */
    int64_t *dims;
    TgModel *model;
    TgContext *context;
    TgOperand *operands; /* the inputs, then the outputs */
    DLTensor *views;     /* parallel to `operands` */
} TgJob;

/* A path that is too long for this buffer is still too long when it is cut, so the system reports it. */
typedef struct {
    char text[PATH_MAX + 1];
} TgPath;

/* The word with a rank, or this process's, in place of each "{rank}". */
TgPath tg_rank_path(int rank, const char *word);
TgPath tg_job_path(const TgJob *job, const char *word);

/* Whether a rank, or this one, writes the file: rank 0 does, and the others only where the path tells them
 * apart. */
bool tg_rank_writes(const TgJob *job, int rank, const char *word);
bool tg_job_writes(const TgJob *job, const char *word);

void tg_describe(const TgProgram *program);

/* Carries out any --nproc. It returns in each rank, and in the launcher once they have ended. */
TgStatus tg_job_spawn(TgJob *job, bool *is_rank, TgError *error);

/* Reads the files of the inputs, and settles every dim. Touches no device. */
TgStatus tg_job_read_inputs(TgJob *job, TgError *error);

/* Puts the first batch of --data among the inputs. */
TgStatus tg_job_take_first_batch(TgJob *job, TgError *error);
int64_t tg_job_last_step(const TgJob *job);

/* Reads the files of --weights and --resume. */
TgStatus tg_job_read_weights(TgJob *job, TgError *error);

/* Checks that each --output names results that its format can hold. */
TgStatus tg_job_check_requests(const TgJob *job, TgError *error);

/* The value of an --output without its "NAME=". */
const char *tg_job_output_word(const TgJob *job, const char *value);

/* Checks, before any work is done, that each output can be written and destroys nothing that the run reads or
 * writes. Sets `updated`. */
TgStatus tg_job_check_overwrites(TgJob *job, TgError *error);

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

/* Checks that saving these states would not put NaNs in the place of good values. */
TgStatus tg_job_check_states(const TgJob *job, const TgItem *states, size_t count, TgError *error);

/* Returns hooks that run those of `inner` and then stop at the first NaN. `inner` must outlive them, and must
 * have no `execute`. */
TgHooks tg_nan_hooks(const TgHooks *inner);

/* These fill a contiguous host tensor from the int64_t at `seed` and the name alone, so the values are the
 * same on every target. */
void tg_random_input(const void *seed, const char *name, const TgTensor *tensor);
void tg_random_weight(const void *seed, const char *name, const TgTensor *tensor);

/* Prints a host tensor as PyTorch does. */
void tg_print_tensor(const TgTensor *tensor);

#endif
