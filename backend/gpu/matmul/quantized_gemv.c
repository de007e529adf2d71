/* The GEMV of one row and quantized weights. As a reduction it has the outputs for its rows, and may begin
 * with reductions of the input, such as a norm.
 *
 *   start to load the first spans of weights, while earlier kernels still run
 *   compute the input into shared memory
 *   each warp, for each span of its split of K:           # a multistage pipeline of its own
 *       acc += dequantize(its weight tiles) * input, by mma.sync
 *   add up the splits, and store
 *
 * The input is B. Of its eight columns, only one for each plane counts. Runs of outputs may have inputs and
 * matrices of their own, as the chosen experts do. A block's outputs then lie in one run. */
#include "backend/gpu/gpu.h"
#include "backend/gpu/reduce/team.h"
#include "backend/gpu/tile/dequantize.h"
#include "backend/gpu/tile/pipeline.h"
#include "backend/gpu/tile/scheduler.h"
#include "backend/gpu/tile/split_k.h"
#include "backend/gpu/vectors.h"

enum {
    MAX_SUMS = 4,
    MOST_WARPS = 16,
    MOST_ROWS = MOST_WARPS * WEIGHT_TILE_ROWS, /* of a block */
    MANY_WEIGHTS = 48 << 10,                   /* for a block */
    MOST_EXCLUSIVE_BYTES = 160 << 10
};

enum { HALF_BYTES = 2, PAIR_BYTES = 2 * HALF_BYTES, WIDTH = VECTOR_BYTES / HALF_BYTES };

/* The input, as each block computes it into its shared memory. A plane is padded with zeros to whole spans.
 * Of each 32 inputs, a lane's four pairs make one 16-byte vector. */
typedef struct {
    ScalarList norms; /* the reductions that it depends on, each after those that it needs */
    const QuantizedWeights *weights;
    int inputs; /* one after another, one for each of so many of those weights */
    Emitter *e;
    Value address;
    /* The rest is this thread's part. */
    Point *points;
    Value *starts;
    int count, width;
} SharedVector;

static int padded_length(const QuantizedWeights *weights)
{
    return weights->spans * span_inputs(weights->bits);
}

static int vector_plane_bytes(const QuantizedWeights *weights)
{
    return padded_length(weights) * HALF_BYTES;
}

static int vector_bytes(const QuantizedWeights *weights)
{
    return weights->planes * vector_plane_bytes(weights);
}

/* Fills in all but the first three fields. */
static void vector_place(SharedVector *vector, Emitter *e, Point origin)
{
    const QuantizedWeights *weights = vector->weights;
    int threads = e->launch->threads,
        width = power_of_2_within(ceil_div(padded_length(weights), threads), 2, WIDTH);
    int round = threads * width, count = (int)ceil_div(padded_length(weights), round);
    *vector = (SharedVector){vector->norms, weights, vector->inputs, e, .count = count, .width = width};
    vector->address = gpu_shared(e, vector->inputs * vector_bytes(weights), VECTOR_BYTES);
    vector->points = NEW_ARRAY(&e->ctx->arena, Point, count);
    vector->starts = NEW_ARRAY(&e->ctx->arena, Value, count);
    Value own = gen_opi(e->g, OP_MUL, gpu_thread(e->g), width);
    for (int i = 0; i < count; i++) {
        vector->starts[i] = gen_opi(e->g, OP_ADD, own, i * round);
        vector->points[i] =
            point_in_tile(e, origin, ROLE_COLUMN, (Positions){vector->starts[i], 0, width, count * round});
    }
}

static void vector_start_loads(const SharedVector *vector, bool only_constants)
{
    VEC_EACH (norm, vector->norms)
        emit_loads(vector->e, vector->points, vector->count, (*norm)->operands[0], only_constants);
    for (int input = 0; input < vector->inputs; input++)
        emit_loads(vector->e, vector->points, vector->count, vector->weights[input].input, only_constants);
}

