/* The `tgc` command. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver/build.h"
#include "driver/cache.h"
#include "driver/dump.h"
#include "driver/explain.h"
#include "driver/interpret.h"
#include "driver/system.h"
#include "driver/tune.h"
#include "driver/verify.h"

static void print_result(Session *session, const char *text)
{
    const char *path = session->options.output;
    if (path && strcmp(path, "-") != 0) {
        session_check_output(session, path);
        write_file(&session->ctx, path, text, strlen(text), MODE_DATA);
    } else if (fputs(text, stdout) == EOF || fflush(stdout) == EOF) {
        fail(&session->ctx, "cannot write to standard output: %s", strerror(errno));
    }
}

static void optimize(Session *session)
{
    session_choose_portable_target(session);
    VEC_EACH (name, session->options.passes)
        session_run_pass(session, pass_find(*name));
    print_result(session, unit_text(&session->unit));
}

static int run(Session *session)
{
    Context *ctx = &session->ctx;
    const Options *options = &session->options;
    int argc = 1 + options->forwarded.count;
    char **argv = NEW_ARRAY(&ctx->arena, char *, argc + 1);
    argv[0] = (char *)path_name(options->source);
    for (int i = 1; i < argc; i++)
        argv[i] = (char *)options->forwarded.items[i - 1];
    if (options->interpret)
        return interpret_main(session, argc, argv);
    session_choose_target(session, WANT_AUTO);
    if (options->verify)
        return verify_main(session, argc, argv);
    const char *executable = cache_executable(session);
    session_finish(session);
    execv(executable, argv);
    fail(ctx, "cannot run '%s': %s", executable, strerror(errno));
}

static int execute(Session *session)
{
    jmp_buf on_error;
    session->ctx.on_error = &on_error;
    if (setjmp(on_error))
        return EXIT_FAILURE;
    session_load(session);
    switch (session->options.command) {
    case COMMAND_BUILD:
        session_choose_target(session, WANT_AUTO);
        build_outputs(session);
        break;
    case COMMAND_RUN:
        return run(session);
    case COMMAND_TUNE:
        session_choose_target(session, WANT_AUTO);
        tune_program(session);
        break;
    case COMMAND_CHECK:
        if (session->options.world_size > 1)
            session_run_through(session, pass_find("check-ranks"));
        break;
    case COMMAND_DUMP:
        print_result(session, dump_text(session));
        break;
    case COMMAND_OPT:
        optimize(session);
        break;
    case COMMAND_EXPLAIN:
        session_choose_target(session, WANT_AUTO);
        print_result(session, explain_text(session));
        break;
    }
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    Session session = {.ctx = {.errors = stderr, .has_colour = wants_colour(stderr)}};
    int status;
    if (options_parse(&session.ctx.arena, argc, argv, &session.options, &status))
        status = execute(&session);
    session_finish(&session);
    arena_free(&session.ctx.arena);
    return status;
}
