/* A recurrent layer as one persistent kernel, after Diamos and others' persistent RNNs. Each cluster takes a
 * few rows of the batch through all steps, and holds all the weights, in registers and what is left in shared
 * memory.
 *
 *   each warp loads the weights of its 8 units, for all gates
 *   for each step:
 *       send the warp's units of the first state to every block of the cluster
 *       start to load the next step's inputs
 *       wait for the whole state;  products = weights * state
 *       states = cell(inputs, states, products);  run the epilogue
 *
 * The kernel's batch role counts the steps, and its key the gates. Lane 4 g + q works on unit g, and has the
 * vector q of each slice of K. With 16-bit weights, an MMA takes two gates as its rows and 8 of the batch's
 * rows as its columns, which leaves all gates of a cell in one lane. In f32, a quad adds up its FMAs.
 *
 * The state has two buffers, of [vectors along K, rows]. A warp sends a step's state only once it has all
 * of the step before, which each warp sent after its last read of the buffer. */
#include "ir/plan/recurrence.h"

#include "backend/emit/roots.h"
#include "backend/gpu/gpu.h"
#include "backend/gpu/tile/direct.h"

enum { CHAINS = 2 /* of MMAs into separate accumulators, which hide each other's latency */ };

typedef struct {
    Scalar load;
    Variable values[RECURRENCE_MOST_CELLS];
} EarlyLoad;

typedef struct {
    Emitter *e;
    RecurrenceShape shape;
    Scalar scan, weights;
    int inputs, states, gates, cells;
    int element_bytes;
    Expr unit, quad_lane;                  /* g and q */
    Value warp;                            /* its number in the cluster */
    Expr cell_rows[RECURRENCE_MOST_CELLS]; /* among the cluster's */
    Point points[RECURRENCE_MOST_CELLS];   /* of the cells, at step 0 */
    TupleVariable carried[RECURRENCE_MOST_CELLS];
    VEC(EarlyLoad) early_loads;
    Value *pieces; /* NULL for those in shared memory */
    Value shared_pieces, buffers, barriers, staging;
} Recurrence;

static bool uses_mma(const Recurrence *r)
{
    return r->weights->dtype != DTYPE_F32;
}

/* The pieces in shared memory are spread evenly, so that reading them overlaps the arithmetic. */
static int shared_pieces_before(const Recurrence *r, int piece)
{
    return piece * r->shape.shared_pieces / r->shape.pieces;
}

static SharedPlace piece_place(const Recurrence *r, int piece)
{
    return (SharedPlace){r->shared_pieces,
                         shared_pieces_before(r, piece) * r->e->launch->threads * VECTOR_BYTES, NULL};
}

static Value get_piece(const Recurrence *r, int piece)
{
    VectorType words = {ELEMENT_I32, VECTOR_WORDS};
    return r->pieces[piece] ? r->pieces[piece] : shared_load(r->e->g, words, piece_place(r, piece));
}

static Value load_gate(const Recurrence *r, int slice, int gate)
{
    Emitter *e = r->e;
    int run = VECTOR_BYTES / r->element_bytes;
    if (gate == r->gates)
        return gen_zero(e->g, (VectorType){ELEMENT_I32, VECTOR_WORDS});
    Expr first = expr_scale(e->ctx, expr_offset(e->ctx, r->quad_lane, (int64_t)QUAD * slice), run);
    Point point = point_at(r->points[0], ROLE_KEY, expr_int(e->ctx, gate), NULL);
    return direct_run(e, r->weights, point, first, run, dividing_width(e->kernel, ROLE_K, run));
}

/* A slice has a piece for each gate. For MMAs, two gates instead make the two fragments of their slice. */
static void load_weights(Recurrence *r)
{
    Gen *g = r->e->g;
    int each = r->shape.pieces / r->shape.slices;
    r->pieces = NEW_ARRAY(&g->ctx->arena, Value, r->shape.pieces);
    for (int piece = 0; piece < r->shape.pieces; piece++) {
        int slice = piece / each, number = piece % each;
        Value value = load_gate(r, slice, uses_mma(r) ? number / 2 * 2 : number);
        if (uses_mma(r))
            value = direct_fragment(g, value, load_gate(r, slice, number / 2 * 2 + 1), number % 2);
        if (shared_pieces_before(r, piece + 1) > shared_pieces_before(r, piece))
            shared_store(g, piece_place(r, piece), value);
        else
            r->pieces[piece] = value;
    }
}

