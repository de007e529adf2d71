#include "backend/jobs.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "backend/toolkit.h"

enum { WORKER_STACK_BYTES = 64 << 20 };

typedef struct {
    JobList jobs;
    Output output;
    const BackendOptions *options;
    Bytes libdevice;
    atomic_int next, done;
} Queue;

typedef struct {
    Queue *queue;
    Arena arena;
    pthread_t thread;
    bool has_started; /* on a thread of its own */
    Watcher watcher;
} Worker;

static void *work(void *data)
{
    Worker *worker = data;
    Queue *queue = worker->queue;
    for (int number; (number = atomic_fetch_add(&queue->next, 1)) < queue->jobs.count;) {
        Job *job = &queue->jobs.items[number];
        const Launch *launch = job->launch;
        if (launch->gen) {
            job->error =
                gen_compile(launch->gen, queue->output, queue->libdevice, &worker->arena, &job->output);
        } else {
            const char *text = queue->output == OUTPUT_CODE ? launch->ptx
                                                            : arena_printf(&worker->arena, "; %s is %s\n",
                                                                           launch->name, launch->schedule);
            job->output = (Bytes){text, strlen(text)};
        }
        if (!job->error && queue->options->ptxas)
            job->error = toolkit_assemble(&worker->arena, queue->options, number, job->output,
                                          launch->gen ? NULL : launch->name, &job->binary);
        if (!job->error && queue->options->linker)
            job->error = toolkit_link(&worker->arena, queue->options, number, job->output, &job->binary);
        int done = atomic_fetch_add(&queue->done, 1) + 1;
        if (worker->watcher.report && done < queue->jobs.count)
            worker->watcher.report(worker->watcher.data, done, queue->jobs.count);
    }
    return NULL;
}

static int worker_count(int jobs)
{
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    return count < jobs ? count : jobs;
}

/* The first worker is this thread, so the work gets done even if no other can start. */
static void run_workers(Worker *workers, int count)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    for (int i = 1; i < count; i++)
        workers[i].has_started = pthread_create(&workers[i].thread, &attributes, work, &workers[i]) == 0;
    pthread_attr_destroy(&attributes);
    work(&workers[0]);
    for (int i = 1; i < count; i++)
        if (workers[i].has_started)
            pthread_join(workers[i].thread, NULL);
}

static void keep(Arena *arena, Bytes *bytes)
{
    if (bytes->data)
        bytes->data = arena_copy(arena, bytes->data, bytes->size + 1);
}

void jobs_run(Context *ctx, JobList jobs, Output output, const BackendOptions *options)
{
    llvm_initialize();
    if (!jobs.count)
        return;
    Queue queue = {.jobs = jobs, .output = output, .options = options};
    if (options->libdevice && !toolkit_read(&ctx->arena, options->libdevice, &queue.libdevice))
        fail(ctx, "cannot read %s: %s", options->libdevice, strerror(errno));
    int count = worker_count(jobs.count);
    Worker *workers = NEW_ARRAY(&ctx->arena, Worker, count);
    for (int i = 0; i < count; i++)
        workers[i].queue = &queue;
    Watcher watcher = workers[0].watcher = options->watcher;
    if (options->target.kind == TARGET_OPENCL && output == OUTPUT_CODE)
        jobs_run_in_processes(&ctx->arena, jobs, count, watcher);
    else
        run_workers(workers, count);
    if (watcher.report)
        watcher.report(watcher.data, jobs.count, jobs.count);
    const char *error = NULL;
    Loc blamed = {0};
    VEC_EACH (job, jobs) {
        keep(&ctx->arena, &job->output);
        keep(&ctx->arena, &job->binary);
        if (!job->error || error)
            continue;
        error = arena_printf(&ctx->arena, "cannot compile the kernel %s: %s", job->launch->name, job->error);
        blamed = job->launch->loc;
    }
    for (int i = 0; i < count; i++)
        arena_free(&workers[i].arena);
    if (error)
        fail_at(ctx, blamed, "%s", error);
}