static void compute_norm(const SharedVector *vector, Scalar norm)
{
    Emitter *e = vector->e;
    Gen *g = e->g;
    Value identity = emit_number(g, norm->dtype, number_identity(norm->prim, norm->dtype));
    TeamValue partial = {norm->prim, norm->dtype, identity};
    for (const Point *point = vector->points; point < vector->points + vector->count; point++) {
        Value terms = gen_splat(g, emit_scalar(e, point, norm->operands[0]), point->width);
        Value term = gen_select(g, point->inside[ROLE_COLUMN],
                                emit_fold_vector(g, norm->prim, norm->dtype, terms), identity);
        partial.value = emit_combine(g, norm->prim, norm->dtype, partial.value, term);
    }
    Team team = team_begin(e, e->launch->threads, 1, 1);
    team_reduce(e, &team, &partial, 1);
    emit_define(e, vector->points, norm, partial.value);
}

static void store_part(const SharedVector *vector, int input, const Point *point, Value start)
{
    Gen *g = vector->e->g;
    const QuantizedWeights *weights = &vector->weights[input];
    Value values = gen_splat(g, emit_scalar(vector->e, point, weights->input), vector->width),
          planes[MAX_PLANES];
    split_planes(g, gen_select(g, point->inside[ROLE_COLUMN], values, gen_zero(g, type_of(values))),
                 weights->planes, planes);
    Value rest = gen_opi(g, OP_UDIV, start, 2);
    Value address = gen_mad(g, divmod_by(g, &rest, SPAN_LANES), VECTOR_BYTES, vector->address);
    address = gen_mad(g, divmod_by(g, &rest, SPAN_WORDS), PAIR_BYTES, address);
    address = gen_opi(g, OP_ADD, gen_mad(g, rest, SPAN_BYTES, address), input * vector_bytes(weights));
    GEN_IF (g, gen_opi(g, OP_LT, start, padded_length(weights)))
        for (int plane = 0; plane < weights->planes; plane++)
            for (int pair = 0; pair < vector->width / 2; pair++)
                gpu_shared_store(g, address, plane * vector_plane_bytes(weights) + pair * VECTOR_BYTES,
                                 gen_elements(g, planes[plane], 2 * pair, 2));
}

/* Every thread calls it, and can then read the whole vector. It also defines the norms. */
static void vector_compute(const SharedVector *vector)
{
    VEC_EACH (norm, vector->norms)
        compute_norm(vector, *norm);
    for (int input = 0; input < vector->inputs; input++)
        for (int i = 0; i < vector->count; i++)
            store_part(vector, input, &vector->points[i], vector->starts[i]);
    gpu_sync(vector->e);
}

typedef struct {
    Emitter *e;
    Scalar sums[MAX_SUMS];
    QuantizedWeights weights[MAX_SUMS];
    int count;
    int run;             /* outputs that share their inputs; at most MOST_ROWS */
    bool is_chosen;      /* data choose some matrix */
    SharedVector vector; /* it has an input for each matrix, unless they all share one */
    /* A warp has a tile of outputs. It is a weight tile of each matrix, or half a weight tile if several
     * share their vector. */
    int tile_rows, weight_tile_count;
    int tiles, splits; /* of a block: it has a warp for each of both */
    int share;         /* of the spans, for each split */
    bool is_exclusive;
    WeightTile weight_tiles[MAX_SUMS];
    Value tile, split, first_span, span_count; /* of this warp */
    Pipeline pipeline;
    Point origin;
} Gemv;

static bool add_sum(Context *ctx, const Kernel *kernel, Gemv *v, Scalar sum)
{
    Scalar term = sum->operands[0];
    if (v->count == MAX_SUMS || sum->prim != PRIM_ADD || term->kind != SCALAR_APPLY || term->prim != PRIM_MUL)
        return false;
    QuantizedWeights *weights = &v->weights[v->count];
    v->sums[v->count++] = sum;
    while (v->run > 1 && !scalar_is_same_over(term->operands[0], kernel_var(ctx, kernel, ROLE_ROW), v->run))
        v->run /= 2;
    return v->run >= WEIGHT_TILE_ROWS &&
           quantized_match(ctx, kernel, term->operands[0], term->operands[1], ROLE_COLUMN, weights) &&
           quantized_alike(weights, v->weights) && !weights->is_rounded;
}

