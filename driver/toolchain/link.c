/* Links with the system's `cc`, which alone knows where the C library's start files are.
 *
 * It runs inside the scratch folder on files of fixed names. So no path of the user's reaches its command
 * line, and the result does not depend on where it was built. */
#include "driver/toolchain/link.h"

#include <dlfcn.h>
#include <string.h>

#include "driver/system.h"
#include "driver/toolchain/carried.h"
#include "driver/toolchain/machine.h"
#include "driver/variants.h"

static const char RESULT[] = "result";
static const char WHOLE_INTERFACE[] = "-Wl,-u,tg_run,-u,tg_state_read";
static const char FINAL_FLAGS[] =
    "-s -Wl,--gc-sections,-z,noexecstack,-z,relro,-z,now,--as-needed -lmvec -lm -pthread -ldl";

/* Adds each word of a constant string. */
static void add_words(Session *session, Strings *words, const char *line)
{
    Arena *arena = &session->ctx.arena;
    for (char *rest = arena_string(arena, line, strlen(line)); rest;)
        VEC_PUSH(arena, *words, strsep(&rest, " "));
}

static void add_file(Session *session, Strings *words, const char *name, const void *data, size_t size)
{
    write_file(&session->ctx, session_scratch(session, name), data, size, MODE_DATA);
    VEC_PUSH(&session->ctx.arena, *words, name);
}

static void add_archive(Session *session, Strings *words, const char *name)
{
    const EmbeddedFile *archive = carried_file(name);
    add_file(session, words, name, archive->data, archive->size);
}

/* Every object brings its own runtime. With the C interface weak and all else local, any number of them
 * link into one program. */
static void hide_runtime(Session *session, const char *symbol)
{
    Context *ctx = &session->ctx;
    Strings words = {0};
    add_words(session, &words, "objcopy --localize-hidden --strip-debug --wildcard");
    VEC_PUSH(&ctx->arena, words, arena_printf(&ctx->arena, "--weaken-symbol=!%s", symbol));
    VEC_PUSH(&ctx->arena, words, "--weaken-symbol=tg_*");
    VEC_PUSH(&ctx->arena, words, RESULT);
    run_tool(ctx, session_scratch(session, NULL), words, "binutils");
}

const char *link_program(Session *session, Emit emit, const char *symbol)
{
    static const char *const FLAGS[] = {[EMIT_EXE] = "-pie",
                                        [EMIT_SHARED] = "-shared -Wl,-z,defs,-Bsymbolic",
                                        [EMIT_OBJECT] = "-r -nostdlib"};
    Context *ctx = &session->ctx;
    ObjectList objects = variants_build(session, symbol);
    session_lap(session, "backend");

    Strings words = {0};
    add_words(session, &words, "cc -o");
    VEC_PUSH(&ctx->arena, words, RESULT);
    add_words(session, &words, FLAGS[emit]);
    for (int i = 0; i < objects.count; i++) {
        const char *name = arena_printf(&ctx->arena, "part%d.o", i);
        add_file(session, &words, name, objects.items[i].data, objects.items[i].size);
    }
    if (emit == EMIT_EXE)
        add_archive(session, &words, "main.a");
    else
        add_words(session, &words, WHOLE_INTERFACE);
    add_archive(session, &words, "runtime.a");
    if (emit != EMIT_OBJECT)
        add_words(session, &words, FINAL_FLAGS);
    run_tool(ctx, session_scratch(session, NULL), words, "gcc libc6-dev");
    if (emit == EMIT_OBJECT)
        hide_runtime(session, symbol);
    session_lap(session, "link");
    return session_scratch(session, RESULT);
}

const TgProgram *link_into_process(Session *session)
{
    void *library = dlopen(link_program(session, EMIT_SHARED, EXECUTABLE_SYMBOL), RTLD_NOW | RTLD_LOCAL);
    const TgProgram *program = library ? dlsym(library, EXECUTABLE_SYMBOL) : NULL;
    if (!program)
        fail(&session->ctx, "cannot load the compiled program: %s", dlerror());
    return program;
}
