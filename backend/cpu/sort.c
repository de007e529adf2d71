/* Stable sorts on the CPU. A block owns whole rows, and scratch memory for one row's keys and two copies of
 * its items. An item is 64 bits: a prefix of the key, and below that the column. All prefixes start at 0.
 *
 *     for each row:
 *         while there is a run of items with one prefix that is not in order yet:
 *             if it is short:  put each item at its rank, the number of items that go before it
 *             else:  prefix = the leading bits of (key - least key of the run);  LSD radix sort by prefix
 *         store the items' columns
 *
 * Keys of 32 bits fit a prefix, so the row is the only run. Wider keys leave runs only where they are close.
 */
#include "backend/cpu/cpu.h"
#include "backend/cpu/loops.h"
#include "backend/emit/roots.h"

enum {
    ITEM_BITS = 64,
    ITEM_BYTES = 8,
    SCRATCH_BYTES = 3 * ITEM_BYTES, /* for each column */
    LEAST_COLUMN_BITS = 32,
    LONGEST_RANKED = 128, /* ranks take quadratic time, but in vectors; a multiple of every width */
    MOST_DIGIT_BITS = 11,
    ITEMS_AHEAD = 8,       /* a cache line */
    SPARE_PREFIX_BITS = 6, /* where keys don't fit, so that few evenly spread ones share a prefix */
    BLOCKS_PER_THREAD = 2
};

typedef struct {
    Gen *g;
    ElementType key_type;
    int width;               /* of a vector of keys */
    Value keys, spare;       /* by column; as long as the items */
    Value column_bits, mask; /* of an item's column */
} Sorter;

typedef struct {
    Value items, count;
} Run;

static Value number(Gen *g, int64_t value)
{
    return gen_integer(g, ELEMENT_I64, value);
}

static Value load(Gen *g, ElementType element, Value array, Value index)
{
    int size = element_size(element);
    return gen_load(g, (VectorType){element, 1}, gen_address(g, array, index, size), size);
}

static void store(Gen *g, Value array, Value index, Value value)
{
    int size = element_size(type_of(value).element);
    gen_store(g, gen_address(g, array, index, size), value, size);
}

static Value bit_length(Gen *g, Value x)
{
    Value zeros = gen_intrinsic(g, "llvm.ctlz", VALUES(x, gen_integer(g, ELEMENT_I1, 0)));
    return gen_sub(g, number(g, ITEM_BITS), zeros);
}

static Value low_bits(Gen *g, Value count)
{
    return gen_opi(g, OP_SUB, gen_op(g, OP_SHL, number(g, 1), count), 1);
}

static Value ceil_div(Gen *g, Value a, Value b)
{
    return gen_op(g, OP_UDIV, gen_opi(g, OP_SUB, gen_add(g, a, b), 1), b);
}

static Value column_at(const Sorter *s, Value items, Value i)
{
    return gen_op(s->g, OP_AND, load(s->g, ELEMENT_I64, items, i), s->mask);
}

static void sort_by_rank(const Sorter *s, Run run)
{
    Gen *g = s->g;
    int size = element_size(s->key_type);
    VectorType vector = {s->key_type, s->width};
    Value keys = gen_stack(g, (int64_t)LONGEST_RANKED * size),
          ranks = gen_stack(g, (int64_t)LONGEST_RANKED * size);
    GEN_FOR (g, i, number(g, 0), run.count, number(g, 1)) {
        Value column = column_at(s, run.items, i);
        store(g, s->spare, i, column);
        store(g, keys, i, load(g, s->key_type, s->keys, column));
    }
    GEN_FOR (g, first, number(g, 0), run.count, number(g, s->width)) {
        Value own = gen_load(g, vector, gen_address(g, keys, first, size), size);
        Value start = gen_cast(g, first, s->key_type);
        Value places = gen_add(g, gen_iota(g, s->key_type, s->width), start);
        Variable rank = gen_variable(g, "rank", gen_zero(g, vector));
        GEN_FOR (g, j, number(g, 0), run.count, number(g, 1)) {
            Value other = load(g, s->key_type, keys, j);
            Value is_less = gen_op(g, OP_LT, other, own), is_equal = gen_op(g, OP_EQ, other, own);
            Value is_earlier = gen_op(g, OP_LT, gen_cast(g, j, s->key_type), places);
            Value goes_before = gen_op(g, OP_OR, is_less, gen_both(g, is_equal, is_earlier));
            Value one = gen_cast(g, goes_before, s->key_type);
            gen_set(g, rank, gen_add(g, gen_get(g, rank), one));
        }
        store(g, ranks, first, gen_get(g, rank));
    }
    GEN_FOR (g, i, number(g, 0), run.count, number(g, 1)) {
        Value rank = gen_cast(g, load(g, s->key_type, ranks, i), ELEMENT_I64);
        store(g, run.items, rank, load(g, ELEMENT_I64, s->spare, i));
    }
}