static bool describe(Context *ctx, const Kernel *kernel, Gemv *v)
{
    VEC_EACH (store, kernel->stores)
        if (!store->is_by_row)
            return false;
    ScalarList reduces = kernel_find(ctx, kernel, SCALAR_REDUCE);
    v->run = MOST_ROWS;
    VEC_EACH (reduce, reduces) {
        if (!(*reduce)->roles)
            VEC_PUSH(&ctx->arena, v->vector.norms, *reduce);
        else if (!add_sum(ctx, kernel, v, *reduce))
            return false;
    }
    v->vector.weights = v->weights;
    v->vector.inputs = 1;
    for (int i = 0; i < v->count; i++) {
        v->vector.inputs = v->weights[i].input == v->weights->input ? v->vector.inputs : v->count;
        v->is_chosen |= quantized_is_chosen(&v->weights[i]);
    }
    return v->count && kernel->extents[ROLE_ROW]->max <= INT32_MAX &&
           v->vector.inputs * kernel->extents[ROLE_COLUMN]->max * dtype_bytes(v->weights->input->dtype) <=
               MAX_QUANTIZED_GEMV_BYTES;
}

static int stage_bytes(const Gemv *v)
{
    return v->weight_tile_count * weight_slot_bytes(v->weights);
}

/* About one block for each SM, with room beside it for a small kernel before or after. One with many
 * weights is exclusive: it shares its SM with no other of its launch. */
static void choose_shape(Gemv *v, const Lowering *lowering)
{
    const Expr *extents = lowering->kernel->extents;
    int sms = lowering->target.sm_count, inputs = span_inputs(v->weights->bits);
    v->tile_rows = v->count == v->vector.inputs ? WEIGHT_TILE_ROWS : SPAN_OUTPUTS;
    v->weight_tile_count = (int)ceil_div(v->count * v->tile_rows, WEIGHT_TILE_ROWS);
    int64_t tiles = ceil_div(extents[ROLE_ROW]->max, v->tile_rows);
    int warps = MOST_WARPS / power_of_2_within(v->weight_tile_count, 1, MAX_SUMS);
    v->tiles = power_of_2_within(ceil_div(3 * tiles, 4 * sms), 1,
                                 warps < v->run / v->tile_rows ? warps : v->run / v->tile_rows);
    v->splits = power_of_2_within(v->weights->spans, 1, warps / v->tiles);
    v->share = (int)ceil_div(v->weights->spans, v->splits);
    v->is_exclusive =
        lowering->target.has_pdl && lowering->target.block_shared_bytes >= MOST_EXCLUSIVE_BYTES &&
        ceil_div(tiles, v->tiles) <= sms &&
        v->tiles * v->weight_tile_count * WEIGHT_TILE_ROWS * v->weights->spans * inputs >= MANY_WEIGHTS;
    int room = (v->is_exclusive ? MOST_EXCLUSIVE_BYTES : QUANTIZED_SHARED_BYTES) -
               v->vector.inputs * vector_bytes(v->weights);
    int stages = room / (v->tiles * v->splits * stage_bytes(v));
    stages = stages < v->share ? stages : v->share;
    v->pipeline = (Pipeline){stages, stage_bytes(v), .in_flight = stages - 1, .is_warp_private = true};
}

static Point row_point(const Gemv *v, Value in_block)
{
    Expr rows = expr_int(v->e->ctx, v->tiles * v->tile_rows);
    return tile_point(v->e, v->origin, ROLE_ROW, emit_leaf(v->e, in_block, rows), 1);
}

static int sum_of_half(const Gemv *v, int half)
{
    int sum = half * SPAN_OUTPUTS / v->tile_rows;
    return sum < v->count ? sum : v->count - 1;
}

static Value row_of_half(const Gemv *v, int half)
{
    Gen *g = v->e->g;
    Value line = gen_opi(g, OP_UDIV, gpu_lane(g), SPAN_LANES);
    return gen_opi(g, OP_ADD, gen_mad(g, v->tile, v->tile_rows, line), half * SPAN_OUTPUTS % v->tile_rows);
}

static void place_warp(Gemv *v)
{
    Gen *g = v->e->g;
    int pipeline_bytes = v->pipeline.stages * stage_bytes(v);
    v->tile = gen_opi(g, OP_UDIV, gpu_thread(g), warp_size(g));
    v->pipeline.memory = gen_mad(g, v->tile, pipeline_bytes,
                                 gpu_shared(v->e, v->tiles * v->splits * pipeline_bytes, VECTOR_BYTES));
    v->split = divmod_by(g, &v->tile, v->splits);
    v->first_span = gen_opi(g, OP_MUL, v->split, v->share);
    v->span_count = gen_int(g, v->share);
    if (v->weights->spans % v->splits)
        v->span_count =
            gen_opi(g, OP_MIN, gen_sub(g, gen_int(g, v->weights->spans), v->first_span), v->share);
    for (int half = 0; half < 2 * v->weight_tile_count; half++) {
        v->weight_tiles[half / 2].weights[half % 2] = &v->weights[sum_of_half(v, half)];
        v->weight_tiles[half / 2].outputs[half % 2] = row_point(v, row_of_half(v, half));
    }
}

