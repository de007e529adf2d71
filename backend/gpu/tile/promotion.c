#include "backend/gpu/tile/promotion.h"

#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/vectors.h"

enum { MOST_EARLY_FACTORS = 8 }; /* of a thread, for one matmul */

int promotion_registers(const Promotion *p)
{
    return WGMMA.m * p->columns / WGMMA.threads;
}

void promotion_allocate(Promotion *p, Emitter *e, const Pipeline *pipeline, ScalarList matmuls,
                        const RegTile *acc)
{
    ASSERT(layout_columns(&acc->layout) % p->columns == 0);
    RegLayout layout = accumulator_layout(&WGMMA, 1, p->columns);
    *p = (Promotion){p->columns, e,
                     pipeline,   matmuls,
                     acc,        reg_tile_new(e->g, layout, acc->thread, acc->rows, acc->columns, DTYPE_F32)};
}

static ThreadScales scales_at(const Promotion *p, Scalar scalar, int count)
{
    return (ThreadScales){scalar, NEW_ARRAY(&p->e->ctx->arena, Point, count), count, NULL};
}

static ThreadScales scales_of_rows(const Promotion *p, Scalar scalar, Point origin)
{
    ThreadScales scales = scales_at(p, scalar, reg_tile_row_count(p->acc));
    for (int i = 0; i < scales.count; i++) {
        Expr row = reg_tile_position(p->e->ctx, p->acc, reg_tile_row_start(p->acc, i)).row;
        scales.points[i] = tile_point(p->e, origin, p->acc->rows, row, 1);
    }
    return scales;
}

/* Each serves a run of columns that share their scale, or else the thread's pair of an atom. */
static ThreadScales scales_of_columns(const Promotion *p, Scalar scalar, Point origin)
{
    Emitter *e = p->e;
    Role role = p->acc->columns;
    int all = layout_columns(&p->acc->layout), run = all & -all;
    while (run >= WGMMA.n && !scalar_is_same_over(scalar, kernel_var(e->ctx, e->kernel, role), run))
        run /= 2;
    ThreadScales scales = scales_at(p, scalar, all / (run < WGMMA.n ? WGMMA.n : run));
    Expr own = reg_tile_position(e->ctx, p->acc, 0).column;
    for (int i = 0; i < scales.count; i++)
        scales.points[i] = run < WGMMA.n ? tile_point(e, origin, role, expr_offset(e->ctx, own, i * WGMMA.n),
                                                      p->acc->layout.width)
                                         : tile_point(e, origin, role, expr_int(e->ctx, i * run), 1);
    return scales;
}

/* A k-tile past the end counts as the last. */
static Point at_k_tile(Emitter *e, Value k_tile)
{
    Expr last = expr_offset(e->ctx, tile_count(e->ctx, e->kernel, ROLE_K, FP8_BLOCK), -1);
    return origin_at(e, point_origin(e), ROLE_K, gen_op(e->g, OP_MIN, k_tile, emit_word(e, last)), FP8_BLOCK);
}

static Value load_scale(Emitter *e, const ThreadScales *scales, int number, const Point *k_tile)
{
    Point point = point_at(scales->points[number], ROLE_K, k_tile->at[ROLE_K], NULL);
    return emit_scalar(e, &point, scales->scalar);
}

static void load_first(Emitter *e, ThreadScales *scales, const Point *k_tile)
{
    scales->next = NEW_ARRAY(&e->ctx->arena, Variable, scales->count);
    for (int i = 0; i < scales->count; i++)
        scales->next[i] = gen_variable(
            e->g, "scale", gen_splat(e->g, load_scale(e, scales, i, k_tile), scales->points[i].width));
}

/* A k-tile is too short to hide a load from DRAM, where the scales of weights are. So each lane brings those
 * of another k-tile into the L2 cache. */
static void prefetch_scales(Emitter *e, const ThreadScales *scales, Value first_k_tile)
{
    enum { MOST_STEP = 8 }; /* f32s in a sector */
    Gen *g = e->g;
    int64_t k_tiles = tile_count(e->ctx, e->kernel, ROLE_K, FP8_BLOCK)->max;
    int step = power_of_2_within(ceil_div(k_tiles, warp_size(g)), 1, MOST_STEP);
    Point k_tile = at_k_tile(e, gen_mad(g, gpu_lane(g), step, first_k_tile));
    for (int i = 0; scales->next && i < scales->count; i++) {
        Point point = point_at(scales->points[i], ROLE_K, k_tile.at[ROLE_K], NULL);
        emit_prefetch(e, &point, scales->scalar, ROLE_BIT(ROLE_K));
    }
}

PromotedTile promotion_begin(const Promotion *p, Point origin, Value first_k_tile)
{
    PromotedTile tile = {.promotion = p};
    wgmma_clear(p->e->g, &p->scratch);
    if (!matmul_is_scaled(p->matmuls.items[0]))
        return tile;
    Point first = at_k_tile(p->e, first_k_tile);
    bool is_swapped = p->acc->rows == ROLE_COLUMN;
    for (int i = 0; i < p->matmuls.count; i++) {
        tile.rows[i] = scales_of_rows(p, p->matmuls.items[i]->operands[2 + is_swapped], origin);
        tile.columns[i] = scales_of_columns(p, p->matmuls.items[i]->operands[3 - is_swapped], origin);
        if (tile.rows[i].count * tile.columns[i].count * tile.columns[i].points->width > MOST_EARLY_FACTORS)
            continue;
        load_first(p->e, &tile.rows[i], &first);
        load_first(p->e, &tile.columns[i], &first);
        prefetch_scales(p->e, is_swapped ? &tile.rows[i] : &tile.columns[i], first_k_tile);
    }
    return tile;
}

