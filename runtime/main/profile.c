/* --profile and --trace: the time of each step, from marks between steps that run one at a time. */
#include "runtime/main/job.h"

#include "runtime/main/output/write.h"
#include "runtime/main/stopwatch.h"
#include "runtime/ranks/collective.h"

#include <inttypes.h>
#include <stdlib.h>

/* The host enqueues about this many steps while the GPU does one flush. */
enum { ROUNDS = 7, STEPS_PER_FLUSH = 8 };

typedef struct {
    int step;
    double seconds;
} Launch;

/* The launches of one step, or of all the steps of one kernel. */
typedef struct {
    int step; /* the first */
    int64_t launches;
    double seconds, bytes, flops;
} Row;

typedef struct {
    TgContext *context;
    TgStopwatch watch;
    Launch *launches; /* of the last round, in order */
    size_t count, capacity;
    double (*rounds)[ROUNDS]; /* for each step, its time in each round */
    Row *steps, *kernels;
} Profile;

static TgStatus time_step(void *user, TgContext *context, int step, void *stream, TgError *error)
{
    Profile *profile = user;
    if (tg_context_size(context, tg_context_step(profile->context, step)->blocks) == 0)
        return TG_OK;
    if (profile->count == profile->capacity) {
        Launch *launches = realloc(profile->launches, (2 * profile->capacity + 1) * sizeof *launches);
        if (!launches)
            return TG_NO_MEMORY(error);
        profile->launches = launches;
        profile->capacity = 2 * profile->capacity + 1;
    }
    profile->launches[profile->count++].step = step;
    TG_TRY(context->device->ops->launch(context, step, 1, stream, error));
    return tg_stopwatch_mark(&profile->watch, error);
}

static TgStatus run_round(Profile *profile, int round, TgError *error)
{
    TgContext *context = profile->context;
    int steps = (int)context->layout->entry->steps.count;
    profile->count = profile->watch.count = 0;
    TG_TRY(tg_context_agree(context, error));
    TG_TRY(tg_stopwatch_prepare(&profile->watch, 1 + steps / STEPS_PER_FLUSH, error));
    TG_TRY(tg_stopwatch_mark(&profile->watch, error));
    TG_TRY(tg_context_walk(context, 0, steps, time_step, profile, NULL, error));
    TG_TRY(tg_context_finish(context, NULL, error));
    for (size_t i = 0; i < profile->count; i++) {
        Launch *launch = &profile->launches[i];
        TG_TRY(tg_stopwatch_read(&profile->watch, i, &launch->seconds, error));
        profile->rounds[launch->step][round] += launch->seconds;
    }
    return TG_OK;
}

static void add_to(Row *row, const Profile *profile, int step, double seconds)
{
    if (row->launches++ == 0)
        row->step = step;
    row->seconds += seconds;
    row->bytes += (double)tg_context_size(profile->context, tg_context_step(profile->context, step)->bytes);
    row->flops += (double)tg_context_size(profile->context, tg_context_step(profile->context, step)->flops);
}

/* The time that the device's peak rates allow for the row's work, as a share of what it took. */
static void print_roofline(const TgDevice *device, const Row *row)
{
    if (device->peak_bytes_per_second == 0) {
        printf(" %8s", "-");
        return;
    }
    double moving = row->bytes / device->peak_bytes_per_second;
    double computing = device->peak_flops > 0 ? row->flops / device->peak_flops : 0;
    printf(" %7.0f%%", 100 * (moving > computing ? moving : computing) / row->seconds);
}

static void print_occupancy(TgContext *context, const TgStep *step)
{
    int registers;
    double share;
    if (step->kind == TG_STEP_LAUNCH &&
        context->device->ops->occupancy(context, step, &registers, &share, NULL) == TG_OK)
        printf(" %9d %8.0f%%", registers, 100 * share);
    else
        printf(" %9s %9s", "-", "-");
}

static void print_rows(const Profile *profile, const char *heading, const Row *rows, uint32_t count,
                       double total)
{
    const TgImage *image = profile->context->image;
    bool has_occupancy = profile->context->device->ops->occupancy;
    printf("%6s %10s %6s %8s %8s %8s %9s %8s%s  %s\n", heading, "us", "share", "launches", "blocks", "GB/s",
           "GFLOP/s", "roofline", has_occupancy ? " registers occupancy" : "", "name (source)");
    for (const Row *row = rows; row < rows + count; row++) {
        if (row->launches == 0)
            continue;
        const TgStep *step = tg_context_step(profile->context, row->step);
        printf("%6d %10.1f %5.1f%% %8" PRId64 " %8" PRId64 " %8.1f %9.1f",
               rows == profile->steps ? row->step : step->kernel, 1e6 * row->seconds,
               100 * row->seconds / total, row->launches, tg_context_size(profile->context, step->blocks),
               1e-9 * row->bytes / row->seconds, 1e-9 * row->flops / row->seconds);
        print_roofline(profile->context->device, row);
        if (has_occupancy)
            print_occupancy(profile->context, step);
        printf("  %s (%s)\n", tg_step_name(image, step), tg_string(image, step->sources));
    }
}