/* Where a row's vector of that number lies in a buffer. */
static Value vector_address(const Recurrence *r, Value buffer, Value row, Value vector)
{
    Gen *g = r->e->g;
    return gen_mad(g, vector, r->shape.vector_pitch, gen_mad(g, row, VECTOR_BYTES, buffer));
}

/* The offset from a lane's vector of slice 0 to that of another slice and a later row. */
static int slice_offset(const Recurrence *r, int slice, int rows)
{
    return slice * QUAD * r->shape.vector_pitch + rows * VECTOR_BYTES;
}

/* Units past the last are 0, as their weights are. */
static Value sent_element(const Recurrence *r, int cell)
{
    Gen *g = r->e->g;
    Value state = gen_get(g, r->carried[cell].items[0]);
    return gen_select(g, r->points[cell].inside[ROLE_COLUMN], state, gen_zero(g, type_of(state)));
}

static void store_state(const Recurrence *r, Value buffer)
{
    Emitter *e = r->e;
    Gen *g = e->g;
    Value unit = gen_mad(g, r->warp, RECURRENCE_WARP_UNITS, emit_word(e, r->unit));
    Value byte = gen_opi(g, OP_MUL, unit, r->element_bytes), vector = gen_opi(g, OP_UDIV, byte, VECTOR_BYTES);
    Value start = gen_add(g, buffer, gen_opi(g, OP_UREM, byte, VECTOR_BYTES));
    for (int cell = 0; cell < r->cells; cell++) {
        Value address = vector_address(r, start, emit_word(e, r->cell_rows[cell]), vector);
        gpu_shared_store(g, address, 0, sent_element(r, cell));
    }
}

/* The warp puts its elements together into vectors, and each lane sends one to some of the blocks. */
static void send_state(const Recurrence *r, Value buffer, Value barrier)
{
    Emitter *e = r->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    int in_row = RECURRENCE_WARP_UNITS * r->element_bytes / VECTOR_BYTES, vectors = r->shape.rows * in_row;
    for (int cell = 0; cell < r->cells; cell++) {
        Expr element = expr_add(ctx, expr_scale(ctx, r->cell_rows[cell], RECURRENCE_WARP_UNITS), r->unit);
        Value address = gen_mad(g, emit_word(e, element), r->element_bytes, r->staging);
        gpu_shared_store(g, address, 0, sent_element(r, cell));
    }
    gpu_warp_sync(g);
    Value rank = gpu_lane(g), row = divmod_by(g, &rank, r->shape.rows), part = divmod_by(g, &rank, in_row);
    Value own = gen_mad(g, gen_mad(g, row, in_row, part), VECTOR_BYTES, r->staging);
    Value words = gpu_shared_load(g, (VectorType){ELEMENT_I32, VECTOR_WORDS}, own, 0);
    Value address = vector_address(r, buffer, row, gen_mad(g, r->warp, in_row, part));
    for (int first = 0; first < r->shape.cluster; first += warp_size(g) / vectors) {
        Value target = gen_opi(g, OP_ADD, rank, first);
        GEN_IF (g, gen_opi(g, OP_LT, target, r->shape.cluster))
            mailbox_send(g, (Mailbox){barrier}, (SharedPlace){address, 0, target}, words);
    }
}

static void expect_state(const Recurrence *r, Value barrier)
{
    gpu_do(r->e->g, GPU_MBARRIER_EXPECT, VALUES(barrier, gen_int(r->e->g, r->shape.state_bytes)));
}

static void await_state(const Recurrence *r, Value barrier, Value step)
{
    Emitter *e = r->e;
    Gen *g = e->g;
    if (r->shape.cluster == 1) {
        gpu_sync(e);
        return;
    }
    Value parity = gen_cast(g, gen_opi(g, OP_AND, gen_opi(g, OP_USHR, step, 1), 1), ELEMENT_I32);
    gpu_do(g, GPU_MBARRIER_WAIT_FOR_CLUSTER, VALUES(barrier, parity));
    GEN_IF (g, gen_is_zero(g, gpu_thread(g)))
        expect_state(r, barrier);
}

