/* The cache is one folder of executables and libraries, each named by a hash of all that went into it.
 *
 * It needs no locks: builds are reproducible and appear by rename, so two that race write the same file.
 * Whoever can write to the folder chooses what the user runs, so it must be the user's alone. */
#include "driver/toolchain/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "backend/toolkit.h"
#include "driver/system.h"
#include "driver/toolchain/link.h"
#include "driver/toolchain/machine.h"
#include "driver/toolchain/rocm.h"
#include "ir/base/file.h"
#include "ir/graph/cuda_kernel.h"

enum { KEY_DIGITS = 32, UNUSED_SECONDS_KEPT = 30 * 24 * 60 * 60 };

static const char EXECUTABLE_PREFIX[] = "run-", LIBRARY_PREFIX[] = "lib-", TRACE_PREFIX[] = "trace-";

/* 128-bit FNV-1a. */
typedef unsigned __int128 Hash;
#define FNV_BASIS ((Hash)0x6c62272e07bb0142 << 64 | 0x62b821756295c58d)
#define FNV_PRIME ((Hash)1 << 88 | 0x13b)

static void mix(Hash *hash, const void *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        *hash = (*hash ^ ((const unsigned char *)data)[i]) * FNV_PRIME;
}

/* The length goes in too, so that no two lists of fields run together alike. */
static void mix_field(Hash *hash, const void *data, size_t size)
{
    mix(hash, &size, sizeof size);
    mix(hash, data, size);
}

static void mix_string(Hash *hash, const char *string)
{
    mix_field(hash, string, strlen(string));
}

/* Tools are too large to read on every run. Replacing one changes at least its status time. */
static void mix_tool(Context *ctx, Hash *hash, const char *path)
{
    struct stat status;
    if (stat(path, &status) != 0)
        fail(ctx, "cannot read '%s': %s", path, strerror(errno));
    int64_t identity[] = {(int64_t)status.st_ino, status.st_size, status.st_ctim.tv_sec,
                          status.st_ctim.tv_nsec};
    mix_field(hash, identity, sizeof identity);
}

/* A .cu file counts with all that it includes. One that can't be read fails the build, which says why. */
static void mix_kernel_file(Session *session, Hash *hash, const char *file)
{
    Context *ctx = &session->ctx;
    Bytes text = {"", 0};
    if (cuda_file_is_cpp(file)) {
        BackendOptions options = session_backend_options(session);
        mix_tool(ctx, hash, options.nvcc);
        toolkit_compile(&ctx->arena, &options, "-E", file, "", &text);
    } else {
        toolkit_read(&ctx->arena, file, &text);
    }
    mix_field(hash, text.data, text.size);
}

static const char *entry_name(Session *session, const char *prefix, const char *symbol)
{
    Context *ctx = &session->ctx;
    const Target *target = &session->unit.target;
    Hash hash = FNV_BASIS;
    mix_tool(ctx, &hash, "/proc/self/exe");
    mix_string(&hash, gnu_get_libc_version()); /* for machines that share a home folder */
    mix_string(&hash, symbol);
    if (target->kind == TARGET_CUDA) {
        mix_tool(ctx, &hash, machine_ptxas(ctx));
        mix_tool(ctx, &hash, machine_libdevice(ctx));
        VEC_EACH (node, session->kernel_files)
            mix_kernel_file(session, &hash, (*node)->args[CUDA_FILE].string);
    } else if (target->kind == TARGET_HIP) {
        mix_tool(ctx, &hash, rocm_linker(ctx));
        mix_tool(ctx, &hash, rocm_ocml(ctx));
    }
    int choices[] = {(int)target->kind, target->sm_count, session->options.given.count};
    mix_field(&hash, choices, sizeof choices);
    mix_string(&hash, target->arch);
    VEC_EACH (word, session->options.given)
        mix_string(&hash, *word);
    if (session->options.tuning)
        mix_string(&hash, tuning_text(&session->tuning));
    VEC_EACH (source, session->program.sources) {
        mix_string(&hash, (*source)->path);
        mix_field(&hash, (*source)->text, (*source)->size);
    }
    VEC_EACH (global, session->program.module->globals) {
        const Contents *contents = &(*global)->contents;
        if (contents->file) {
            mix_string(&hash, (*global)->key);
            mix_field(&hash, contents->data, contents->bytes);
        }
    }
    return arena_printf(&ctx->arena, "%s%016" PRIx64 "%016" PRIx64, prefix, (uint64_t)(hash >> 64),
                        (uint64_t)hash);
}

/* NULL if the environment names none. */
static const char *folder_path(Context *ctx)
{
    if (environment("TGC_CACHE_DIR"))
        return environment("TGC_CACHE_DIR");
    if (environment("XDG_CACHE_HOME"))
        return path_join(ctx, environment("XDG_CACHE_HOME"), "tgc");
    if (environment("HOME"))
        return path_join(ctx, environment("HOME"), ".cache/tgc");
    return NULL;
}

