/* An image with a module's entries and buffers and no steps, for the interpreter. */
#include "driver/describe.h"

#include <string.h>

#include "ir/base/text.h"

typedef struct {
    Context *ctx;
    Text bytes;
    VEC(TgSize) sizes;
    VEC(TgBuffer) buffers;
    uint64_t used;
    bool *dim_used;
} Writer;

static TgSpan put(Writer *w, const void *data, int count, size_t size)
{
    while (w->bytes.length % 8)
        text_append(&w->bytes, "", 1);
    TgSpan span = {(uint32_t)w->bytes.length, (uint32_t)count};
    if (count)
        text_append(&w->bytes, data, (size_t)count * size);
    return span;
}

static TgString put_string(Writer *w, const char *s)
{
    return put(w, s, (int)strlen(s) + 1, 1).offset;
}

static TgSizeRef op(Writer *w, int kind, int a, int b, int64_t constant)
{
    VEC_PUSH(&w->ctx->arena, w->sizes, (TgSize){.op = kind, .a = a, .b = b, .constant = constant});
    return w->sizes.count - 1;
}

static TgSizeRef size_of(Writer *w, Expr e)
{
    static const int OPS[] = {[EXPR_DIV] = TG_SIZE_DIV,
                              [EXPR_MOD] = TG_SIZE_MOD,
                              [EXPR_MIN] = TG_SIZE_MIN,
                              [EXPR_PRODUCT] = TG_SIZE_MUL,
                              [EXPR_NONNEGATIVE] = TG_SIZE_NONNEGATIVE};
    if (e->kind == EXPR_DIM) {
        w->dim_used[e->constant] = true;
        return op(w, TG_SIZE_DIM, (int)e->constant, 0, 0);
    }
    if (e->kind == EXPR_CONSTANT || e->kind == EXPR_SUM) {
        TgSizeRef total = op(w, TG_SIZE_CONSTANT, 0, 0, e->constant);
        for (int i = 0; i < e->term_count; i++) {
            TgSizeRef factor = size_of(w, e->terms[i].factor);
            TgSizeRef scale = op(w, TG_SIZE_CONSTANT, 0, 0, e->terms[i].coefficient);
            total = op(w, TG_SIZE_ADD, total, op(w, TG_SIZE_MUL, factor, scale, 0), 0);
        }
        return total;
    }
    TgSizeRef a = size_of(w, e->a);
    TgSizeRef b = e->kind == EXPR_NONNEGATIVE ? a : size_of(w, e->b);
    return op(w, OPS[e->kind], a, b, 0);
}

static int32_t add_buffer(Writer *w, int kind, const char *name, const Type *type)
{
    TgSizeRef shape[MAX_RANK];
    for (int i = 0; i < type->shape.rank; i++)
        shape[i] = size_of(w, type->shape.at[i]);
    TgBuffer b = {.kind = kind, .dtype = (int)type->dtype};
    b.name = put_string(w, name);
    b.type = put_string(w, type_text(w->ctx, type));
    b.shape = put(w, shape, type->shape.rank, sizeof *shape);
    b.bytes = size_of(w, expr_scale(w->ctx, shape_elements(w->ctx, &type->shape), dtype_bytes(type->dtype)));
    VEC_PUSH(&w->ctx->arena, w->buffers, b);
    return w->buffers.count - 1;
}

const TgImage *describe(const Module *module)
{
    Arena *arena = &module->ctx->arena;
    Writer w = {.ctx = module->ctx, .bytes = {.arena = arena}};
    TgImage image = {.target = TG_TARGET_CPU};
    put(&w, &image, 1, sizeof image);
    image.arch = put_string(&w, "x86-64");
    image.load.name = put_string(&w, "load");
    VEC(TgDim) dims = {0};
    VEC(TgEntry) entries = {0};
    VEC_EACH (d, module->dims)
        VEC_PUSH(arena, dims,
                 (TgDim){.min = (*d)->min,
                         .max = (*d)->max,
                         .name = put_string(&w, (*d)->name ? (*d)->name : "_")});
    VEC_EACH (g, module->globals)
        add_buffer(&w, (*g)->kind == GLOBAL_STATE ? TG_BUFFER_STATE : TG_BUFFER_WEIGHT, (*g)->key,
                   (*g)->type);
    VEC_EACH (graph, module->entries) {
        VEC(int32_t) inputs = {0}, outputs = {0}, used = {0};
        w.dim_used = NEW_ARRAY(arena, bool, dims.count + 1);
        VEC_EACH (n, (*graph)->inputs)
            VEC_PUSH(arena, inputs, add_buffer(&w, TG_BUFFER_INPUT, (*n)->name, (*n)->results[0]->type));
        for (int i = 0; i < dims.count; i++)
            if (w.dim_used[i])
                VEC_PUSH(arena, used, i);
        VEC_EACH (n, (*graph)->outputs)
            if (!(*n)->global)
                VEC_PUSH(arena, outputs,
                         add_buffer(&w, TG_BUFFER_OUTPUT, (*n)->name, (*n)->operands[0]->type));
        TgEntry entry = {.name = put_string(&w, (*graph)->name)};
        entry.dims = put(&w, used.items, used.count, sizeof(int32_t));
        entry.inputs = put(&w, inputs.items, inputs.count, sizeof(int32_t));
        entry.outputs = put(&w, outputs.items, outputs.count, sizeof(int32_t));
        VEC_PUSH(arena, entries, entry);
    }
    image.dims = put(&w, dims.items, dims.count, sizeof(TgDim));
    image.sizes = put(&w, w.sizes.items, w.sizes.count, sizeof(TgSize));
    image.buffers = put(&w, w.buffers.items, w.buffers.count, sizeof(TgBuffer));
    image.entries = put(&w, entries.items, entries.count, sizeof(TgEntry));
    memcpy(w.bytes.data, &image, sizeof image);
    return (const TgImage *)w.bytes.data;
}