/* Fills products[cell * gates + gate]. */
static void multiply_by_mma(const Recurrence *r, Value buffer, Value *products)
{
    Gen *g = r->e->g;
    int each = r->shape.pieces / r->shape.slices;
    Value *acc = NEW_ARRAY(&g->ctx->arena, Value, each); /* by pair of gates, and chain */
    for (int i = 0; i < each; i++)
        acc[i] = gen_zero(g, (VectorType){ELEMENT_F32, VECTOR_WORDS});
    Value row = emit_word(r->e, r->unit), own = vector_address(r, buffer, row, emit_word(r->e, r->quad_lane));
    for (int slice = 0; slice < r->shape.slices; slice++) {
        Value state =
            gpu_shared_load(g, (VectorType){ELEMENT_I32, VECTOR_WORDS}, own, slice_offset(r, slice, 0));
        for (int i = 0; i < each; i++) {
            Value a = get_piece(r, slice * each + i);
            acc[i] = device_ops(g)->mma(g, r->weights->dtype, a, gen_elements(g, state, i % CHAINS * 2, 2),
                                        acc[i]);
        }
    }
    for (int i = 0; i < r->cells * r->gates; i++) {
        int gate = i % r->gates, element = gate % 2 * 2 + i / r->gates;
        const Value *chains = acc + gate / 2 * CHAINS;
        Value first = gen_element(g, chains[0], element);
        products[i] = gen_add(g, first, gen_element(g, chains[1], element));
    }
}

/* Of two values, the lanes without `bit` get the total of the first, and their partners that of the second.
 */
static Value add_crosswise(Gen *g, Value first, Value second, int bit)
{
    Value keeps_first = gen_is_zero(g, gen_opi(g, OP_AND, gpu_lane(g), bit));
    Value given = gpu_shuffle_xor(g, gen_select(g, keeps_first, second, first), bit);
    return gen_add(g, gen_select(g, keeps_first, first, second), given);
}

static void multiply_by_fma(const Recurrence *r, Value buffer, Value *products)
{
    Gen *g = r->e->g;
    int rows = r->shape.rows;
    Value *acc = NEW_ARRAY(&g->ctx->arena, Value, r->gates * rows); /* by gate and row */
    Value *state = NEW_ARRAY(&g->ctx->arena, Value, rows);
    for (int i = 0; i < r->gates * rows; i++)
        acc[i] = gen_f32(g, 0);
    Value own = vector_address(r, buffer, gen_int(g, 0), emit_word(r->e, r->quad_lane));
    for (int slice = 0; slice < r->shape.slices; slice++) {
        for (int row = 0; row < rows; row++)
            state[row] =
                gpu_shared_load(g, (VectorType){ELEMENT_F32, VECTOR_WORDS}, own, slice_offset(r, slice, row));
        for (int gate = 0; gate < r->gates; gate++) {
            Value weights = gen_bitcast(g, get_piece(r, slice * r->gates + gate), ELEMENT_F32);
            for (int i = 0; i < VECTOR_WORDS * rows; i++) {
                Value weight = gen_element(g, weights, i / rows), *total = &acc[gate * rows + i % rows];
                *total = gen_fma(g, weight, gen_element(g, state[i % rows], i / rows), *total);
            }
        }
    }
    for (int i = 0; i < r->gates; i++) {
        const Value *parts = acc + i * rows;
        Value low = add_crosswise(g, parts[0], parts[1], 1), high = add_crosswise(g, parts[2], parts[3], 1);
        products[i] = add_crosswise(g, low, high, 2);
    }
}

static Point cell_at(const Recurrence *r, int cell, Expr step)
{
    return point_at(r->points[cell], ROLE_BATCH, step, NULL);
}

