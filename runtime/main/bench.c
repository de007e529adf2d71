/* --bench: the median time of a call, with the L2 cache flushed before each on a GPU. */
#include "runtime/main/job.h"

#include "runtime/base/host.h"
#include "runtime/main/stopwatch.h"

#include <stdio.h>

enum { TRIAL_CALLS = 3, LEAST_CALLS = 5, MOST_CALLS = 2000 };

static const double WARM_UP_SECONDS = 0.025, MEASURED_SECONDS = 0.15;

static TgStatus time_calls(TgJob *job, TgStopwatch *watch, size_t calls, TgError *error)
{
    watch->count = 0;
    for (size_t i = 0; i < calls; i++) {
        TG_TRY(tg_stopwatch_prepare(watch, 1, error));
        TG_TRY(tg_stopwatch_mark(watch, error));
        TG_TRY(tg_job_call(job, error));
        TG_TRY(tg_stopwatch_mark(watch, error));
    }
    return tg_context_finish(job->context, NULL, error);
}

static size_t calls_within(double seconds, double each, size_t least)
{
    double calls = seconds / each;
    return calls > MOST_CALLS ? MOST_CALLS : calls < (double)least ? least : (size_t)calls;
}

static TgStatus measure(TgJob *job, TgStopwatch *watch, TgError *error)
{
    TG_TRY(time_calls(job, watch, 1, error)); /* captures the CUDA graph */
    double start = tg_host_seconds();
    TG_TRY(time_calls(job, watch, TRIAL_CALLS, error));
    double each = (tg_host_seconds() - start) / TRIAL_CALLS;
    if (job->model->world)
        TG_TRY(tg_world_broadcast(job->model->world, "times the call", &each, sizeof each, error));
    TG_TRY(time_calls(job, watch, calls_within(WARM_UP_SECONDS, each, 0), error));
    size_t calls = calls_within(MEASURED_SECONDS, each, LEAST_CALLS);
    TG_TRY(time_calls(job, watch, calls, error));
    double seconds[MOST_CALLS];
    for (size_t i = 0; i < calls; i++)
        TG_TRY(tg_stopwatch_read(watch, 2 * i, &seconds[i], error));
    double median = tg_median(seconds, calls);
    if (!tg_job_writes(job, ""))
        return TG_OK;
    printf("%s: %.1f us median (min %.1f, max %.1f; %zu calls) on %s",
           tg_string(job->image, job->entry->name), 1e6 * median, 1e6 * seconds[0], 1e6 * seconds[calls - 1],
           calls, job->model->device->name);
    if (job->program->next)
        printf(", as %s", tg_string(job->image, job->image->arch));
    putchar('\n');
    return TG_OK;
}

TgStatus tg_job_bench(TgJob *job, TgError *error)
{
    TgStopwatch watch = {.context = job->context};
    TgStatus status = measure(job, &watch, error);
    tg_stopwatch_free(&watch);
    return status;
}