/* A counting sort of `from` into `to`, by the digit of that many bits that lies `shift` bits up. */
static void sort_by_digit(Gen *g, Run from, Value to, Value shift, Value bits)
{
    Value starts = gen_stack(g, ITEM_BYTES << MOST_DIGIT_BITS);
    Value mask = low_bits(g, bits), digits = gen_opi(g, OP_ADD, mask, 1);
    GEN_FOR (g, digit, number(g, 0), digits, number(g, 1))
        store(g, starts, digit, number(g, 0));
    GEN_FOR (g, i, number(g, 0), from.count, number(g, 1)) {
        Value digit = gen_op(g, OP_AND, gen_op(g, OP_USHR, load(g, ELEMENT_I64, from.items, i), shift), mask);
        store(g, starts, digit, gen_opi(g, OP_ADD, load(g, ELEMENT_I64, starts, digit), 1));
    }
    Variable total = gen_variable(g, "total", number(g, 0));
    GEN_FOR (g, digit, number(g, 0), digits, number(g, 1)) {
        Value before = gen_get(g, total);
        gen_set(g, total, gen_add(g, before, load(g, ELEMENT_I64, starts, digit)));
        store(g, starts, digit, before);
    }
    GEN_FOR (g, i, number(g, 0), from.count, number(g, 1)) {
        Value item = load(g, ELEMENT_I64, from.items, i);
        Value digit = gen_op(g, OP_AND, gen_op(g, OP_USHR, item, shift), mask);
        Value place = load(g, ELEMENT_I64, starts, digit);
        store(g, starts, digit, gen_opi(g, OP_ADD, place, 1));
        store(g, to, place, item);
        /* The processor follows far fewer streams than there are digits. */
        gen_prefetch(g, gen_address(g, to, gen_opi(g, OP_ADD, place, ITEMS_AHEAD), ITEM_BYTES));
    }
}

static Value key_of(const Sorter *s, Value column)
{
    return gen_cast(s->g, load(s->g, s->key_type, s->keys, column), ELEMENT_I64);
}

/* Gives the run's least key, and the number of bits in the distance from there to its largest. */
static Value key_span(const Sorter *s, Run run, Value *least)
{
    Gen *g = s->g;
    Variable low = gen_variable(g, "low", number(g, INT64_MAX)),
             high = gen_variable(g, "high", number(g, INT64_MIN));
    GEN_FOR (g, i, number(g, 0), run.count, number(g, 1)) {
        Value key = key_of(s, column_at(s, run.items, i));
        gen_set(g, low, gen_op(g, OP_MIN, gen_get(g, low), key));
        gen_set(g, high, gen_op(g, OP_MAX, gen_get(g, high), key));
    }
    *least = gen_get(g, low);
    return bit_length(g, gen_sub(g, gen_get(g, high), *least));
}

/* Tells whether the prefixes held all of the keys. If not, the first item's differs from the last one's. */
static Value sort_by_prefix(const Sorter *s, Run run)
{
    Gen *g = s->g;
    Value least, span = key_span(s, run, &least);
    Value room = gen_sub(g, number(g, ITEM_BITS), s->column_bits);
    Value enough = gen_op(g, OP_MIN, gen_opi(g, OP_ADD, bit_length(g, run.count), SPARE_PREFIX_BITS), room);
    Value bits = gen_select(g, gen_op(g, OP_LE, span, room), span, enough);
    Value dropped = gen_sub(g, span, bits);
    /* A digit has no more values than there are items. */
    Value widest = gen_opi(g, OP_MIN, gen_opi(g, OP_SUB, bit_length(g, run.count), 1), MOST_DIGIT_BITS);
    Value passes = ceil_div(g, bits, widest), digit_bits = ceil_div(g, bits, gen_opi(g, OP_MAX, passes, 1));
    /* The items start where the passes, which go to and fro, bring them home. */
    Value is_odd = gen_opi(g, OP_NE, gen_opi(g, OP_AND, passes, 1), 0);
    Value start = gen_select(g, is_odd, s->spare, run.items),
          other = gen_select(g, is_odd, run.items, s->spare);
    GEN_FOR (g, i, number(g, 0), run.count, number(g, 1)) {
        Value column = column_at(s, run.items, i);
        Value prefix = gen_op(g, OP_USHR, gen_sub(g, key_of(s, column), least), dropped);
        store(g, start, i, gen_op(g, OP_OR, gen_op(g, OP_SHL, prefix, s->column_bits), column));
    }
    GEN_FOR (g, pass, number(g, 0), passes, number(g, 1)) {
        Value goes_back = gen_opi(g, OP_NE, gen_opi(g, OP_AND, pass, 1), 0);
        Value from = gen_select(g, goes_back, other, start), to = gen_select(g, goes_back, start, other);
        Value shift = gen_add(g, gen_mul(g, pass, digit_bits), s->column_bits);
        sort_by_digit(g, (Run){from, run.count}, to, shift, digit_bits);
    }
    return gen_is_zero(g, dropped);
}

