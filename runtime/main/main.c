/* Carries out an executable's command line. */
#include "runtime/main/job.h"

#include "runtime/program.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

static TgStatus choose_entry(TgJob *job, TgError *error)
{
    const char *name = job->options.entry;
    job->entry = tg_entry(job->image, name ? tg_entry_find(job->program, name) : 0);
    if (job->entry)
        return TG_OK;
    if (job->image->entries.count == 0)
        return TG_FAIL(error, TG_ERROR_ARGUMENT, "the program exports no entry");
    tg_say(error, "there is no entry '%s'; the program has ", name);
    for (int i = 0; tg_entry(job->image, i); i++)
        tg_say_more(error, "%s%s", i ? ", " : "", tg_entry_name(job->program, i));
    return TG_ERROR_ARGUMENT;
}

static TgStatus check_usage(TgJob *job, const TgHooks *hooks, TgError *error)
{
    const TgOptions *options = &job->options;
    if ((options->bench || options->profile) && (hooks || options->check_nan))
        return TG_FAIL(
            error, TG_ERROR_ARGUMENT,
            "--bench and --profile time plain runs: leave out --check-nan, --verify and --interpret");
    if (options->check_nan && hooks && hooks->execute)
        return TG_FAIL(error, TG_ERROR_ARGUMENT,
                       "--interpret runs no kernels, so --check-nan has none to name");
    return choose_entry(job, error);
}

static TgStatus load_model(TgJob *job, const TgHooks *hooks, TgError *error)
{
    const TgOptions *options = &job->options;
    TgError origin = {""};
    for (int i = 0; i < options->weights.count; i++) {
        TG_TRY(tg_read_checkpoint(&job->weights, options->weights.items[i], error));
        tg_say_more(&origin, "%s'%s'", i ? " and " : "", options->weights.items[i]);
    }
    TgWeightSource source = {.archive = &job->weights,
                             .origin = options->weights.count ? origin.message : NULL,
                             .invent = options->random ? tg_random_weight : NULL,
                             .user = &options->seed};
    return tg_model_open(job->program, (int)options->device, &source, hooks, &job->model, error);
}

TgStatus tg_job_call(TgJob *job, TgError *error)
{
    return tg_context_call(job->context, job->entry, job->views, job->views + job->entry->inputs.count, NULL,
                           error);
}

static TgStatus work(TgJob *job, TgError *error)
{
    const TgOptions *options = &job->options;
    TG_TRY(tg_job_make_operands(job, error));
    int64_t calls = 0;
    do
        TG_TRY(tg_job_call(job, error));
    while (++calls < options->repeat && !tg_context_has_fault(job->context));
    TG_TRY(tg_context_finish(job->context, NULL, error));
    TG_TRY(tg_job_report_results(job, error));
    if (options->save_state)
        TG_TRY(tg_job_save_state(job, error));
    if (options->bench)
        TG_TRY(tg_job_bench(job, error));
    return options->profile ? tg_job_profile(job, error) : TG_OK;
}

static TgStatus run(TgJob *job, const TgHooks *hooks, TgError *error)
{
    TG_TRY(tg_job_read_inputs(job, error));
    TG_TRY(tg_job_check_outputs(job, error));
    TG_TRY(load_model(job, hooks, error));
    TG_TRY(tg_context_create(job->model, &job->context, error));
    TgDevice *device = job->model->device;
    int saved;
    TG_TRY(device->ops->enter(device, &saved, error));
    TgStatus status = work(job, error);
    tg_job_free_operands(job);
    device->ops->leave(device, saved);
    return status;
}

static int execute(TgJob *job, const TgHooks *hooks, int argc, char **argv, TgError *error)
{
    TgStatus status = tg_options_parse(&job->options, argc, argv, error);
    if (status != TG_OK)
        return status == TG_ERROR_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
    if (job->options.help)
        tg_options_print_help(argv[0]);
    else if (job->options.describe)
        tg_describe(job->image);
    else if (check_usage(job, hooks, error) != TG_OK)
        return EXIT_USAGE;
    else {
        TgHooks watchful = tg_nan_hooks(hooks);
        status = run(job, job->options.check_nan ? &watchful : hooks, error);
    }
    if (status == TG_OK && (fflush(stdout) == EOF || ferror(stdout)))
        status = TG_FAIL(error, TG_ERROR_FILE, "cannot write to standard output: %s", strerror(errno));
    return status == TG_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

int tg_main(const TgProgram *program, const TgHooks *hooks, int argc, char **argv)
{
    /* A file that outgrows its limit is then an error to report, with the old file left whole. */
    signal(SIGXFSZ, SIG_IGN);
    TgJob job = {.program = program, .image = program->image};
    TgError error;
    int status = execute(&job, hooks, argc, argv, &error);
    if (status != EXIT_SUCCESS)
        fprintf(stderr, "%s: error: %s\n", basename(argv[0]), error.message);
    if (status == EXIT_USAGE)
        fprintf(stderr, "Run it with --help for usage.\n");
    tg_context_free(job.context);
    tg_model_free(job.model);
    tg_archive_free(&job.weights);
    tg_archive_free(&job.inputs);
    tg_options_free(&job.options);
    free(job.dims);
    return status;
}
