/* Scalars: how a kernel computes one element, as a function of the variables of its domain.
 *
 * They are interned, and name buffers by their position among the kernel's arguments, so two kernels that do
 * the same to different buffers are made of the same scalars. */
#ifndef TG_IR_PLAN_SCALAR_H
#define TG_IR_PLAN_SCALAR_H

#include "ir/graph/graph.h"
#include "ir/graph/number.h"

/* The variables of a kernel, each the slot of an EXPR_VAR. */
typedef enum {
    ROLE_BATCH,
    ROLE_ROW,
    ROLE_COLUMN,
    ROLE_K,   /* what a matmul sums over */
    ROLE_KEY, /* what attention's softmax runs over */
    ROLE_COUNT
} Role;

#define ROLE_BIT(role) ((uint64_t)1 << (role))

typedef enum {
    SCALAR_CONSTANT,
    SCALAR_INDEX, /* `index`, as an i64 or a bool */
    SCALAR_LOAD,  /* element `index` of argument `number`; anything at all where `mask` is 0 */
    SCALAR_APPLY, /* the pointwise primitive `prim` */
    /* Each gives its operand if that is valid, else a harmless value, and then raises check `number` where
     * `mask` is 1. An index is valid in [0, index); with `flag`, a negative one counts from the end. */
    SCALAR_CHECK_INDEX,
    SCALAR_CHECK_DIVISOR,
    SCALAR_CHECK_TRUE,
    /* The operand combined by `prim` over all keys, which in a matmul number the partials of a row. Any
     * thread can compute it alone, and a skeleton may define it sooner. */
    SCALAR_ROW_TOTAL,
    /* The remaining kinds are roots. A root depends on its operands at many points, and the kernel's skeleton
     * computes it. */
    SCALAR_REDUCE, /* the operand combined by `prim` over all columns, or in a matmul over `number` of them */
    /* Result `number` of `combine` over the operands of the columns up to this one. In a recurrence it is
     * that state of prim.recur, whose cell and operands it has. */
    SCALAR_SCAN,
    SCALAR_SORT, /* the column whose operand sorts into this one; descending with `flag` */
    /* The sum over k of a(batch, row, k) * b(batch, k, column). `number` is a MatmulUse. A ranged one has
     * two more operands, which depend on the batch alone: the first k, and the end. With `flag` it promotes:
     * each k-tile is summed by itself, and then added in f32. A scaled one first multiplies that sum by two
     * more operands, of (row, k) and of (k, column), which are the same all over a k-tile. */
    SCALAR_MATMUL,
    /* The sum over key of softmax(score(batch, row, key)) * v(batch, key, column). The score holds a matmul
     * whose columns are the keys, unless a mask is known to replace it everywhere. With `flag`, a row whose
     * scores are all -inf gives 0. A third operand is the bool of each score that dropout spares. */
    SCALAR_ATTENTION,
    SCALAR_STATISTIC, /* result `number`, 1 or 2, that prim.attend keeps for a row of its operand, an
                         attention */
    SCALAR_B2B_MATMUL /* like attention without the softmax: the weights hold up to two matmuls */
} ScalarKind;

typedef const struct ScalarNode *Scalar;

struct ScalarNode {
    ScalarKind kind;
    DType dtype;
    Prim prim;
    int number;
    bool flag;
    Number value;
    Expr index, mask; /* the payload of an EXPR_VALUE in them is an i64 Scalar */
    const Graph *combine;
    const Scalar *operands;
    int count;
    uint64_t roles; /* those that it depends on; given to scalar_intern where the skeleton computes it */
    uint64_t hash;
};

typedef VEC(Scalar) ScalarList;

static inline bool scalar_is_root(Scalar s)
{
    return s->kind >= SCALAR_REDUCE;
}

static inline bool matmul_is_ranged(Scalar s)
{
    return s->kind == SCALAR_MATMUL && s->count > 2 && s->operands[2]->dtype != DTYPE_F32;
}

static inline bool matmul_is_scaled(Scalar s)
{
    return s->kind == SCALAR_MATMUL && s->count > 2 && s->operands[2]->dtype == DTYPE_F32;
}

/* Whether all batches of a ranged matmul have the same operands. Estimates then take their ranges as
 * disjoint. */
static inline bool matmul_batches_divide_k(Scalar s)
{
    return matmul_is_ranged(s) && !((s->operands[0]->roles | s->operands[1]->roles) & ROLE_BIT(ROLE_BATCH));
}

Scalar scalar_intern(Context *ctx, struct ScalarNode node);
Scalar scalar_constant(Context *ctx, DType dtype, Number value);
Scalar scalar_index(Context *ctx, DType dtype, Expr index);

/* Integer arithmetic on indices gives an index. */
Scalar scalar_apply(Context *ctx, Prim prim, DType dtype, const Scalar *operands, int count);

/* NULL unless `s` is an index or a small integer constant. */
Expr scalar_as_index(Context *ctx, Scalar s);

/* `s`, which is known to lie in [0, extent), for use inside an index. */
Expr scalar_value(Context *ctx, Scalar s, Expr extent);

/* The scalars that some others are made of, each once and after its own parts. */
typedef struct {
    Context *ctx;
    bool stops_at_roots; /* leaves out what only roots and row totals use */
    ScalarList found;
    Map seen;
} ScalarWalk;

void walk_scalar(ScalarWalk *walk, Scalar s);
void walk_index(ScalarWalk *walk, Expr index);
ScalarList scalar_parts(Context *ctx, Scalar s, bool stops_at_roots);

#endif
