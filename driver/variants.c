/* The passes fit a module to one target, so every further architecture starts again from the source, in a
 * session of its own. No pass changes a program's interface, and so all variants have the same. */
#include "driver/variants.h"

#include <string.h>

#include "driver/toolchain/machine.h"

typedef struct {
    Session *first;
    Variant *variants;
    Session *others; /* whose arenas hold the variants after the first */
    int count;
} Builder;

static WantedTarget wanted_like(const Session *first)
{
    static const WantedTarget WANTED[] = {[TARGET_CPU] = WANT_CPU,
                                          [TARGET_CUDA] = WANT_CUDA,
                                          [TARGET_CUDA_SIM] = WANT_CUDA_SIM,
                                          [TARGET_OPENCL] = WANT_OPENCL,
                                          [TARGET_HIP] = WANT_HIP};
    return WANTED[first->unit.target.kind];
}

/* A name that the target lacks is reported before anything is built. */
static void check_architectures(Session *session)
{
    Target unused;
    VEC_EACH (arch, session->options.archs)
        if (!target_init(&unused, session->unit.target.kind, *arch))
            machine_target(&session->ctx, wanted_like(session), *arch);
}

static Variant build_variant(Session *session, int number)
{
    session_run_to(session, STAGE_PLAN);
    BackendOptions options = session_assembly_options(session);
    options.variant = number;
    return backend_variant(session->unit.plan, &options);
}

static void check_same_sources(const Session *first, Session *other)
{
    for (int i = 0; i < first->program.sources.count; i++) {
        const Source *before = first->program.sources.items[i];
        const Source *now = i < other->program.sources.count ? other->program.sources.items[i] : NULL;
        if (!now || now->size != before->size || memcmp(now->text, before->text, now->size) != 0)
            fail(&other->ctx, "'%s' changed while it was built for several architectures", before->path);
    }
}

static void build_other(const Builder *builder, int number, jmp_buf *on_error)
{
    Session *first = builder->first, *other = &builder->others[number - 1];
    *other = (Session){
        .ctx = {.errors = first->ctx.errors, .has_colour = first->ctx.has_colour, .on_error = on_error},
        .options = first->options};
    other->scratch = session_scratch(first, NULL);
    other->options.arch = first->options.archs.items[number];
    session_load(other);
    check_same_sources(first, other);
    session_choose_target(other, wanted_like(first));
    builder->variants[number] = build_variant(other, number);
}

/* Returns false once it has reported an error. */
static bool build_others(const Builder *builder)
{
    jmp_buf on_error;
    if (setjmp(on_error))
        return false;
    for (int number = 1; number < builder->count; number++)
        build_other(builder, number, &on_error);
    return true;
}

ObjectList variants_build(Session *session, const char *symbol)
{
    Context *ctx = &session->ctx;
    int count = session->options.archs.count ? session->options.archs.count : 1;
    Builder builder = {session, NEW_ARRAY(&ctx->arena, Variant, count),
                       NEW_ARRAY(&ctx->arena, Session, count - 1), count};
    check_architectures(session);
    builder.variants[0] = build_variant(session, 0);
    bool is_built = build_others(&builder);
    ObjectList objects = {0};
    if (is_built)
        objects = backend_objects(ctx, session->unit.target.kind, symbol, builder.variants, count);
    for (int i = 0; i + 1 < objects.count && count > 1; i++)
        objects.items[i].data = arena_copy(&ctx->arena, objects.items[i].data, objects.items[i].size);
    for (int i = 0; i < count - 1; i++)
        arena_free(&builder.others[i].ctx.arena);
    if (!is_built)
        longjmp(*ctx->on_error, 1);
    return objects;
}
