/* Makes the launches of a hand-written kernel: one for each result that starts as zeros, and then its own. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "backend/gpu/gpu.h"
#include "backend/handwritten/handwritten.h"
#include "backend/toolkit.h"
#include "ir/base/utf8.h"
#include "ir/graph/cuda_kernel.h"

/* The limits of every GPU, beside those of the target. */
enum { MOST_GRID_HEIGHT = 65535, MOST_BLOCK_DEPTH = 64 };

static PtxEntry read_ptx(Context *ctx, const char *file, const char *name)
{
    Bytes bytes;
    if (!toolkit_read(&ctx->arena, file, &bytes))
        fail(ctx, "cannot read '%s': %s", file, strerror(errno));
    const char *text = utf8_after_mark(bytes.data);
    if (!text)
        fail(ctx, "cannot read '%s': it is UTF-16 text; save it as UTF-8", file);
    return ptx_find_entry(ctx, text, name, file);
}

static const PtxEntry *find_entry(Context *ctx, const Node *node, const BackendOptions *options, Map *entries)
{
    const char *file = node->args[CUDA_FILE].string, *name = node->args[CUDA_NAME].string;
    const char *key = arena_printf(&ctx->arena, "%s\n%s", file, name);
    if (!map_get_string(entries, key)) {
        PtxEntry entry =
            cuda_file_is_cpp(file) ? nvcc_compile(ctx, options, file, name) : read_ptx(ctx, file, name);
        map_put_string(&ctx->arena, entries, key, arena_copy(&ctx->arena, &entry, sizeof entry));
    }
    return map_get_string(entries, key);
}

/* What depends on the dims and may fit is left to the launch. */
static void check_range(Context *ctx, const char *what, Expr size, int64_t least, int64_t most)
{
    if (size->max < least || size->min > most)
        fail(ctx, "%s must be from %" PRId64 " to %" PRId64 ", but is %s", what, least, most,
             expr_text(ctx, size));
}

static void check_shape(const Lowering *lowering, const PtxEntry *entry, const Expr *shape)
{
    Context *ctx = lowering->ctx;
    const Expr *block = &shape[TG_SHAPE_BLOCK];
    const int64_t *required = entry->required_block;
    int64_t most = entry->most_threads ? entry->most_threads : lowering->target.block_threads;
    for (int axis = 0; axis < GRID_AXES; axis++) {
        check_range(ctx, arena_printf(&ctx->arena, "the grid's %c", "xyz"[axis]), shape[TG_SHAPE_GRID + axis],
                    0, axis ? MOST_GRID_HEIGHT : INT32_MAX);
        if (required[0] && (block[axis]->max < required[axis] || block[axis]->min > required[axis]))
            fail(ctx, "the kernel requires a block of [%" PRId64 ", %" PRId64 ", %" PRId64 "]", required[0],
                 required[1], required[2]);
        check_range(ctx, arena_printf(&ctx->arena, "the block's %c", "xyz"[axis]), block[axis], 1,
                    axis == 2 ? MOST_BLOCK_DEPTH : most);
    }
    check_range(ctx, "the number of threads in a block",
                expr_mul(ctx, block[0], expr_mul(ctx, block[1], block[2])), 1, most);
    check_range(ctx, "the bytes of shared memory", shape[TG_SHAPE_SHARED], 0,
                lowering->target.sm_shared_bytes);
}

static void zero_result(Lowering *lowering, int argument)
{
    Context *ctx = lowering->ctx;
    const Kernel *own = lowering->kernel;
    Argument result = own->arguments.items[argument];
    if (expr_is(result.elements, 0))
        return;
    Kernel *fill = arena_copy(&ctx->arena, own, sizeof *own);
    fill->kind = KERNEL_POINTWISE;
    fill->extents[ROLE_ROW] = result.elements;
    Scalar zero = scalar_constant(ctx, result.dtype, (Number){0});
    VEC_PUSH(&ctx->arena, fill->scalars, zero);
    VEC_PUSH(
        &ctx->arena, fill->stores,
        (Store){argument, kernel_var(ctx, fill, ROLE_ROW), expr_int(ctx, 1), zero, .combiner = PRIM_COPY});
    lowering->kernel = fill;
    gpu_pointwise(lowering);
    lowering->launches.items[lowering->launches.count - 1]->schedule = "zeroes a result";
    lowering->kernel = own;
}

void handwritten_lower(Lowering *lowering, const BackendOptions *options, Map *entries)
{
    Context *ctx = lowering->ctx;
    const Node *node = lowering->kernel->handwritten;
    Frame frame = {.loc = node->loc, .caller = ctx->frame};
    ctx->frame = &frame;
    const PtxEntry *entry = find_entry(ctx, node, options, entries);
    for (int i = 0; i < node->result_count && node->args[CUDA_ZEROED].boolean; i++)
        zero_result(lowering, node->operand_count + i);
    Launch *launch = NEW(&ctx->arena, Launch);
    *launch = (Launch){
        .name = launch_next_name(lowering), .loc = node->loc, .blocks = expr_int(ctx, 1), .cluster = 1};
    launch->ptx = ptx_renamed(ctx, entry, launch->name);
    launch->schedule = arena_printf(&ctx->arena, "hand-written, in %s", node->args[CUDA_FILE].string);
    launch->shape = NEW_ARRAY(&ctx->arena, Expr, TG_SHAPE_COUNT);
    for (int axis = 0; axis < GRID_AXES; axis++) {
        launch->shape[TG_SHAPE_GRID + axis] = node->args[CUDA_GRID].items[axis].size;
        launch->shape[TG_SHAPE_BLOCK + axis] = node->args[CUDA_BLOCK].items[axis].size;
        launch->blocks = expr_mul(ctx, launch->blocks, launch->shape[TG_SHAPE_GRID + axis]);
    }
    launch->shape[TG_SHAPE_SHARED] = node->args[CUDA_SHARED].size;
    check_shape(lowering, entry, launch->shape);
    pass_arguments(ctx, node, entry, launch);
    VEC_PUSH(&ctx->arena, lowering->launches, launch);
    ctx->frame = frame.caller;
}