/* Whether item `i` is in the row and has the prefix of item `first`. */
static Value shares_prefix(const Sorter *s, Run row, Value first, Value i)
{
    Gen *g = s->g;
    Value is_inside = gen_op(g, OP_LT, i, row.count), head = load(g, ELEMENT_I64, row.items, first);
    Value item = load(g, ELEMENT_I64, row.items, gen_select(g, is_inside, i, first));
    return gen_both(g, is_inside, gen_op(g, OP_ULE, gen_op(g, OP_XOR, head, item), s->mask));
}

/* A new prefix may by chance be that of the next run. The two are then sorted as one, which is harmless. */
static void sort_runs(const Sorter *s, Run row)
{
    Gen *g = s->g;
    Variable done = gen_variable(g, "done", number(g, 0));
    GEN_WHILE (g, gen_op(g, OP_LT, gen_get(g, done), row.count)) {
        Value first = gen_get(g, done);
        Variable last = gen_variable(g, "end", gen_opi(g, OP_ADD, first, 1));
        GEN_WHILE (g, shares_prefix(s, row, first, gen_get(g, last)))
            gen_set(g, last, gen_opi(g, OP_ADD, gen_get(g, last), 1));
        Value end = gen_get(g, last), count = gen_sub(g, end, first);
        gen_set(g, done, end);
        GEN_IF (g, gen_opi(g, OP_GT, count, 1)) {
            Run run = {gen_address(g, row.items, first, ITEM_BYTES), count};
            GEN_IF (g, gen_opi(g, OP_LE, count, LONGEST_RANKED)) {
                sort_by_rank(s, run);
                gen_else(g);
                gen_set(g, done, gen_select(g, sort_by_prefix(s, run), end, first));
            }
        }
    }
}

static void store_keys(Emitter *e, const Sorter *s, Point row, Scalar sort)
{
    Gen *g = e->g;
    WALK (e, column, row, ROLE_COLUMN, range_whole(e, ROLE_COLUMN), s->width) {
        Value keys = gen_splat(g, sort_key(e, &column.point, sort), s->width);
        if (column.is_partial)
            gen_masked_store(g, gen_address(g, s->keys, column.position, element_size(s->key_type)), keys,
                             column.point.inside[ROLE_COLUMN]);
        else
            store(g, s->keys, column.position, keys);
    }
}

void cpu_sort(Lowering *lowering)
{
    Context *ctx = lowering->ctx;
    const Expr *extents = lowering->kernel->extents;
    Scalar sort = kernel_find(ctx, lowering->kernel, SCALAR_SORT).items[0];
    Expr shares = expr_scale(ctx, size_sm_count(ctx), BLOCKS_PER_THREAD);
    Expr share = expr_max(ctx, expr_ceil_div(ctx, extents[ROLE_ROW], shares), expr_int(ctx, 1));
    Expr block_bytes = expr_scale(ctx, extents[ROLE_COLUMN], SCRATCH_BYTES);

    Emitter *e = launch_begin(lowering, 1);
    Gen *g = e->g;
    Grid grid = grid_begin(e);
    Range rows = grid_cut(e, &grid, ROLE_ROW, share), columns = range_whole(e, ROLE_COLUMN);
    int scratch = lowering_scratch(lowering, expr_mul(ctx, grid.blocks, block_bytes));
    Value start = gen_mul(g, gen_host_block(g), columns.end);
    Run whole = {gen_address(g, launch_scratch(e, scratch, ELEMENT_I64).base, start, SCRATCH_BYTES),
                 columns.end};
    Sorter s = {.g = g, .key_type = sort_key_type(sort), .width = vector_width(lowering, ROLE_COLUMN, 1)};
    s.spare = gen_address(g, whole.items, whole.count, ITEM_BYTES);
    s.keys = gen_address(g, s.spare, whole.count, ITEM_BYTES);
    s.column_bits = gen_opi(g, OP_MAX, bit_length(g, whole.count), LEAST_COLUMN_BITS);
    s.mask = low_bits(g, s.column_bits);
    WALK (e, row, point_origin(e), ROLE_ROW, rows, 1) {
        store_keys(e, &s, row.point, sort);
        GEN_FOR (g, i, number(g, 0), whole.count, number(g, 1))
            store(g, whole.items, i, i);
        if (extents[ROLE_COLUMN]->max <= LONGEST_RANKED)
            sort_by_rank(&s, whole);
        else
            sort_runs(&s, whole);
        WALK (e, column, row.point, ROLE_COLUMN, columns, 1) {
            emit_define(e, &column.point, sort, column_at(&s, whole.items, column.position));
            emit_stores(e, &column.point, 1, STORES_BY_POINT);
        }
    }
    launch_end(e, grid.blocks);
}
