#include "backend/gpu/tile/mma.h"

#include "backend/emit/roots.h"

enum {
    MATRIX_LINES = 8, /* of each of the four matrices that ldmatrix reads */
    MAX_M_TILES = 4
};

MmaOperand mma_operand_moved(Gen *g, MmaOperand operand, Role role, Value count, int step)
{
    int bytes = shared_tile_offset(operand.tile, role, step, 0);
    ASSERT(!operand.tile->is_swizzled || bytes % SWIZZLE_PERIOD == 0);
    operand.address = gen_mad(g, count, bytes, operand.address);
    return operand;
}

void wgmma_clear(Gen *g, const RegTile *acc)
{
    reg_tile_fill(g, acc, gen_f32(g, 0));
    reg_tile_pin(g, acc);
}

typedef struct {
    Emitter *e;
    const MmaAtom *atom;
    const RegTile *acc;
    MmaOperand a, b;
    DType dtype;
    int m_tiles, n_tiles; /* atoms that a thread has a share of */
    int atom_k;
} Mma;

/* Accumulators of 16-bit elements lie just as A does. Of f32s, a lane holds two neighbours along K where the
 * atom expects them half its K apart, which does no harm if B is read in the same order. */
static Value register_fragment(const Mma *m, int m_tile, int k)
{
    Gen *g = m->e->g;
    const RegTile *tile = m->a.registers;
    if (!tile)
        return m->a.fragment;
    int first = m_tile * tile->count / m->m_tiles + 2 * k / m->atom->n;
    Value words[VECTOR_WORDS];
    for (int i = 0; i < VECTOR_WORDS; i++) {
        Value vector =
            gen_bitcast(g, reg_tile_get(g, tile, first + (m->dtype == DTYPE_F32 ? i % 2 : i)), ELEMENT_I32);
        words[i] = gen_element(g, vector, i / 2);
    }
    return gen_join(g, words, VECTOR_WORDS);
}

static WgmmaOperand wgmma_describe(Gen *g, MmaOperand operand, Role outer)
{
    enum { ADDRESS_FIELD = 0x3fff, LEADING_AT = 16 };
    ASSERT(operand.tile->is_swizzled && !operand.tile->has_narrow_panels);
    bool is_transposed = operand.tile->along == outer;
    ASSERT(!is_transposed || dtype_is_half(operand.tile->dtype));
    int leading = is_transposed ? operand.tile->lines * SWIZZLE_BYTES / WGMMA_DESCRIPTOR_UNIT : 1;
    Value start =
        gen_opi(g, OP_AND, gen_opi(g, OP_UDIV, operand.address, WGMMA_DESCRIPTOR_UNIT), ADDRESS_FIELD);
    return (WgmmaOperand){gen_opi(g, OP_OR, start, leading << LEADING_AT), is_transposed, NULL};
}

static WgmmaOperand wgmma_advance(Gen *g, WgmmaOperand start, MmaOperand operand, Role outer, int at, int k)
{
    int bytes = operand.offset + shared_tile_offset(operand.tile, outer, at, operand.first_k + k);
    start.descriptor = gen_opi(g, OP_ADD, start.descriptor, bytes / WGMMA_DESCRIPTOR_UNIT);
    return start;
}

static void multiply_by_warpgroup(const Mma *m, int k_size, Value accumulates)
{
    Gen *g = m->e->g;
    const RegTile *acc = m->acc;
    Wgmma wgmma = {
        .n = m->n_tiles * m->atom->n, .a_type = m->a.tile ? m->a.tile->dtype : m->dtype, .b_type = m->dtype};
    ASSERT(wgmma.n <= m->atom->max_n && (m->a.tile || dtype_is_half(m->dtype)));
    WgmmaOperand a = m->a.tile ? wgmma_describe(g, m->a, acc->rows) : (WgmmaOperand){0};
    WgmmaOperand b = wgmma_describe(g, m->b, acc->columns);
    for (int k = 0; k < k_size; k += m->atom_k) {
        wgmma.b = wgmma_advance(g, b, m->b, acc->columns, 0, k);
        wgmma.accumulates = accumulates && !k ? accumulates : gen_integer(g, ELEMENT_I1, 1);
        for (int i = 0; i < m->m_tiles; i++) {
            wgmma.a = m->a.tile ? wgmma_advance(g, a, m->a, acc->rows, i * m->atom->m, k)
                                : (WgmmaOperand){.registers = register_fragment(m, i, k)};
            wgmma.accumulators = acc->registers + i * acc->count / m->m_tiles * acc->layout.width;
            device_ops(g)->wgmma(g, wgmma);
        }
    }
}