/* The scales of one k-tile, for one matmul. */
typedef struct {
    Value factors[MOST_EARLY_FACTORS]; /* by row and column, if they were loaded early */
    Point k_tile;
} StepScales;

static Value product_of(Gen *g, Value row, Value column)
{
    return gen_mul(g, gen_splat(g, row, type_of(column).width), column);
}

/* The loads must follow the last use of their registers. Otherwise ptxas loads into others, and waits at once
 * to copy them. */
static void multiply_early_scales(const PromotedTile *tile, int matmul, StepScales *step)
{
    Gen *g = tile->promotion->e->g;
    const ThreadScales *rows = &tile->rows[matmul], *columns = &tile->columns[matmul];
    for (int i = 0; rows->next && i < rows->count * columns->count; i++) {
        Value row = gen_get(g, rows->next[i / columns->count]);
        step->factors[i] = gpu_pin(g, product_of(g, row, gen_get(g, columns->next[i % columns->count])));
    }
}

static void reload(Emitter *e, const ThreadScales *scales, const Point *k_tile)
{
    for (int i = 0; scales->next && i < scales->count; i++)
        gen_set(e->g, scales->next[i],
                gen_splat(e->g, load_scale(e, scales, i, k_tile), scales->points[i].width));
}

/* Gives the factor of a vector of a matmul's accumulators. */
static Value factor_of(const PromotedTile *tile, int matmul, const StepScales *step, int vector)
{
    const Promotion *p = tile->promotion;
    const ThreadScales *rows = &tile->rows[matmul], *columns = &tile->columns[matmul];
    int atoms = layout_columns(&p->acc->layout) / WGMMA.n, atom = vector / atom_thread_rows(&WGMMA) % atoms;
    int row = reg_tile_row(p->acc, vector), column = atom * columns->count / atoms;
    if (rows->next)
        return gen_splat(p->e->g, step->factors[row * columns->count + column], p->acc->layout.width);
    Value of_row = load_scale(p->e, rows, row, &step->k_tile);
    Value factor = product_of(p->e->g, of_row, load_scale(p->e, columns, column, &step->k_tile));
    return gen_splat(p->e->g, factor, p->acc->layout.width);
}

/* `first` is the vector of the matmul's accumulators at which the scratch starts. */
static void multiply_part(const Promotion *p, MmaOperand a, MmaOperand b, int first)
{
    Gen *g = p->e->g;
    int rows = atom_thread_rows(&WGMMA), atoms = layout_columns(&p->acc->layout) / WGMMA.n;
    a.offset += shared_tile_offset(a.tile, p->acc->rows, first / rows / atoms * WGMMA.m, 0);
    b.offset += shared_tile_offset(b.tile, p->acc->columns, first / rows % atoms * WGMMA.n, 0);
    wgmma_fence(g);
    tile_mma(p->e, &WGMMA, &p->scratch, a, b, b.tile->along == ROLE_K ? b.tile->length : b.tile->lines,
             gen_integer(g, ELEMENT_I1, 0));
    wgmma_commit(g);
}

static void add_part(const PromotedTile *tile, int matmul, const StepScales *step, int first)
{
    const Promotion *p = tile->promotion;
    Gen *g = p->e->g;
    RegTile part = p->scratch;
    part.registers = p->acc[matmul].registers + first * part.layout.width;
    for (int i = 0; i < part.count; i++) {
        Value sums = reg_tile_get(g, &p->scratch, i), before = reg_tile_get(g, &part, i);
        reg_tile_set(g, &part, i,
                     tile->rows->count ? gen_fma(g, sums, factor_of(tile, matmul, step, first + i), before)
                                       : gen_add(g, before, sums));
    }
    reg_tile_pin(g, &part);
}

void promotion_step(const PromotedTile *tile, const MmaOperand *a, const MmaOperand *b, Value iteration,
                    Value k_tile)
{
    const Promotion *p = tile->promotion;
    Gen *g = p->e->g;
    StepScales steps[MAX_MATMULS] = {0};
    if (tile->rows->count) {
        Point own = at_k_tile(p->e, k_tile), next = at_k_tile(p->e, gen_opi(g, OP_ADD, k_tile, 1));
        for (int i = 0; i < p->matmuls.count; i++) {
            steps[i].k_tile = own;
            multiply_early_scales(tile, i, &steps[i]);
        }
        for (int i = 0; i < p->matmuls.count; i++) {
            reload(p->e, &tile->rows[i], &next);
            reload(p->e, &tile->columns[i], &next);
        }
    }
    pipeline_wait(p->e, p->pipeline, iteration);
    for (int i = 0; i < p->matmuls.count; i++) {
        for (int first = 0; first < p->acc->count; first += p->scratch.count) {
            multiply_part(p, a[i], b[i], first);
            wgmma_wait(g, 0);
            reg_tile_pin(g, &p->scratch);
            if (i == p->matmuls.count - 1 && first + p->scratch.count == p->acc->count)
                pipeline_release(g, p->pipeline, iteration);
            add_part(tile, i, &steps[i], first);
        }
    }
}