/* Loads the first states, what the inputs have for all steps alike, and their loads for step 0. */
static void begin_cells(Recurrence *r)
{
    Emitter *e = r->e;
    ScalarWalk walk = {.ctx = e->ctx};
    for (int i = 0; i < r->inputs; i++)
        walk_scalar(&walk, r->scan->operands[i]);
    VEC_EACH (s, walk.found)
        if ((*s)->kind == SCALAR_LOAD && (*s)->roles & ROLE_BIT(ROLE_BATCH) && !(*s)->index->has_value &&
            !(*s)->mask->has_value)
            VEC_PUSH(&e->ctx->arena, r->early_loads, (EarlyLoad){.load = *s});
    for (int cell = 0; cell < r->cells; cell++) {
        const Point *point = &r->points[cell];
        VEC_EACH (early, r->early_loads)
            early->values[cell] = gen_variable(e->g, "early", emit_scalar(e, point, early->load));
        for (int i = 0; i < r->inputs; i++)
            emit_invariants(e, point, r->scan->operands[i], ROLE_BIT(ROLE_ROW) | ROLE_BIT(ROLE_COLUMN));
        Tuple first = tuple_new(e, r->states);
        for (int i = 0; i < r->states; i++)
            first.items[i] = emit_scalar(e, point, r->scan->operands[r->inputs + i]);
        r->carried[cell] = tuple_variable(e, first);
    }
}

/* Takes the loads that the step before has started, and starts those of the next. The last step repeats its
 * own. */
static void advance_loads(const Recurrence *r, Expr step)
{
    Emitter *e = r->e;
    Context *ctx = e->ctx;
    Expr steps = e->kernel->extents[ROLE_BATCH];
    Value later = emit_index(e, expr_min(ctx, expr_offset(ctx, step, 1), expr_offset(ctx, steps, -1)));
    Expr next = emit_leaf(e, later, steps);
    for (int cell = 0; cell < r->cells; cell++) {
        Point now = cell_at(r, cell, step), then = cell_at(r, cell, next);
        VEC_EACH (early, r->early_loads) {
            emit_define(e, &now, early->load, gen_get(e->g, early->values[cell]));
            gen_set(e->g, early->values[cell], emit_scalar(e, &then, early->load));
        }
    }
}

static void run_step(const Recurrence *r, Value number)
{
    Emitter *e = r->e;
    Gen *g = e->g;
    Expr step = emit_leaf(e, number, e->kernel->extents[ROLE_BATCH]);
    Value side = gen_cast(g, gen_opi(g, OP_AND, number, 1), ELEMENT_I32);
    Value buffer = gen_mad(g, side, r->shape.buffer_bytes, r->buffers),
          barrier = gen_mad(g, side, MBARRIER_BYTES, r->barriers);
    if (r->shape.cluster == 1)
        store_state(r, buffer);
    else
        send_state(r, buffer, barrier);
    advance_loads(r, step);
    await_state(r, barrier, number);
    Value *products = NEW_ARRAY(&e->ctx->arena, Value, r->cells * r->gates);
    (uses_mma(r) ? multiply_by_mma : multiply_by_fma)(r, buffer, products);
    Point points[RECURRENCE_MOST_CELLS];
    for (int cell = 0; cell < r->cells; cell++) {
        points[cell] = cell_at(r, cell, step);
        Tuple arguments = tuple_new(e, r->inputs + r->states + r->gates),
              old = tuple_get(e, r->carried[cell]);
        for (int i = 0; i < arguments.count; i++)
            arguments.items[i] = i < r->inputs ? emit_scalar(e, &points[cell], r->scan->operands[i])
                                 : i < r->inputs + r->states
                                     ? old.items[i - r->inputs]
                                     : products[cell * r->gates + i - r->inputs - r->states];
        Tuple states = scan_call(e, arguments);
        tuple_set(e, r->carried[cell], states);
        scan_define(e, &points[cell], states);
    }
    emit_stores(e, points, r->cells, STORES_BY_POINT);
}