static void load_span(const Gemv *v, Value number, Value stage)
{
    Gen *g = v->e->g;
    GEN_IF (g, gen_op(g, OP_LT, number, v->span_count)) {
        Value span = gen_add(g, v->first_span, number);
        for (int i = 0; i < v->weight_tile_count; i++)
            weight_tile_load(v->e, &v->weight_tiles[i], span,
                             gen_opi(g, OP_ADD, stage, i * weight_slot_bytes(v->weights)));
    }
    pipeline_commit(g, &v->pipeline, number);
}

static void load_first_spans(const Gemv *v)
{
    Gen *g = v->e->g;
    for (int i = 0; i < v->weight_tile_count; i++)
        weight_tile_resolve(v->e, &v->weight_tiles[i]);
    GEN_FOR (g, number, gen_int(g, 0), gen_int(g, v->pipeline.stages), gen_int(g, 1))
        load_span(v, number, gen_mad(g, number, stage_bytes(v), v->pipeline.memory));
}

static void start_loads(const Gemv *v, const Point *output, bool only_constants)
{
    Emitter *e = v->e;
    vector_start_loads(&v->vector, only_constants);
    VEC_EACH (store, e->kernel->stores) {
        emit_loads(e, output, 1, store->value, only_constants);
        emit_loads(e, output, 1, scalar_index(e->ctx, DTYPE_I64, store->index), only_constants);
    }
}

/* Each plane is a column of the right operand. A group's sums are scaled as a whole. */
static void multiply_span(const Gemv *v, const PackedSpan *span, Value inputs, Variable total)
{
    Gen *g = v->e->g;
    const QuantizedWeights *weights = v->weights;
    int fragments = span_inputs(weights->bits) / FRAGMENT_K,
        group = weights->scales ? fragments / weights->groups : fragments;
    for (int first = 0; first < fragments; first += group) {
        Value before = gen_get(g, total), sums = weights->scales ? gen_zero(g, total.type) : before,
              words = NULL;
        for (int i = first; i < first + group; i++) {
            if (i % 2 == 0)
                words = gpu_shared_load(g, (VectorType){ELEMENT_I32, SPAN_WORDS}, inputs, i / 2 * SPAN_BYTES);
            Value left = dequantize_unscaled(g, span, i);
            sums = device_ops(g)->mma(g, weights->half, left, gen_elements(g, words, i % 2 * 2, 2), sums);
        }
        if (weights->scales) {
            Value upper = dequantize_scale(g, span, 0, first), lower = dequantize_scale(g, span, 1, first);
            sums = gen_fma(g, sums, gen_join(g, (Value[]){upper, upper, lower, lower}, VECTOR_WORDS), before);
        }
        gen_set(g, total, sums);
    }
}

/* Gives the accumulators for each weight tile. */
static void multiply(const Gemv *v, Variable *acc)
{
    Gen *g = v->e->g;
    for (int i = 0; i < v->weight_tile_count; i++)
        acc[i] = gen_variable(g, "sums", gen_zero(g, (VectorType){ELEMENT_F32, VECTOR_WORDS}));
    Value column = gpu_lane(g);
    Value inputs = gen_mad(g, divmod_by(g, &column, SPAN_LANES), VECTOR_BYTES, v->vector.address);
    inputs =
        gen_mad(g, gen_opi(g, OP_UREM, column, v->weights->planes), vector_plane_bytes(v->weights), inputs);
    bool refills = v->pipeline.stages < v->share;
    GEN_FOR (g, number, gen_int(g, 0), v->span_count, gen_int(g, 1)) {
        Value stage = refills ? pipeline_stage(g, &v->pipeline, number)
                              : gen_mad(g, number, stage_bytes(v), v->pipeline.memory);
        pipeline_wait(v->e, &v->pipeline, number);
        PackedSpan spans[MAX_SUMS];
        for (int i = 0; i < v->weight_tile_count; i++)
            spans[i] =
                weight_tile_read(g, v->weights, gen_opi(g, OP_ADD, stage, i * weight_slot_bytes(v->weights)));
        if (refills) {
            gpu_warp_sync(g);
            load_span(v, gen_opi(g, OP_ADD, number, v->pipeline.stages), stage);
        } else {
            pipeline_commit(g, &v->pipeline, number);
        }
        Value start = gen_mad(g, gen_add(g, v->first_span, number),
                              vector_plane_bytes(v->weights) / v->weights->spans, inputs);
        for (int i = 0; i < v->weight_tile_count; i++)
            multiply_span(v, &spans[i],
                          gen_opi(g, OP_ADD, start, i % v->vector.inputs * vector_bytes(v->weights)), acc[i]);
    }
}