/* `corner` and `offset` have the outer role for their rows and K for their columns. The offset's K is in
 * bytes. */
static SharedPlace fragment_place(const Mma *m, MmaOperand operand, Role outer, Position corner,
                                  Position offset)
{
    Context *ctx = m->e->ctx;
    Expr k = expr_add(ctx, corner.column, expr_div(ctx, offset.column, expr_int(ctx, dtype_bytes(m->dtype))));
    SharedPlace place = shared_tile_place(m->e, operand.tile, operand.address, outer,
                                          expr_add(ctx, corner.row, offset.row), k);
    place.offset += operand.offset;
    return place;
}

/* ldmatrix can transpose only 16-bit elements, so each lane reads its own. */
static Value load_by_element(const Mma *m, MmaOperand operand, Role outer, const RegLayout *layout,
                             Position corner, Expr lane)
{
    Context *ctx = m->e->ctx;
    bool interleaves = m->a.registers; /* see register_fragment */
    Position own = modes_at(ctx, layout->threads, lane);
    Value words[VECTOR_WORDS];
    for (int i = 0; i < VECTOR_WORDS; i++) {
        Position step = modes_at(ctx, layout->vectors, expr_int(ctx, i));
        Expr k = interleaves ? expr_offset(ctx, expr_scale(ctx, own.column, 2), i % 2 * WORD_BYTES)
                             : expr_add(ctx, own.column, step.column);
        SharedPlace place =
            fragment_place(m, operand, outer, corner, (Position){expr_add(ctx, own.row, step.row), k});
        words[i] = shared_load(m->e->g, (VectorType){ELEMENT_I32, 1}, place);
    }
    return gen_join(m->e->g, words, VECTOR_WORDS);
}

/* Where the warp's part starts, moved by `at` along the outer role and by `k`. */
static Position warp_corner(const Mma *m, MmaOperand operand, Role outer, int at, int k)
{
    Context *ctx = m->e->ctx;
    int lanes = m->atom->threads;
    Position warp = modes_at(ctx, m->acc->layout.threads,
                             expr_scale(ctx, expr_div(ctx, m->acc->thread, expr_int(ctx, lanes)), lanes));
    return (Position){expr_offset(ctx, outer == m->acc->rows ? warp.row : warp.column, at),
                      expr_int(ctx, operand.first_k + k)};
}

/* Reads four registers of an operand, from `at` past the start of the warp's part along the outer role. For
 * ldmatrix, each eight lanes name the lines of one register. */
static Value load_fragment(const Mma *m, MmaOperand operand, Role outer, const RegLayout *layout, int at,
                           int k)
{
    Context *ctx = m->e->ctx;
    Expr lane = expr_mod(ctx, m->acc->thread, expr_int(ctx, m->atom->threads));
    Position corner = warp_corner(m, operand, outer, at, k);
    bool transposes = operand.tile->along == outer;
    if (transposes && !dtype_is_half(m->dtype))
        return load_by_element(m, operand, outer, layout, corner, lane);
    ASSERT(!m->a.registers || dtype_is_half(m->dtype));
    Expr lines = expr_int(ctx, MATRIX_LINES), *line = transposes ? &corner.column : &corner.row;
    *line = expr_add(ctx, *line, expr_mod(ctx, lane, lines));
    Position matrix = modes_at(ctx, layout->vectors, expr_div(ctx, lane, lines));
    return device_ops(m->e->g)->load_matrices(m->e->g, fragment_place(m, operand, outer, corner, matrix),
                                              transposes);
}

static Value rounded_for_mma(const Mma *m, Value fragment)
{
    if (m->dtype != DTYPE_F32)
        return fragment;
    Value words[VECTOR_WORDS];
    for (int i = 0; i < VECTOR_WORDS; i++)
        words[i] = gpu_do(m->e->g, GPU_ROUND_TF32, VALUES(gen_element(m->e->g, fragment, i)));
    return gen_join(m->e->g, words, VECTOR_WORDS);
}

/* One ldmatrix reads B for two atoms side by side. */
static Value load_pair_of_b(const Mma *m, int pair, int k)
{
    RegLayout layout = m->atom->b;
    modes_add(layout.vectors, (Mode){2, m->atom->n, 0});
    return load_fragment(m, m->b, m->acc->columns, &layout, 2 * pair * m->atom->n, k);
}

/* Multiplies every m-tile of A by a pair of B. The order snakes, so that neighbouring instructions share an
 * operand. */