/* Makes the folder if need be. Returns why it can't be used, or NULL. */
static const char *prepare_folder(Context *ctx, const char *folder)
{
    Arena *arena = &ctx->arena;
    if (!folder)
        return "there is no home folder for the build cache; name a folder in TGC_CACHE_DIR";
    for (const char *slash = folder; (slash = strchr(slash + 1, '/'));)
        mkdir(arena_string(arena, folder, (size_t)(slash - folder)), MODE_PRIVATE);
    struct stat status;
    if ((mkdir(folder, MODE_PRIVATE) != 0 && errno != EEXIST) || stat(folder, &status) != 0)
        return arena_printf(arena,
                            "cannot make the build cache '%s': %s; name another folder in TGC_CACHE_DIR",
                            folder, strerror(errno));
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || status.st_mode & (S_IWGRP | S_IWOTH))
        return arena_printf(
            arena,
            "the build cache '%s' must be a folder that you own and that nobody else can write to; "
            "change its mode, or name another in TGC_CACHE_DIR",
            folder);
    return NULL;
}

const char *cache_folder(Context *ctx)
{
    const char *folder = folder_path(ctx);
    return prepare_folder(ctx, folder) ? NULL : folder;
}

static bool is_entry(const char *name, const char *prefix)
{
    size_t length = strlen(prefix);
    return strncmp(name, prefix, length) == 0 && strlen(name) == length + KEY_DIGITS &&
           strspn(name + length, "0123456789abcdef") == KEY_DIGITS;
}

static void remove_unused(const char *path)
{
    DIR *folder = opendir(path);
    if (!folder)
        return;
    time_t oldest = time(NULL) - UNUSED_SECONDS_KEPT;
    struct stat status;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if ((is_entry(entry->d_name, EXECUTABLE_PREFIX) || is_entry(entry->d_name, LIBRARY_PREFIX) ||
             is_entry(entry->d_name, TRACE_PREFIX)) &&
            fstatat(dirfd(folder), entry->d_name, &status, 0) == 0 && status.st_mtime < oldest)
            unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
}

const char *cache_executable(Session *session)
{
    Context *ctx = &session->ctx;
    const char *folder = folder_path(ctx), *problem = prepare_folder(ctx, folder);
    if (problem)
        fail(ctx, "%s", problem);
    const char *path = path_join(ctx, folder, entry_name(session, EXECUTABLE_PREFIX, EXECUTABLE_SYMBOL));
    bool watches_passes = session->options.print_after_all || session->options.time_passes;
    /* Setting the time both finds the entry and marks it as used. */
    if (!watches_passes && utimensat(AT_FDCWD, path, NULL, 0) == 0)
        return path;
    Text executable = read_file(ctx, link_program(session, EMIT_EXE, EXECUTABLE_SYMBOL));
    write_file(ctx, path, executable.data, executable.length, MODE_PRIVATE);
    remove_unused(folder);
    return path;
}

static Hash checksum(const char *data, size_t size)
{
    Hash hash = FNV_BASIS;
    mix_field(&hash, data, size);
    return hash;
}

/* A library's entry ends with a checksum, since one that a crash had cut short would otherwise take down
 * every process that loads it. */
static bool read_library(Text *library, const char *path)
{
    if (!file_read(library, path, SIZE_MAX) || library->length < sizeof(Hash))
        return false;
    library->length -= sizeof(Hash);
    Hash sum = checksum(library->data, library->length);
    return memcmp(library->data + library->length, &sum, sizeof sum) == 0;
}

/* Returns 0 or an errno. */
static int write_library(Context *ctx, Text library, const char *path)
{
    Hash sum = checksum(library.data, library.length);
    char *entry = NEW_ARRAY(&ctx->arena, char, library.length + sizeof sum);
    memcpy(entry, library.data, library.length);
    memcpy(entry + library.length, &sum, sizeof sum);
    return try_write_file(ctx, path, entry, library.length + sizeof sum, MODE_PRIVATE);
}

Text cache_library(Session *session, const char *symbol, const char **problem)
{
    Context *ctx = &session->ctx;
    const char *folder = folder_path(ctx);
    *problem = prepare_folder(ctx, folder);
    if (*problem)
        return read_file(ctx, link_program(session, EMIT_SHARED, symbol));
    const char *path = path_join(ctx, folder, entry_name(session, LIBRARY_PREFIX, symbol));
    Text library = {.arena = &ctx->arena};
    if (read_library(&library, path)) {
        utimensat(AT_FDCWD, path, NULL, 0);
        return library;
    }
    library = read_file(ctx, link_program(session, EMIT_SHARED, symbol));
    int error = write_library(ctx, library, path);
    if (error)
        *problem = arena_printf(
            &ctx->arena, "cannot write to the build cache '%s': %s; name another folder in TGC_CACHE_DIR",
            folder, strerror(error));
    remove_unused(folder);
    return library;
}