static int by_falling_time(const void *a, const void *b)
{
    double x = ((const Row *)a)->seconds, y = ((const Row *)b)->seconds;
    return (x < y) - (x > y);
}

static void print_profile(Profile *profile)
{
    const TgContext *context = profile->context;
    double total = 0;
    for (size_t i = 0; i < profile->count; i++) {
        int step = profile->launches[i].step;
        double seconds = profile->steps[step].launches ? 0 : tg_median(profile->rounds[step], ROUNDS);
        add_to(&profile->steps[step], profile, step, seconds);
        if (tg_context_step(profile->context, step)->kind == TG_STEP_LAUNCH)
            add_to(&profile->kernels[tg_context_step(profile->context, step)->kernel], profile, step,
                   seconds);
        total += seconds;
    }
    qsort(profile->kernels, context->image->kernels.count, sizeof(Row), by_falling_time);
    print_rows(profile, "step", profile->steps, context->layout->entry->steps.count, total);
    putchar('\n');
    print_rows(profile, "kernel", profile->kernels, context->image->kernels.count, total);
    printf("\n%zu launches, %.1f us with none overlapped, %.1f MB of workspace, on %s\n", profile->count,
           1e6 * total, 1e-6 * (double)context->layout->workspace_bytes, context->device->name);
}

/* Chrome's trace event format, with times in microseconds. */
static TgStatus write_trace(FILE *stream, const void *user, TgError *error)
{
    (void)error;
    const Profile *profile = user;
    const TgImage *image = profile->context->image;
    fputs("{\"traceEvents\":[\n{\"ph\":\"M\",\"pid\":0,\"name\":\"process_name\",\"args\":{\"name\":",
          stream);
    tg_write_json_string(stream, profile->context->device->name);
    fputs("}}", stream);
    int64_t start = 0;
    for (const Launch *launch = profile->launches; launch < profile->launches + profile->count; launch++) {
        const TgStep *step = tg_context_step(profile->context, launch->step);
        int64_t nanoseconds = (int64_t)(1e9 * launch->seconds);
        fprintf(stream, ",\n{\"ph\":\"X\",\"pid\":0,\"tid\":0,\"ts\":%.3f,\"dur\":%.3f,\"name\":",
                1e-3 * (double)start, 1e-3 * (double)nanoseconds);
        tg_write_json_string(stream, tg_step_name(image, step));
        fprintf(stream, ",\"args\":{\"step\":%d,\"bytes\":%" PRId64 ",\"flops\":%" PRId64 ",\"source\":",
                launch->step, tg_context_size(profile->context, step->bytes),
                tg_context_size(profile->context, step->flops));
        tg_write_json_string(stream, tg_string(image, step->sources));
        fputs("}}", stream);
        start += nanoseconds;
    }
    fputs("\n]}\n", stream);
    return TG_OK;
}

static TgStatus measure(Profile *profile, const TgJob *job, TgError *error)
{
    for (int round = 0; round < ROUNDS; round++)
        TG_TRY(run_round(profile, round, error));
    if (tg_job_writes(job, ""))
        print_profile(profile);
    const char *trace = job->options.trace;
    return trace && tg_job_writes(job, trace)
               ? tg_write_file(tg_job_path(job, trace).text, write_trace, profile, error)
               : TG_OK;
}

TgStatus tg_job_profile(TgJob *job, TgError *error)
{
    Profile profile = {.context = job->context, .watch.context = job->context};
    profile.rounds = calloc(job->entry->steps.count + 1, sizeof *profile.rounds);
    profile.steps = calloc(job->entry->steps.count + 1, sizeof *profile.steps);
    profile.kernels = calloc(job->image->kernels.count + 1, sizeof *profile.kernels);
    TgStatus status = profile.rounds && profile.steps && profile.kernels ? measure(&profile, job, error)
                                                                         : TG_NO_MEMORY(error);
    tg_stopwatch_free(&profile.watch);
    free(profile.launches);
    free(profile.rounds);
    free(profile.steps);
    free(profile.kernels);
    return status;
}
