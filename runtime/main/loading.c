/* Reads the checkpoints that the options name, and makes the model. A terminal sees a long load advance. */
#include "runtime/main/job.h"

#include "runtime/host.h"
#include "runtime/sizes.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

static const double QUIET_SECONDS = 1, REDRAW_SECONDS = 0.1;

typedef struct {
    const TgImage *image;
    double done, total; /* bytes of weights */
    double due;         /* when to show them next */
    bool is_shown;
} Meter;

static double weight_bytes(const TgImage *image, const TgBuffer *buffer)
{
    return buffer->kind == TG_BUFFER_WEIGHT ? (double)tg_declared_size(image, buffer->bytes, NULL) : 0;
}

static void show(Meter *meter, const char *end)
{
    fprintf(stderr, "\rloaded %.0f of %.0f MB of weights%s", 1e-6 * meter->done, 1e-6 * meter->total, end);
    meter->due = tg_host_seconds() + REDRAW_SECONDS;
    meter->is_shown = true;
}

static void count_weight(void *watcher, const TgBuffer *buffer)
{
    Meter *meter = watcher;
    meter->done += weight_bytes(meter->image, buffer);
    if (tg_host_seconds() >= meter->due)
        show(meter, "");
}

/* The checkpoint's state takes the place of any in --weights. */
static TgStatus resume(TgJob *job, TgError *error)
{
    TgPath path = tg_job_path(job, job->options.save_state);
    if (access(path.text, F_OK) != 0 && errno == ENOENT)
        return TG_OK;
    TG_TRY(tg_read_checkpoint(&job->weights, path.text, error));
    job->progress = job->weights.progress;
    if (job->progress.step < 0 || job->progress.row < 0)
        return TG_FAIL(error, TG_ERROR_FILE,
                       "'%s' was not saved by a run with --data, so there is no step to resume from",
                       path.text);
    return TG_OK;
}

/* A state that the checkpoint lacks is no error, but parameters that start as zeros would spoil a run. */
static void warn_of_missed_state(const TgJob *job)
{
    for (uint32_t i = 0; i < job->image->buffers.count; i++) {
        const TgBuffer *buffer = tg_buffer(job->image, i);
        const char *name = tg_string(job->image, buffer->name);
        bool is_missing = buffer->kind == TG_BUFFER_STATE && !tg_archive_find(&job->weights, name);
        const char *near = is_missing ? tg_near_match(job->image, &job->weights, name, 0) : NULL;
        if (near) {
            fprintf(stderr,
                    "warning: the state '%s' starts as zeros, as the checkpoint lacks it (found '%s')\n",
                    name, near);
            return;
        }
    }
}

TgStatus tg_job_load_model(TgJob *job, const TgHooks *hooks, TgError *error)
{
    const TgOptions *options = &job->options;
    Meter meter = {.image = job->image, .due = tg_host_seconds() + QUIET_SECONDS};
    for (uint32_t i = 0; i < job->image->buffers.count; i++)
        meter.total += weight_bytes(job->image, tg_buffer(job->image, i));
    TgError origin = {""};
    for (int i = 0; i < options->weights.count; i++) {
        TgPath path = tg_job_path(job, options->weights.items[i]);
        TG_TRY(tg_read_checkpoint(&job->weights, path.text, error));
        tg_say_more(&origin, "%s'%s'", i ? " and " : "", path.text);
    }
    if (options->resume)
        TG_TRY(resume(job, error));
    if (tg_job_writes(job, ""))
        warn_of_missed_state(job);
    TgWeightSource source = {.archive = &job->weights,
                             .origin = options->weights.count ? origin.message : NULL,
                             .invent = options->random ? tg_random_weight : NULL,
                             .user = &options->seed,
                             .on_weight =
                                 isatty(STDERR_FILENO) && tg_job_writes(job, "") ? count_weight : NULL,
                             .watcher = &meter};
    TgPlace place = {.number = tg_world_size(job->image) > 1 ? job->self.local_rank : 0, .wraps = true};
    if (options->device >= 0)
        place = (TgPlace){.number = (int)options->device};
    TgStatus status = tg_model_open(job->program, place, &source, hooks, &job->model, error);
    if (meter.is_shown)
        show(&meter, "\n");
    return status;
}