/* Adds up the planes of an output. The first of its lanes gets the sum. */
static Value sum_of_planes(const Gemv *v, Value fragment, int half)
{
    Gen *g = v->e->g;
    Value first = gen_element(g, fragment, 2 * half);
    if (v->weights->planes == 1)
        return first;
    Value third = gpu_shuffle_xor(g, first, 1);
    return gen_add(g, first, gen_add(g, gen_element(g, fragment, 2 * half + 1), third));
}

/* The warps' sums meet in shared memory, and a thread finishes each output. */
static void finish(const Gemv *v, const Variable *acc, const Point *output)
{
    Emitter *e = v->e;
    Gen *g = e->g;
    int rows = v->tiles * v->tile_rows, row_bytes = v->splits * WORD_BYTES;
    SplitK parts = {e, SPLIT_IN_BLOCK, v->splits, WORD_BYTES,
                    .shared = gpu_shared(e, v->count * rows * row_bytes, VECTOR_BYTES)};
    Value thread = gpu_thread(g);
    for (int half = 0; half < v->count * v->tile_rows / SPAN_OUTPUTS; half++) {
        Value sum = sum_of_planes(v, gen_get(g, acc[half / 2]), half % 2);
        SharedPlace place = {gen_opi(g, OP_MUL, row_of_half(v, half), row_bytes),
                             sum_of_half(v, half) * rows * row_bytes, NULL};
        GEN_IF (g, gen_is_zero(g, gen_opi(g, OP_UREM, thread, SPAN_LANES)))
            split_k_put(&parts, v->split, place, sum);
    }
    split_k_arrive(&parts, NULL, NULL);
    GEN_IF (g, gen_opi(g, OP_LT, thread, rows)) {
        for (int i = 0; i < v->count; i++) {
            SharedPlace place = {gen_opi(g, OP_MUL, thread, row_bytes), i * rows * row_bytes, NULL};
            emit_define(e, output, v->sums[i], split_k_sum(&parts, place, (VectorType){ELEMENT_F32, 1}));
        }
        emit_stores(e, output, 1, STORES_BY_ROW);
    }
}

bool gpu_quantized_gemv(Lowering *lowering)
{
    Gemv v = {0};
    if (!describe(lowering->ctx, lowering->kernel, &v))
        return false;
    choose_shape(&v, lowering);
    Emitter *e = v.e = launch_begin(lowering, v.tiles * v.splits * lowering->target.warp_size);
    Gen *g = e->g;
    int rows = v.tiles * v.tile_rows;
    e->launch->resident_blocks = 2;
    launch_describe(e, "mma.sync quantized GEMV");
    Scheduler scheduler = {e, {[ROLE_ROW] = rows}, ROLE_ROW, .other = ROLE_COLUMN};
    Expr blocks = scheduler_begin(&scheduler);
    v.origin = scheduler_origin(&scheduler, scheduler.first_job);
    place_warp(&v);
    vector_place(&v.vector, e, v.origin);
    Point output = row_point(&v, gpu_thread(g));
    output.inside[ROLE_ROW] = gen_both(g, output.inside[ROLE_ROW], gen_opi(g, OP_LT, gpu_thread(g), rows));
    start_loads(&v, &output, true);
    if (!v.is_chosen)
        load_first_spans(&v);
    gpu_grid_dependency_wait(e);
    if (v.is_chosen)
        load_first_spans(&v);
    start_loads(&v, &output, false);
    vector_compute(&v.vector);
    Variable acc[MAX_SUMS];
    multiply(&v, acc);
    finish(&v, acc, &output);
    if (v.is_exclusive)
        gpu_limit_occupancy(e, 1);
    launch_end(e, blocks);
    return true;
}
