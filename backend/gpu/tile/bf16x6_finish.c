/* The end of a product in BF16x6: the scale goes, and what is not finite is computed again in f64, from the
 * operands in global memory. That is rare, so the code is short and slow. */
#include "backend/gpu/tile/bf16x6.h"

enum { ROW_LANES = 4 }; /* that share a row of accumulators */

static const double UNSCALE = 1 / (BF16X6_SCALE * BF16X6_SCALE); /* of a product */

/* A is `left` over a range of k-tiles, or else one k-tile of `registers`. */
typedef struct {
    Emitter *e;
    const RegTile *acc;
    Point origin;
    Scalar left, right;
    Value first_k, k_count;
    const RegTile *registers;
    int k;
} Product;

/* A thread has two rows by two columns of an atom. */
typedef struct {
    Point rows[2], columns[2];
    Variable sums[VECTOR_WORDS];
} Patch;

static Value is_not_finite(Gen *g, Value value)
{
    return gen_op(g, OP_NE, gen_sub(g, value, value), gen_f32(g, 0));
}

/* Gives a condition that is the same for the whole warp. */
static Value has_non_finite_sum(Gen *g, Value vector)
{
    Value sum = emit_fold_vector(g, PRIM_ADD, DTYPE_F32, vector);
    return gen_opi(g, OP_NE, gpu_ballot(g, is_not_finite(g, sum)), 0);
}

/* Gives an operand from `offset` past the point along the summed role, and zeros past its end. */
static Value operand_at(Emitter *e, Scalar operand, Point point, Role k, Expr offset, int width)
{
    Gen *g = e->g;
    point = tile_point(e, point, k, offset, width);
    Value value = gen_splat(g, emit_scalar(e, &point, operand), width);
    return gen_select(g, point.inside[k], value, gen_zero(g, type_of(value)));
}

/* Each of the two rows and the two columns is a vector along K. */
static void add_products(Gen *g, const Patch *patch, const Value *rows, const Value *columns)
{
    for (int k = 0; k < type_of(rows[0]).width; k++) {
        for (int i = 0; i < VECTOR_WORDS; i++) {
            Value a = gen_cast(g, gen_element(g, rows[i / 2], k), ELEMENT_F64);
            Value b = gen_cast(g, gen_element(g, columns[i % 2], k), ELEMENT_F64);
            gen_set(g, patch->sums[i], gen_fma(g, a, b, gen_get(g, patch->sums[i])));
        }
    }
}

static void multiply_from_memory(const Product *p, const Patch *patch)
{
    Emitter *e = p->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int width = dividing_width(e->kernel, ROLE_K, VECTOR_WORDS), steps = BF16X6_K / width;
    Expr all_steps = expr_scale(ctx, tile_count(ctx, e->kernel, ROLE_K, BF16X6_K), steps);
    Value first = gen_opi(g, OP_MUL, p->first_k, steps), end = gen_mad(g, p->k_count, steps, first);
    GEN_FOR (g, step, first, end, gen_int(g, 1)) {
        Expr k = expr_scale(ctx, emit_leaf(e, step, all_steps), width);
        Value rows[2], columns[2];
        for (int i = 0; i < 2; i++) {
            rows[i] = operand_at(e, p->left, patch->rows[i], ROLE_K, k, width);
            columns[i] = operand_at(e, p->right, patch->columns[i], ROLE_K, k, width);
        }
        add_products(g, patch, rows, columns);
    }
}

/* The lanes that share the rows take turns to show their pairs of A. */
static void multiply_from_registers(const Product *p, const Patch *patch)
{
    Emitter *e = p->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    GEN_FOR (g, turn, gen_int(g, 0), gen_int(g, ROW_LANES), gen_int(g, 1)) {
        Value lane = gen_add(g, gen_opi(g, OP_AND, gpu_lane(g), -ROW_LANES), turn);
        Expr own = expr_scale(ctx, emit_leaf(e, turn, expr_int(ctx, ROW_LANES)), 2);
        for (int k = p->k; k < p->k + BF16X6_K; k += WGMMA.n) {
            Value rows[2], columns[2];
            for (int i = 0; i < 2; i++) {
                rows[i] = gpu_shuffle(g, reg_tile_get(g, p->registers, k / WGMMA.n * 2 + i), lane);
                columns[i] = operand_at(e, p->right, patch->columns[i], p->registers->columns,
                                        expr_offset(ctx, own, k), 2);
            }
            add_products(g, patch, rows, columns);
        }
    }
}

