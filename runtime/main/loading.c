/* Reads the checkpoints that the options name, and makes the model. A terminal sees a long load advance. */
#include "runtime/main/job.h"

#include "runtime/base/host.h"
#include "runtime/call/sizes.h"
#include "runtime/files/formats.h"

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

static TgStatus take_states(TgJob *job, const TgArchive *saved, const char *path, TgError *error)
{
    const char *first = NULL;
    int lacking = 0;
    for (uint32_t i = 0; i < job->image->buffers.count; i++) {
        if (tg_buffer(job->image, i)->kind != TG_BUFFER_STATE)
            continue;
        const char *name = tg_string(job->image, tg_buffer(job->image, i)->name);
        const TgItem *item = tg_archive_find_item(saved, name);
        if (item)
            TG_TRY(tg_archive_add_item(&job->weights, *item, error));
        else if (lacking++ == 0)
            first = name;
    }
    if (!lacking)
        return TG_OK;
    tg_say(error, "cannot resume from '%s', which lacks the state '%s'", path, first);
    if (lacking > 1)
        tg_say_more(error, " and %d more", lacking - 1);
    tg_say_more(error,
                "; to start a new run from what it has, give it as --weights and save to another file");
    return TG_ERROR_FILE;
}

/* A file of --weights that no run has trained yet is where a run starts. */
static TgStatus check_untrained(const TgJob *job, const TgFile *checkpoint, TgError *error)
{
    for (const TgFile *file = job->weights.files; file != checkpoint; file = file->next)
        if (tg_is_same_file(file->id, checkpoint->id))
            return TG_OK;
    return TG_FAIL(error, TG_ERROR_FILE,
                   "'%s' was not saved by a run with --data, so there is no step to resume from",
                   checkpoint->path);
}

static TgStatus resume(TgJob *job, const TgFile *checkpoint, TgError *error)
{
    TgArchive saved = {0};
    TgStatus status = tg_parse_safetensors(&saved, checkpoint, error);
    if (status == TG_OK && (saved.progress.step < 0 || saved.progress.row < 0)) {
        status = check_untrained(job, checkpoint, error);
    } else if (status == TG_OK) {
        job->progress = saved.progress;
        status = take_states(job, &saved, checkpoint->path, error);
    }
    tg_archive_free(&saved);
    return status;
}

/* The states of the checkpoint to resume from win over --weights, and any weights that it has kept lose. */
TgStatus tg_job_read_weights(TgJob *job, TgError *error)
{
    job->load_start = tg_host_seconds();
    if (job->options.resume) {
        TgPath path = tg_job_path(job, job->options.save_state);
        if (access(path.text, F_OK) == 0 || errno != ENOENT)
            TG_TRY(tg_read_checkpoint(&job->weights, path.text, error));
    }
    const TgFile *checkpoint = job->weights.files;
    for (int i = 0; i < job->options.weights.count; i++)
        TG_TRY(tg_read_weights(job->image, &job->weights,
                               tg_job_path(job, job->options.weights.items[i]).text, &job->unmatched, error));
    return checkpoint ? resume(job, checkpoint, error) : TG_OK;
}

/* Until the model is loaded, the first variant stands for all. */
static void follow_variant(TgJob *job)
{
    job->entry = tg_entry(job->model->image, (int)(job->entry - tg_entry(job->image, 0)));
    job->image = job->model->image;
}

TgStatus tg_job_load_model(TgJob *job, const TgHooks *hooks, TgError *error)
{
    const TgOptions *options = &job->options;
    Meter meter = {.image = job->image, .due = job->load_start + QUIET_SECONDS};
    for (uint32_t i = 0; i < job->image->buffers.count; i++)
        meter.total += weight_bytes(job->image, tg_buffer(job->image, i));
    TgError origin = {""};
    for (int i = 0; i < options->weights.count; i++)
        tg_say_more(&origin, "%s'%s'", i ? " and " : "", tg_job_path(job, options->weights.items[i]).text);
    TgWeightSource source = {.archive = &job->weights,
                             .origin = options->weights.count ? origin.message : NULL,
                             .unmatched = job->unmatched,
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
    if (status == TG_OK)
        follow_variant(job);
    return status;
}