static void multiply_by_pair(const Mma *m, const Value *a, Value b, int pair)
{
    Gen *g = m->e->g;
    RegTile by_atom = reg_tile_flat(*m->acc);
    for (int half = 0; half < 2; half++) {
        Value own = gen_elements(g, b, 2 * half, 2);
        for (int count = 0; count < m->m_tiles; count++) {
            int i = half ? m->m_tiles - 1 - count : count, atom = i * m->n_tiles + 2 * pair + half;
            Value before = reg_tile_get(g, &by_atom, atom);
            reg_tile_set(g, &by_atom, atom, device_ops(g)->mma(g, m->dtype, a[i], own, before));
        }
    }
}

static void multiply_by_warp(const Mma *m, int k_size)
{
    const MmaAtom *atom = m->atom;
    ASSERT(m->m_tiles <= MAX_M_TILES && m->n_tiles % 2 == 0);
    for (int k = 0; k < k_size; k += m->atom_k) {
        Value a[MAX_M_TILES];
        for (int i = 0; i < m->m_tiles; i++)
            a[i] =
                rounded_for_mma(m, m->a.tile ? load_fragment(m, m->a, m->acc->rows, &atom->a, i * atom->m, k)
                                             : register_fragment(m, i, k));
        for (int pair = 0; pair < m->n_tiles / 2; pair++)
            multiply_by_pair(m, a, rounded_for_mma(m, load_pair_of_b(m, pair, k)), pair);
    }
}

/* Without ldmatrix, each lane reads its own run along K: as a vector where the tile's lines go that way. */
static Value load_own_fragment(const Mma *m, MmaOperand operand, Role outer, const RegLayout *layout, int at,
                               int k)
{
    Context *ctx = m->e->ctx;
    Gen *g = m->e->g;
    int bytes = dtype_bytes(m->dtype), count = layout->width / bytes;
    int together = operand.tile->along == outer ? 1 : count;
    Position corner = warp_corner(m, operand, outer, at, k),
             own = modes_at(ctx, layout->threads, m->acc->thread);
    Value *parts = NEW_ARRAY(&ctx->arena, Value, count);
    for (int i = 0; i < count / together; i++) {
        Position offset = {own.row, expr_offset(ctx, own.column, i * bytes)};
        parts[i] = shared_load(g, (VectorType){element_for(m->dtype), together},
                               fragment_place(m, operand, outer, corner, offset));
    }
    return gen_bitcast(g, gen_join(g, parts, count / together), ELEMENT_I32);
}

/* AMD's atoms. Both operands lie in shared memory. */
static void multiply_by_wave(const Mma *m, int k_size)
{
    Gen *g = m->e->g;
    const MmaAtom *atom = m->atom;
    RegTile by_atom = *m->acc;
    by_atom.layout = (RegLayout){.width = atom->m * atom->n / atom->threads};
    by_atom.count = m->m_tiles * m->n_tiles;
    ASSERT(m->m_tiles <= MAX_M_TILES && m->a.tile && dtype_is_half(m->dtype));
    for (int k = 0; k < k_size; k += m->atom_k) {
        Value a[MAX_M_TILES];
        for (int i = 0; i < m->m_tiles; i++)
            a[i] = load_own_fragment(m, m->a, m->acc->rows, &atom->a, i * atom->m, k);
        for (int j = 0; j < m->n_tiles; j++) {
            Value b = load_own_fragment(m, m->b, m->acc->columns, &atom->b, j * atom->n, k);
            for (int i = 0; i < m->m_tiles; i++) {
                Value before = reg_tile_get(g, &by_atom, i * m->n_tiles + j);
                reg_tile_set(g, &by_atom, i * m->n_tiles + j,
                             device_ops(g)->mma(g, m->dtype, a[i], b, before));
            }
        }
    }
}

static Mma mma_into(Emitter *e, const MmaAtom *atom, const RegTile *acc, DType dtype)
{
    Mma m = {e, atom, acc, .dtype = dtype, .m_tiles = reg_tile_row_count(acc) / atom_thread_rows(atom)};
    m.n_tiles = acc->count * acc->layout.width * atom->threads / (m.m_tiles * atom->m * atom->n);
    m.atom_k = atom->k_bytes / dtype_bytes(dtype);
    return m;
}

Value tile_read_fragments(Emitter *e, const RegTile *acc, MmaOperand operand, Role outer, int k)
{
    Mma m = mma_into(e, &MMA_SYNC, acc, operand.tile->dtype);
    m.b = operand;
    int count = outer == acc->rows ? m.m_tiles : m.n_tiles / 2;
    Value *fragments = NEW_ARRAY(&e->ctx->arena, Value, count);
    for (int i = 0; i < count; i++)
        fragments[i] = outer == acc->rows ? load_fragment(&m, operand, outer, &m.atom->a, i * m.atom->m, k)
                                          : load_pair_of_b(&m, i, k);
    return gen_join(e->g, fragments, count);
}

