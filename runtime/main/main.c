/* Carries out an executable's command line. */
#include "runtime/main/job.h"

#include "runtime/main/stop.h"
#include "runtime/model/program.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

static const char RANK[] = "{rank}";

TgPath tg_rank_path(int rank, const char *word)
{
    TgPath path = {""};
    for (size_t length = 0; *word && length < PATH_MAX;) {
        bool is_rank = strncmp(word, RANK, strlen(RANK)) == 0;
        length += (size_t)snprintf(path.text + length, sizeof path.text - length, is_rank ? "%d" : "%c",
                                   is_rank ? rank : *word);
        word += is_rank ? strlen(RANK) : 1;
    }
    return path;
}

TgPath tg_job_path(const TgJob *job, const char *word)
{
    return tg_rank_path(job->self.rank, word);
}

bool tg_rank_writes(const TgJob *job, int rank, const char *word)
{
    return tg_world_size(job->image) == 1 || rank == 0 || strstr(word, RANK);
}

bool tg_job_writes(const TgJob *job, const char *word)
{
    return tg_rank_writes(job, job->self.rank, word);
}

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

TgStatus tg_job_call(TgJob *job, TgError *error)
{
    return tg_context_call(job->context, job->entry, job->views, job->views + job->entry->inputs.count, NULL,
                           error);
}

static TgStatus call_repeatedly(TgJob *job, TgError *error)
{
    int64_t calls = 0;
    do
        TG_TRY(tg_job_call(job, error));
    while (++calls < job->options.repeat && !tg_context_has_fault(job->context));
    return tg_context_finish(job->context, NULL, error);
}

/* Ranks may have found different checkpoints, as on machines that share no disk. */
static TgStatus agree_on_start(const TgJob *job, TgError *error)
{
    TgError intent;
    tg_say(&intent, "has done %" PRId64 " steps before this run", job->progress.step);
    return tg_world_agree(job->model->world, intent.message, error);
}

static TgStatus work(TgJob *job, TgError *error)
{
    const TgOptions *options = &job->options;
    if (options->resume && job->model->world)
        TG_TRY(agree_on_start(job, error));
    if (options->resume && job->progress.step >= tg_job_last_step(job)) {
        fprintf(stderr, "the checkpoint is at step %" PRId64 ", so there is nothing left to do\n",
                job->progress.step);
        return TG_OK;
    }
    TG_TRY(tg_job_make_operands(job, error));
    TG_TRY(options->data.count ? tg_job_train(job, error) : call_repeatedly(job, error));
    if (options->save_state)
        TG_TRY(tg_job_save_state(job, error));
    if (job->stop_signal) {
        if (tg_job_writes(job, ""))
            fprintf(stderr, "stopped after step %" PRId64 ", and saved the state to '%s'; --resume goes on\n",
                    job->progress.step, options->save_state);
        return TG_OK;
    }
    TG_TRY(tg_job_report_results(job, error));
    if (options->bench)
        TG_TRY(tg_job_bench(job, error));
    return options->profile ? tg_job_profile(job, error) : TG_OK;
}

static TgStatus run(TgJob *job, const TgHooks *hooks, TgError *error)
{
    TG_TRY(tg_find_membership(tg_world_size(job->image), &job->self, error));
    TG_TRY(tg_job_read_inputs(job, error));
    TG_TRY(tg_job_check_requests(job, error));
    TG_TRY(tg_job_read_weights(job, error));
    TG_TRY(tg_job_check_overwrites(job, error));
    TG_TRY(tg_job_load_model(job, hooks, error));
    TG_TRY(tg_context_create(job->model, &job->context, error));
    TgDevice *device = job->model->device;
    int saved;
    TG_TRY(device->ops->enter(device, &saved, error));
    if (!job->options.bench && !job->options.profile)
        tg_model_drop_first_state(job->model);
    TgStatus status = work(job, error);
    if (status != TG_OK)
        tg_model_give_up(job->model, error);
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
        tg_describe(job->program);
    else if (check_usage(job, hooks, error) != TG_OK)
        return EXIT_USAGE;
    else {
        TgHooks watchful = tg_nan_hooks(hooks);
        bool is_rank = false;
        status = tg_job_spawn(job, &is_rank, error);
        if (is_rank)
            status = run(job, job->options.check_nan ? &watchful : hooks, error);
    }
    if (status == TG_OK && (fflush(stdout) == EOF || ferror(stdout)) && !job->stop_signal)
        status = TG_FAIL(error, TG_ERROR_FILE, "cannot write to standard output: %s", strerror(errno));
    return status == TG_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

int tg_main(const TgProgram *program, const TgHooks *hooks, int argc, char **argv)
{
    /* With SIGXFSZ ignored, a file that outgrows its limit is an error to report, and the old file stays
     * whole. */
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
    tg_archive_free(&job.data);
    tg_options_free(&job.options);
    free(job.dims);
    int stop_signal = job.stop_signal ? job.stop_signal : tg_stop_request();
    tg_release_stops();
    if (stop_signal && status == EXIT_SUCCESS)
        return tg_end_by(stop_signal);
    return status;
}
