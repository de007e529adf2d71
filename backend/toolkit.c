#include "backend/toolkit.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ir/base/file.h"

enum { PRIVATE_FILE = 0600 };

bool toolkit_read(Arena *arena, const char *path, Bytes *contents)
{
    Text text = {.arena = arena};
    bool is_whole = file_read(&text, path, SIZE_MAX);
    *contents = (Bytes){text_string(&text), text.length};
    return is_whole;
}

static bool write_whole(const char *path, Bytes contents)
{
    FILE *file = fopen(path, "wbe");
    if (!file)
        return false;
    bool is_whole = fwrite(contents.data, 1, contents.size, file) == contents.size;
    return fclose(file) == 0 && is_whole;
}

/* ptxas records its command line in the cubin, so it runs inside the folder and sees only plain names.
 * Returns its wait status, or -1 with errno set. */
static int run_in(const char *folder, const char *const *words, const char *log)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC,
                                     PRIVATE_FILE);
    posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
    posix_spawn_file_actions_addchdir_np(&actions, folder);
    pid_t child;
    errno = posix_spawn(&child, words[0], &actions, NULL, (char *const *)words, environ);
    int status = -1;
    for (bool waits = !errno; waits;)
        waits = waitpid(child, &status, 0) < 0 && errno == EINTR;
    posix_spawn_file_actions_destroy(&actions);
    return status;
}

/* A ptxas that can't run, or says nothing of its release, is left for the first kernel to report. */
void toolkit_check_version(Context *ctx, const BackendOptions *options)
{
    static const char LABEL[] = "release ";
    const char *log_path = arena_printf(&ctx->arena, "%s/version.log", options->scratch);
    Bytes log;
    if (run_in(options->scratch, (const char *[]){options->ptxas, "--version", NULL}, log_path) != 0 ||
        !toolkit_read(&ctx->arena, log_path, &log) || !strstr(log.data, LABEL))
        return;
    char *rest = strstr(log.data, LABEL) + strlen(LABEL);
    long major = strtol(rest, &rest, 10), minor = *rest == '.' ? strtol(rest + 1, NULL, 10) : 0;
    int least = options->target.least_toolkit;
    if (major < least / 10 || (major == least / 10 && minor < least % 10))
        fail(ctx,
             "a build for %s needs the CUDA Toolkit %d.%d or later, and %s is from %ld.%ld; install a newer "
             "one and set CUDA_HOME to its folder",
             options->target.arch, least / 10, least % 10, options->ptxas, major, minor);
}

/* Runs a tool that makes the file `result` from the file `source`. Returns an error message, or NULL. */
static const char *convert(Arena *arena, const BackendOptions *options, const char *const *words,
                           const char *source, Bytes input, const char *result, Bytes *output, Bytes *log)
{
    const char *log_path = arena_printf(arena, "%s/%s.log", options->scratch, result),
               *tool = words[0] == options->linker ? "ld.lld" : basename(words[0]);
    if (!write_whole(arena_printf(arena, "%s/%s", options->scratch, source), input))
        return arena_printf(arena, "cannot write into %s: %m", options->scratch);
    int status = run_in(options->scratch, words, log_path);
    if (status < 0 || !toolkit_read(arena, log_path, log))
        return arena_printf(arena, "cannot run %s: %m", words[0]);
    if (status != 0)
        return arena_printf(arena, "%s failed:\n%s", tool, (const char *)log->data);
    if (!toolkit_read(arena, arena_printf(arena, "%s/%s", options->scratch, result), output))
        return arena_printf(arena, "cannot read what %s made: %m", tool);
    return NULL;
}

const char *toolkit_assemble(Arena *arena, const BackendOptions *options, int number, Bytes ptx,
                             const char *handwritten, Bytes *cubin)
{
    const char *source = arena_printf(arena, "kernel%d.ptx", number),
               *result = arena_printf(arena, "kernel%d.cubin", number);
    const char *words[] = {options->ptxas, "-arch", options->target.arch, "-o", result, source, NULL,
                           NULL,           NULL};
    const char **option = &words[COUNT_OF(words) - 3];
    if (options->target.has_line_info)
        *option++ = "-lineinfo";
    if (handwritten)
        *option = arena_printf(arena, "--entry=%s", handwritten);
    Bytes log = {"", 0};
    const char *error = convert(arena, options, words, source, ptx, result, cubin, &log);
    /* ptxas gives its C75xx messages as mere notes, but each means that the tensor cores would run at a
     * fraction of their speed. */
    if (!handwritten && strstr(log.data, "(C75"))
        return arena_printf(arena, "ptxas could not keep it fast:\n%s", (const char *)log.data);
    return error;
}

const char *toolkit_compile(Arena *arena, const BackendOptions *options, const char *mode, const char *file,
                            const char *ending, Bytes *output)
{
    char path[PATH_MAX];
    if (!realpath(file, path))
        return arena_printf(arena, "cannot read '%s': %m", file);
    const char *source = arena_printf(arena, "#include \"%s\"\n%s", path, ending);
    const char *arch = arena_printf(arena, "-arch=compute_%s", options->target.arch + strlen("sm_"));
    const char *lines = options->target.has_line_info ? "-lineinfo" : NULL;
    const char *words[] = {options->nvcc, mode, "-std=c++17", arch, "-o", "user.out", "user.cu", lines, NULL};
    Bytes log;
    return convert(arena, options, words, "user.cu", (Bytes){source, strlen(source)}, "user.out", output,
                   &log);
}

const char *toolkit_link(Arena *arena, const BackendOptions *options, int number, Bytes object, Bytes *linked)
{
    const char *source = arena_printf(arena, "kernel%d.o", number),
               *result = arena_printf(arena, "kernel%d.hsaco", number);
    const char *words[] = {options->linker, "-shared", "--no-undefined", "--threads=1", "-o", result,
                           source,          NULL};
    Bytes log;
    return convert(arena, options, words, source, object, result, linked, &log);
}