void tile_mma_fragments(Emitter *e, const RegTile *acc, DType dtype, Value a, Value b)
{
    Mma m = mma_into(e, &MMA_SYNC, acc, dtype);
    Value lefts[MAX_M_TILES];
    ASSERT(m.m_tiles <= MAX_M_TILES);
    for (int i = 0; i < m.m_tiles; i++)
        lefts[i] = rounded_for_mma(&m, gen_elements(e->g, a, i * VECTOR_WORDS, VECTOR_WORDS));
    for (int pair = 0; pair < m.n_tiles / 2; pair++)
        multiply_by_pair(&m, lefts,
                         rounded_for_mma(&m, gen_elements(e->g, b, pair * VECTOR_WORDS, VECTOR_WORDS)), pair);
}

void tile_mma(Emitter *e, const MmaAtom *atom, const RegTile *acc, MmaOperand a, MmaOperand b, int k,
              Value accumulates)
{
    Mma m = mma_into(e, atom, acc, b.tile->dtype);
    m.a = a;
    m.b = b;
    ASSERT(k % m.atom_k == 0 && (atom == &WGMMA || !accumulates));
    if (atom == &WGMMA)
        multiply_by_warpgroup(&m, k, accumulates);
    else if (atom == &MMA_SYNC)
        multiply_by_warp(&m, k);
    else
        multiply_by_wave(&m, k);
}

/* Reads one vector's worth of K at each of a thread's `count` rows or columns, as values[k * count + i]. */
static Value *read_for_fma(Emitter *e, MmaOperand operand, Role outer, const Expr *positions, int count,
                           Expr k)
{
    const SharedTile *tile = operand.tile;
    VectorType type = {element_for(tile->dtype), VECTOR_BYTES / dtype_bytes(tile->dtype)};
    int run = tile->along == outer ? type.width : 1;
    ASSERT(!operand.offset && !operand.first_k);
    Value *values = NEW_ARRAY(&e->ctx->arena, Value, type.width * count);
    for (int i = 0; i < count; i += run) {
        ASSERT(positions[i + run - 1] == expr_offset(e->ctx, positions[i], run - 1));
        for (int line = 0; line < run; line++) {
            Expr at_k = expr_offset(e->ctx, k, line);
            Value vector = shared_load(
                e->g, type, shared_tile_place(e, tile, operand.address, outer, positions[i], at_k));
            for (int j = 0; j < type.width; j++)
                values[run > 1 ? line * count + i + j : j * count + i] = gen_element(e->g, vector, j);
        }
    }
    return values;
}

/* The accumulators must be numbered row by row. */
void tile_fma(Emitter *e, const RegTile *acc, MmaOperand a, MmaOperand b, int k, int unroll)
{
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int width = acc->layout.width, rows = reg_tile_row_count(acc), columns = acc->count / rows * width;
    int depth = VECTOR_BYTES / dtype_bytes(acc->dtype), steps = k / (unroll * depth);
    ASSERT(k % (unroll * depth) == 0 && reg_tile_row(acc, columns / width - 1) == 0);
    Expr *own_rows = NEW_ARRAY(&ctx->arena, Expr, rows), *own_columns = NEW_ARRAY(&ctx->arena, Expr, columns);
    for (int i = 0; i < rows; i++)
        own_rows[i] = reg_tile_position(ctx, acc, i * columns / width).row;
    for (int j = 0; j < columns; j++)
        own_columns[j] = expr_offset(ctx, reg_tile_position(ctx, acc, j / width).column, j % width);
    GEN_FOR (g, step, gen_int(g, 0), gen_int(g, steps), gen_int(g, 1)) {
        Expr first = expr_scale(ctx, emit_leaf(e, step, expr_int(ctx, steps)), unroll * depth);
        for (int part = 0; part < unroll; part++) {
            Expr at = expr_offset(ctx, first, part * depth);
            const Value *left = read_for_fma(e, a, acc->rows, own_rows, rows, at);
            const Value *right = read_for_fma(e, b, acc->columns, own_columns, columns, at);
            for (int j = 0; j < depth; j++, left += rows, right += columns)
                for (int i = 0; i < rows * columns; i++)
                    gen_set(
                        g, acc->registers[i],
                        matmul_step(g, left[i / columns], right[i % columns], gen_get(g, acc->registers[i])));
        }
    }
}
