/* The matmul's consumers: warpgroups that multiply the tiles and store the results. */
#include "backend/gpu/hopper/matmul.h"

enum { MAX_BANDS = 2, FIRST_ORDER_BARRIER = 1, COLUMNS_PER_VECTOR = 8 /* in which a thread has four sums */ };

typedef struct {
    const Matmul *m;
    Value group;
    Value first_line; /* of its rows in the tile, or NULL for 0 */
    Fragment sums[MAX_BANDS][MAX_PRODUCTS];
} Consumer;

static const MatmulOperand *operand_of(const Matmul *m, Scalar scalar, Role outer)
{
    const MatmulOperand *operand = m->operands;
    while (operand->scalar != scalar || operand->tile.outer != outer)
        operand++;
    return operand;
}

static void multiply_stage(const Consumer *c, Value stage, Value accumulates)
{
    const Matmul *m = c->m;
    Gen *g = m->e->g;
    wgmma_fence(g);
    for (int p = 0; p < m->products.count; p++) {
        const Scalar *factors = m->products.items[p]->operands;
        const MatmulOperand *left = operand_of(m, factors[0], ROLE_ROW),
                            *right = operand_of(m, factors[1], ROLE_COLUMN);
        WgmmaOperand a = tile_operand(g, &left->tile, gen_opi(g, OP_ADD, stage, left->offset), c->first_line);
        WgmmaOperand b = tile_operand(g, &right->tile, gen_opi(g, OP_ADD, stage, right->offset), NULL);
        for (int depth = 0; depth < PANEL_WIDTH; depth += WGMMA_DEPTH) {
            WgmmaOperand columns = tile_advance(g, &right->tile, b, 0, depth);
            for (int band = 0; band < m->shape.bands; band++)
                wgmma(g, c->sums[band][p], factors[0]->dtype,
                      tile_advance(g, &left->tile, a, band * WGMMA_ROWS, depth), columns,
                      depth ? NULL : accumulates);
        }
    }
    wgmma_commit(g);
}

/* One stage is always in flight, and a stage is given back once the next has been started. */
static void multiply_tile(const Consumer *c, Value first_turn, Value hands_over)
{
    const Matmul *m = c->m;
    Gen *g = m->e->g;
    Value end = gen_add(g, first_turn, m->steps);
    GEN_FOR (g, turn, first_turn, end, gen_int(g, 1)) {
        Value is_later = gen_op(g, OP_NE, turn, first_turn);
        ring_wait_full(g, &m->ring, turn);
        if (m->gathers)
            gpu_async_fence(g);
        multiply_stage(c, ring_stage(g, &m->ring, turn), is_later);
        wgmma_wait(g, 1);
        GEN_IF (g, is_later)
            ring_release(g, &m->ring, gen_opi(g, OP_SUB, turn, 1));
    }
    if (hands_over)
        GEN_IF (g, hands_over)
            gpu_barrier_arrive(g, gen_sub(g, gen_int(g, FIRST_ORDER_BARRIER + 1), c->group), 2 * WARPGROUP);
    wgmma_wait(g, 0);
    for (int i = 0; i < m->shape.bands * m->products.count; i++)
        fragment_pin(g, c->sums[i / m->products.count][i % m->products.count]);
    ring_release(g, &m->ring, gen_opi(g, OP_SUB, end, 1));
}

/* Each block of the cluster gets everyone's sums for its share of the columns, and adds them in a fixed
 * order. */
static void exchange_sums(const Consumer *c, Fragment *totals)
{
    const Matmul *m = c->m;
    Gen *g = m->e->g;
    int splits = m->shape.splits, vectors = m->shape.columns / splits / COLUMNS_PER_VECTOR,
        count = m->products.count;
    int vector_stride = m->shape.consumers * WARPGROUP * VECTOR_BYTES,
        sender_stride = count * vectors * vector_stride;
    Value own = gen_mad(g, gpu_thread(g), VECTOR_BYTES, m->exchange);
    Value sent = gen_mad(g, gen_opi(g, OP_UREM, gpu_block(g), splits), sender_stride, own);
    for (int i = 0; i < count * splits * vectors; i++) {
        int p = i / (splits * vectors), vector = i % (splits * vectors);
        Value low = fragment_pair(g, c->sums[0][p], 2 * vector),
              high = fragment_pair(g, c->sums[0][p], 2 * vector + 1);
        mailbox_send(g, m->mailbox, sent, (p * vectors + vector % vectors) * vector_stride,
                     gen_join(g, (Value[]){low, high}, 2), gen_int(g, vector / vectors));
    }
    mailbox_wait(g, m->mailbox);
    for (int i = 0; i < count * vectors; i++) {
        Value total = NULL;
        for (int sender = 0; sender < splits; sender++) {
            Value part =
                gpu_shared_load(g, (Form){LANE_F32, 4}, own, sender * sender_stride + i * vector_stride);
            total = total ? gen_add(g, total, part) : part;
        }
        if (i % vectors == 0)
            totals[i / vectors] = fragment_new(g, vectors * COLUMNS_PER_VECTOR);
        for (int half = 0; half < 2; half++)
            fragment_set_pair(g, totals[i / vectors], 2 * (i % vectors) + half,
                              gen_lanes(g, total, 2 * half, 2));
    }
}