static void place_cells(Recurrence *r, Expr clusters)
{
    Emitter *e = r->e;
    Context *ctx = e->ctx;
    Gen *g = e->g;
    Value cluster = gpu_block(g), rank = divmod_by(g, &cluster, r->shape.cluster);
    r->warp = gen_mad(g, rank, r->shape.warps, gpu_uniform_warp(g));
    Expr lane = emit_leaf(e, gpu_lane(g), expr_int(ctx, warp_size(g)));
    r->unit = expr_div(ctx, lane, expr_int(ctx, QUAD));
    r->quad_lane = expr_mod(ctx, lane, expr_int(ctx, QUAD));
    Expr warp = emit_leaf(e, r->warp, expr_int(ctx, (int64_t)r->shape.cluster * r->shape.warps));
    Point column = tile_point(e, point_origin(e), ROLE_COLUMN,
                              expr_add(ctx, expr_scale(ctx, warp, RECURRENCE_WARP_UNITS), r->unit), 1);
    Expr first_row = expr_scale(ctx, emit_leaf(e, cluster, clusters), r->shape.rows);
    for (int cell = 0; cell < r->cells; cell++) {
        r->cell_rows[cell] = expr_offset(ctx, expr_scale(ctx, r->quad_lane, r->cells), cell);
        r->points[cell] = tile_point(e, column, ROLE_ROW, expr_add(ctx, first_row, r->cell_rows[cell]), 1);
    }
}

static void allocate(Recurrence *r)
{
    Emitter *e = r->e;
    Gen *g = e->g;
    int staged = r->shape.rows * RECURRENCE_WARP_UNITS * r->element_bytes;
    Value pieces = gpu_shared(e, r->shape.shared_pieces * e->launch->threads * VECTOR_BYTES, VECTOR_BYTES);
    r->shared_pieces = gen_mad(g, gpu_thread(g), VECTOR_BYTES, pieces);
    r->buffers = gpu_shared(e, 2 * r->shape.buffer_bytes, VECTOR_BYTES);
    Value staging = gpu_shared(e, r->shape.warps * staged, VECTOR_BYTES);
    r->staging = gen_mad(g, gpu_uniform_warp(g), staged, staging);
    r->barriers = gpu_shared(e, 2 * MBARRIER_BYTES, MBARRIER_BYTES);
    if (r->shape.cluster == 1)
        return;
    GEN_IF (g, gen_opi(g, OP_LT, gpu_thread(g), 2)) {
        Value barrier = gen_mad(g, gpu_thread(g), MBARRIER_BYTES, r->barriers);
        gpu_do(g, GPU_MBARRIER_INIT, VALUES(barrier, gen_int(g, 1)));
        expect_state(r, barrier);
    }
    mbarrier_publish(e);
}

static Recurrence describe(const Lowering *lowering)
{
    const Kernel *kernel = lowering->kernel;
    Recurrence r = {.scan = scan_of(lowering->ctx, kernel),
                    .gates = (int)kernel->extents[ROLE_KEY]->constant};
    r.weights = r.scan->operands[r.scan->count - 1];
    r.element_bytes = dtype_bytes(r.weights->dtype);
    r.states = r.scan->combine->outputs.count;
    r.inputs = r.scan->count - r.states - 1;
    RecurrenceProblem problem = {r.weights->dtype, kernel->extents[ROLE_K]->constant, r.gates};
    bool fits = recurrence_shape(&lowering->target, problem, &r.shape);
    ASSERT(fits);
    r.cells = r.shape.rows / QUAD;
    return r;
}

void gpu_recurrence(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Kernel *kernel = lowering->kernel;
    Recurrence r = describe(lowering);
    Emitter *e = r.e = launch_begin(lowering, r.shape.warps * lowering->target.warp_size);
    Gen *g = e->g;
    e->launch->cluster = r.shape.cluster;
    e->launch->resident_blocks = 1;
    launch_describe(e, "%s recurrence, %d-row tiles", uses_mma(&r) ? "mma.sync" : "FMA", r.shape.rows);
    Expr clusters = tile_count(ctx, kernel, ROLE_ROW, r.shape.rows);
    allocate(&r);
    place_cells(&r, clusters);
    bool has_constant_weights = reads_only_constants(ctx, kernel, r.weights);
    if (!has_constant_weights)
        gpu_grid_dependency_wait(e);
    load_weights(&r);
    if (has_constant_weights)
        gpu_grid_dependency_wait(e);
    begin_cells(&r);
    Value steps = emit_index(e, kernel->extents[ROLE_BATCH]);
    ElementType counter = type_of(steps).element;
    GEN_FOR (g, step, gen_integer(g, counter, 0), steps, gen_integer(g, counter, 1))
        run_step(&r, step);
    launch_end(e, expr_scale(ctx, clusters, r.shape.cluster));
}
