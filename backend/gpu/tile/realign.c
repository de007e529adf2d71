#include "backend/gpu/tile/realign.h"

enum { ELEMENT_BYTES = 2, WIDTH = VECTOR_BYTES / ELEMENT_BYTES, ROW_LANES = REALIGNED_COLUMNS / WIDTH };

bool only_stores_rows(Context *ctx, const Kernel *kernel, Scalar value)
{
    const Store *store = kernel->stores.items;
    Expr column = kernel_var(ctx, kernel, ROLE_COLUMN);
    if (kernel->stores.count != 1 || store->value != value || store->combiner != PRIM_COPY ||
        store->is_by_row || store->index->has_value || !expr_is(store->mask, 1) || !column->vars)
        return false;
    Expr stride = expr_stride(ctx, store->index, column);
    return stride && expr_is(stride, 1);
}

/* The first element of a row of the part. */
typedef struct {
    Value is_inside;
    Value index, skew; /* in global memory, and past the start of its vector */
    Value address;     /* in the staging */
} Row;

static Row find_row(const Realigned *part, Expr number)
{
    Emitter *e = part->e;
    Gen *g = e->g;
    Point point = tile_point(e, part->origin, ROLE_ROW, number, 1);
    Row row = {point.inside[ROLE_ROW],
               .index = emit_index(e, emit_substitute(e, &point, e->kernel->stores.items->index))};
    row.skew = gen_opi(g, OP_AND, gen_cast(g, row.index, ELEMENT_I32), WIDTH - 1);
    Value line = gen_mad(g, emit_word(e, number), REALIGNED_PITCH, part->address);
    row.address = gen_mad(g, row.skew, ELEMENT_BYTES, line);
    return row;
}

void realigned_put(const Realigned *part, Position at, Value values)
{
    Emitter *e = part->e;
    int constant = (int)expr_terms(at.column).constant;
    Row row = find_row(part, at.row);
    Value address =
        gen_mad(e->g, emit_word(e, expr_offset(e->ctx, at.column, -constant)), ELEMENT_BYTES, row.address);
    for (int i = 0; i < type_of(values).width; i++)
        gpu_shared_store(e->g, address, (constant + i) * ELEMENT_BYTES, gen_element(e->g, values, i));
}

/* A lane whose column is not below `end` reads the staging's first bytes, and stores nothing. */
static void copy_out(const Realigned *part, const Row *row, Value column, Value end, int width)
{
    Emitter *e = part->e;
    Gen *g = e->g;
    Place place = {gen_add(g, row->index, column), .width = width, .alignment = width};
    place.mask = gen_both(g, row->is_inside, gen_op(g, OP_LT, column, end));
    Value address = gen_select(g, place.mask, gen_mad(g, column, ELEMENT_BYTES, row->address), part->address);
    Value value = gpu_shared_load(g, (VectorType){ELEMENT_I16, width}, address, 0);
    memory_store(g, launch_argument(e, e->kernel->stores.items->argument), place, value);
}

/* Each of a row's lanes takes one vector of the body, and one element of the head or the tail. */
void realigned_store(const Realigned *part)
{
    Emitter *e = part->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Expr left = expr_sub(ctx, e->kernel->extents[ROLE_COLUMN], part->origin.at[ROLE_COLUMN]);
    Value end = emit_word(e, expr_min(ctx, left, expr_int(ctx, part->columns)));
    gpu_warp_sync(g);
    for (int first = 0; first < REALIGNED_ROWS * ROW_LANES; first += warp_size(g)) {
        Position own = modes_at(ctx, (Mode[MAX_MODES]){{ROW_LANES, 0, 1}, {REALIGNED_ROWS, 1, 0}},
                                expr_offset(ctx, part->lane, first));
        Row row = find_row(part, own.row);
        Value number = emit_word(e, own.column),
              head = gen_opi(g, OP_AND, gen_negate(g, row.skew), WIDTH - 1);
        Value body = gen_opi(g, OP_AND, gen_opi(g, OP_MAX, gen_sub(g, end, head), 0), -WIDTH);
        copy_out(part, &row, gen_mad(g, number, WIDTH, head), gen_add(g, head, body), WIDTH);
        Value in_tail = gen_add(g, number, body);
        copy_out(part, &row, gen_select(g, gen_op(g, OP_LT, number, head), number, in_tail), end, 1);
    }
    gpu_warp_sync(g);
}