static Value multiply_atom(const Product *p, Expr first_column)
{
    Emitter *e = p->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Patch patch;
    for (int i = 0; i < 2; i++) {
        Position own = reg_tile_position(ctx, p->acc, i);
        Expr column = expr_offset(ctx, expr_add(ctx, first_column, own.column), i);
        patch.rows[i] = tile_point(e, p->origin, p->acc->rows, own.row, 1);
        patch.columns[i] = tile_point(e, p->origin, p->acc->columns, column, 1);
    }
    for (int i = 0; i < VECTOR_WORDS; i++)
        patch.sums[i] = gen_variable(g, "sum", gen_float(g, ELEMENT_F64, 0));
    (p->left ? multiply_from_memory : multiply_from_registers)(p, &patch);
    Value results[VECTOR_WORDS];
    for (int i = 0; i < VECTOR_WORDS; i++)
        results[i] = gen_cast(g, gen_get(g, patch.sums[i]), ELEMENT_F32);
    return gen_join(g, results, VECTOR_WORDS);
}

/* A loop cannot index registers, so each iteration mends the first atom and then rotates them all. A finite
 * result stays, so that its bits do not depend on its neighbours. */
static void mend(const Product *p, const RegTile *atoms)
{
    Context *ctx = p->e->ctx;
    Gen *g = p->e->g;
    ASSERT(reg_tile_row_count(p->acc) == 2);
    GEN_FOR (g, atom, gen_int(g, 0), gen_int(g, atoms->count), gen_int(g, 1)) {
        Value old = reg_tile_get(g, atoms, 0);
        GEN_IF (g, has_non_finite_sum(g, old)) {
            Value fresh = multiply_atom(
                p, expr_scale(ctx, emit_leaf(p->e, atom, expr_int(ctx, atoms->count)), WGMMA.n));
            reg_tile_set(g, atoms, 0, gen_select(g, is_not_finite(g, old), fresh, old));
        }
        Value mended = reg_tile_get(g, atoms, 0);
        for (int i = 0; i < atoms->count; i++)
            reg_tile_set(g, atoms, i, i + 1 < atoms->count ? reg_tile_get(g, atoms, i + 1) : mended);
    }
}

static Value has_non_finite(Gen *g, const RegTile *atoms)
{
    Value sums = reg_tile_get(g, atoms, 0);
    for (int i = 1; i < atoms->count; i++)
        sums = gen_add(g, sums, reg_tile_get(g, atoms, i));
    return has_non_finite_sum(g, sums);
}

static void unscale(Gen *g, const RegTile *atoms)
{
    for (int i = 0; i < atoms->count; i++)
        reg_tile_set(g, atoms, i, gen_mul(g, reg_tile_get(g, atoms, i), gen_f32(g, UNSCALE)));
}

void bf16x6_finish(Emitter *e, const RegTile *acc, Point origin, Scalar matmul, Value first_k, Value k_count)
{
    RegTile atoms = reg_tile_flat(*acc);
    unscale(e->g, &atoms);
    GEN_IF (e->g, has_non_finite(e->g, &atoms))
        mend(
            &(Product){e, acc, origin, matmul->operands[0], matmul->operands[1], first_k, .k_count = k_count},
            &atoms);
}

/* Mostly the scale goes in the FMA that adds. */
void bf16x6_add_product(Emitter *e, const RegTile *acc, Point origin, const RegTile *left, int k,
                        Scalar right, MmaOperand planes)
{
    Gen *g = e->g;
    LeftPlanes fragments = bf16x6_split_registers(g, left, k);
    RegTile atoms = reg_tile_flat(bf16x6_multiply(e, acc, &fragments, planes)), totals = reg_tile_flat(*acc);
    Value needs_mending = has_non_finite(g, &atoms);
    GEN_IF (g, needs_mending) {
        unscale(g, &atoms);
        mend(&(Product){e, acc, origin, .right = right, .registers = left, .k = k}, &atoms);
    }
    Value factor = gen_select(g, needs_mending, gen_f32(g, 1), gen_f32(g, UNSCALE));
    for (int i = 0; i < atoms.count; i++) {
        Value product = reg_tile_get(g, &atoms, i);
        reg_tile_set(g, &totals, i, gen_fma(g, product, factor, reg_tile_get(g, &totals, i)));
    }
}