static Patch first_patch(const Consumer *c, Value job, Value warp)
{
    const Matmul *m = c->m;
    Emitter *e = m->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    const MatmulShape *shape = &m->shape;
    Expr lane = emit_leaf(e, gen_opi(g, OP_UREM, gpu_thread(g), WARP_SIZE), expr_int(ctx, WARP_SIZE));
    Expr row = expr_scale(
        ctx, emit_leaf(e, gen_opi(g, OP_UREM, warp, WARPGROUP_WARPS), expr_int(ctx, WARPGROUP_WARPS)),
        WARP_ROWS);
    if (c->first_line)
        row = expr_add(ctx, row,
                       expr_scale(ctx, emit_leaf(e, c->group, expr_int(ctx, shape->consumers)),
                                  shape->bands * WGMMA_ROWS));
    int columns = shape->columns / shape->splits;
    Expr share = emit_leaf(e, gen_opi(g, OP_UREM, gpu_block(g), shape->splits), expr_int(ctx, shape->splits));
    TilePlace place = matmul_place(m, job);
    return (Patch){place.batch,
                   expr_add(ctx, place.row, row),
                   expr_add(ctx, place.column, expr_scale(ctx, share, columns)),
                   columns,
                   lane,
                   NULL};
}

static Patch patch_below(Emitter *e, Patch patch, int bands)
{
    patch.row = expr_offset(e->ctx, patch.row, bands * WGMMA_ROWS);
    return patch;
}

static void store_tile(const Consumer *c, Patch patch)
{
    const Matmul *m = c->m;
    if (m->shape.splits > 1) {
        Fragment totals[MAX_PRODUCTS];
        exchange_sums(c, totals);
        epilogue_run(&m->epilogue, &patch, totals);
        return;
    }
    for (int band = 0; band < m->shape.bands; band++) {
        Patch lower = patch_below(m->e, patch, band), next = patch_below(m->e, patch, band + 1);
        lower.next = band + 1 < m->shape.bands ? &next : NULL;
        epilogue_run(&m->epilogue, &lower, c->sums[band]);
    }
}

void matmul_consume(const Matmul *m, Value warp)
{
    Emitter *e = m->e;
    Gen *g = e->g;
    const MatmulShape *shape = &m->shape;
    Consumer c = {m, .group = gen_opi(g, OP_UDIV, warp, WARPGROUP_WARPS)};
    if (!shape->alternates && shape->consumers > 1)
        c.first_line = gen_opi(g, OP_MUL, c.group, shape->bands * WGMMA_ROWS);
    for (int i = 0; i < shape->bands * m->products.count; i++)
        c.sums[i / m->products.count][i % m->products.count] = fragment_new(g, shape->columns);
    Value left = gen_sub(g, gen_cast(g, emit_index(e, m->jobs), LANE_I32), m->first_job);
    Value count = gen_opi(g, OP_ADD, gen_op(g, OP_UDIV, gen_opi(g, OP_SUB, left, 1), m->job_stride), 1);
    gpu_follow_previous(e);
    GEN_FOR (g, number, shape->alternates ? c.group : gen_int(g, 0), count,
             gen_int(g, shape->alternates ? 2 : 1)) {
        Patch patch = first_patch(&c, gen_add(g, m->first_job, gen_mul(g, number, m->job_stride)), warp);
        epilogue_prefetch(&m->epilogue, &patch);
        for (int band = 0; band < shape->bands; band++) {
            Patch lower = patch_below(e, patch, band);
            epilogue_warm(&m->epilogue, &lower);
        }
        Value hands_over = NULL;
        if (shape->alternates) {
            GEN_IF (g, gen_opi(g, OP_GT, number, 0))
                gpu_barrier(g, gen_opi(g, OP_ADD, c.group, FIRST_ORDER_BARRIER), 2 * WARPGROUP);
            hands_over = gen_op(g, OP_LT, gen_opi(g, OP_ADD, number, 1), count);
        }
        multiply_tile(&c, gen_mul(g, number, m->steps), hands_over);
        store_tile(&c, patch);
    }
}
