/* The primitives: the operators that everything else is defined by.
 *
 * They are strict. The operands of a pointwise primitive have one shape and one element type, axes are never
 * negative, and nothing is optional. A result in f16 or bf16 is computed in f32 and rounded once. Integers
 * wrap. An 8-bit float can only be converted and moved.
 *
 * A primitive takes complex elements only if it treats their two parts alike. The prelude writes the others
 * over the parts, and decomposing leaves no complex tensor behind. */
#ifndef TG_IR_GRAPH_PRIMITIVE_H
#define TG_IR_GRAPH_PRIMITIVE_H

#include <stdbool.h>

typedef enum {
    FAMILY_SOURCE,    /* no tensor operand */
    FAMILY_POINTWISE, /* an element from the elements at the same index */
    FAMILY_VIEW,      /* an element from one of its operand, at an index known at compile time */
    FAMILY_JOIN,      /* an element from one of several places */
    FAMILY_GATHER,
    FAMILY_SCATTER,
    FAMILY_REDUCE,
    FAMILY_SCAN,
    FAMILY_SORT,
    FAMILY_CONTRACT,
    FAMILY_MEASURE,    /* defines a dim */
    FAMILY_COLLECTIVE, /* between the ranks, which all take part */
    FAMILY_HANDWRITTEN,
    FAMILY_CONTROL /* runs functions, on contiguous arguments, as often as the data decide */
} Family;

/* The kinds of element that a primitive accepts. */
enum {
    ON_BOOL = 1,
    ON_INT = 2,
    ON_FLOAT = 4,
    ON_STORAGE = 8,
    ON_COMPLEX = 16,
    ON_BITS = ON_BOOL | ON_INT,
    ON_NUMBER = ON_INT | ON_FLOAT,
    ON_VALUE = ON_BOOL | ON_NUMBER,
    ON_SUMMAND = ON_NUMBER | ON_COMPLEX,
    ON_ANY = ON_VALUE | ON_STORAGE | ON_COMPLEX
};

enum { FP8_BLOCK = 128 };

/* X(tag, name, family, accepts, signature). The signature has a letter for each argument:
 *   t tensor   T list of tensors   n size   N list of sizes   a axis   A list of axes
 *   v number or bool   d element type   b bool   s string   g function   L any list */
#define PRIMITIVES(X)                                                                                        \
    /* scalar(value, dtype) has rank 0; iota(length) counts from 0 in i64. */                                \
    X(SCALAR, scalar, SOURCE, ON_ANY, "vd")                                                                  \
    X(IOTA, iota, SOURCE, ON_INT, "n")                                                                       \
    /* require(condition, message) asserts that a condition on dims is 1, and gives True. The frontend turns \
     * each into a Condition of the entry, or into a check where it may not run. */                          \
    X(REQUIRE, require, SOURCE, ON_BOOL, "ns")                                                               \
    /* check(x, message) is x, and fails the call if an element is false. It runs even if nothing uses it.   \
     */                                                                                                      \
    X(CHECK, check, POINTWISE, ON_BOOL, "ts")                                                                \
    /* convert saturates from float to i64 (NaN gives 0), and wraps from there. bitcast keeps the width. */  \
    X(CONVERT, convert, POINTWISE, ON_VALUE | ON_STORAGE, "td")                                              \
    X(BITCAST, bitcast, POINTWISE, ON_NUMBER | ON_STORAGE, "td")                                             \
    /* copy(x, strides) changes only the strides of the type, which decide where `view` fails.               \
     * layout(x, strides, sealed) also demands a buffer with those strides; only passes make it. No work on  \
     * a sealed weight is hoisted, so that it stays in that form. */                                         \
    X(COPY, copy, POINTWISE, ON_ANY, "tN")                                                                   \
    X(LAYOUT, layout, POINTWISE, ON_ANY, "tNb")                                                              \
    /* complex(real, imaginary) takes f32 or f64. */                                                         \
    X(COMPLEX, complex, POINTWISE, ON_FLOAT, "tt")                                                           \
    X(REAL, real, POINTWISE, ON_COMPLEX, "t")                                                                \
    X(IMAG, imag, POINTWISE, ON_COMPLEX, "t")                                                                \
    X(NEG, neg, POINTWISE, ON_SUMMAND, "t")                                                                  \
    X(ABS, abs, POINTWISE, ON_NUMBER, "t")                                                                   \
    X(BITWISE_NOT, bitwise_not, POINTWISE, ON_BITS, "t")                                                     \
    X(FLOOR, floor, POINTWISE, ON_FLOAT, "t")                                                                \
    X(CEIL, ceil, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(ROUND, round, POINTWISE, ON_FLOAT, "t") /* to even */                                                  \
    X(TRUNC, trunc, POINTWISE, ON_FLOAT, "t")                                                                \
    X(SQRT, sqrt, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(RSQRT, rsqrt, POINTWISE, ON_FLOAT, "t")                                                                \
    /* From exp to atan2, each is the C library's function of that name. */                                  \
    X(EXP, exp, POINTWISE, ON_FLOAT, "t")                                                                    \
    X(EXP2, exp2, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(EXPM1, expm1, POINTWISE, ON_FLOAT, "t")                                                                \
    X(LOG, log, POINTWISE, ON_FLOAT, "t")                                                                    \
    X(LOG2, log2, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(LOG10, log10, POINTWISE, ON_FLOAT, "t")                                                                \
    X(LOG1P, log1p, POINTWISE, ON_FLOAT, "t")                                                                \
    X(SIN, sin, POINTWISE, ON_FLOAT, "t")                                                                    \
    X(COS, cos, POINTWISE, ON_FLOAT, "t")                                                                    \
    X(TAN, tan, POINTWISE, ON_FLOAT, "t")                                                                    \
    X(ASIN, asin, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(ACOS, acos, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(ATAN, atan, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(SINH, sinh, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(COSH, cosh, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(TANH, tanh, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(ASINH, asinh, POINTWISE, ON_FLOAT, "t")                                                                \
    X(ACOSH, acosh, POINTWISE, ON_FLOAT, "t")                                                                \
    X(ATANH, atanh, POINTWISE, ON_FLOAT, "t")                                                                \
    X(ERF, erf, POINTWISE, ON_FLOAT, "t")                                                                    \
    X(ERFC, erfc, POINTWISE, ON_FLOAT, "t")                                                                  \
    X(POW, pow, POINTWISE, ON_FLOAT, "tt")                                                                   \
    X(ATAN2, atan2, POINTWISE, ON_FLOAT, "tt")                                                               \
    /* exp and div to within a few units of f32's last place; only passes make them. */                      \
    X(FAST_EXP, fast_exp, POINTWISE, ON_FLOAT, "t")                                                          \
    X(FAST_DIV, fast_div, POINTWISE, ON_FLOAT, "tt")                                                         \
    X(ADD, add, POINTWISE, ON_SUMMAND, "tt")                                                                 \
    X(SUB, sub, POINTWISE, ON_SUMMAND, "tt")                                                                 \
    X(MUL, mul, POINTWISE, ON_NUMBER, "tt")                                                                  \
    X(FMA, fma, POINTWISE, ON_FLOAT, "ttt") /* nothing else is ever contracted */                            \
    /* dequantize(codes, zeros, scales, format, group, scale_type, height, sums) is (codes - zeros) *        \
     * scales. The rest says how it may be stored and multiplied; see passes/weights/repack.h. */            \
    X(DEQUANTIZE, dequantize, POINTWISE, ON_FLOAT, "tttsndns")                                               \
    /* div and fmod truncate, floor_div and floor_mod round down. An integer divisor of 0 fails the call. */ \
    X(DIV, div, POINTWISE, ON_NUMBER, "tt")                                                                  \
    X(FMOD, fmod, POINTWISE, ON_NUMBER, "tt")                                                                \
    X(FLOOR_DIV, floor_div, POINTWISE, ON_INT, "tt")                                                         \
    X(FLOOR_MOD, floor_mod, POINTWISE, ON_INT, "tt")                                                         \
    /* They propagate NaN, and order -0 below +0. */                                                         \
    X(MAXIMUM, maximum, POINTWISE, ON_VALUE, "tt")                                                           \
    X(MINIMUM, minimum, POINTWISE, ON_VALUE, "tt")                                                           \
    X(BITWISE_AND, bitwise_and, POINTWISE, ON_BITS, "tt")                                                    \
    X(BITWISE_OR, bitwise_or, POINTWISE, ON_BITS, "tt")                                                      \
    X(BITWISE_XOR, bitwise_xor, POINTWISE, ON_BITS, "tt")                                                    \
    /* A count outside the width shifts everything out. A signed shift_right fills with the sign. */         \
    X(SHIFT_LEFT, shift_left, POINTWISE, ON_INT, "tt")                                                       \
    X(SHIFT_RIGHT, shift_right, POINTWISE, ON_INT, "tt")                                                     \
    X(EQ, eq, POINTWISE, ON_VALUE, "tt")                                                                     \
    X(NE, ne, POINTWISE, ON_VALUE, "tt")                                                                     \
    X(LT, lt, POINTWISE, ON_VALUE, "tt")                                                                     \
    X(LE, le, POINTWISE, ON_VALUE, "tt")                                                                     \
    X(WHERE, where, POINTWISE, ON_ANY, "ttt") /* the first operand is bool */                                \
    /* broadcast(x, shape) adds leading axes and stretches those of size 1.                                  \
     * slice(x, axis, start, length, step) must provably stay inside; the step is a constant of either sign. \
     */                                                                                                      \
    X(BROADCAST, broadcast, VIEW, ON_ANY, "tN")                                                              \
    X(RESHAPE, reshape, VIEW, ON_ANY, "tN")                                                                  \
    X(PERMUTE, permute, VIEW, ON_ANY, "tA")                                                                  \
    X(SLICE, slice, VIEW, ON_ANY, "tannn")                                                                   \
    /* barrier(x) is x, but work on it is never merged with the same work on x. */                           \
    X(BARRIER, barrier, VIEW, ON_ANY, "t")                                                                   \
    /* pad(x, before, after, value) has a size of 0 or more for each axis in `before` and `after`. */        \
    X(PAD, pad, JOIN, ON_ANY, "tNNv")                                                                        \
    X(CAT, cat, JOIN, ON_ANY, "Ta")                                                                          \
    /* gather(x, indices, wrap) is x[indices[0][i], indices[1][i], ...]: an i64 tensor for each axis of x,   \
     * all of the result's shape. With `wrap`, a negative index counts from the end. One out of range fails  \
     * the call. An index that is integer arithmetic on iotas and scalars costs nothing: it becomes an index \
     * expression. */                                                                                        \
    X(GATHER, gather, GATHER, ON_ANY, "tTb")                                                                 \
    /* scatter(x, indices, wrap, updates, combine) is x with each update put where gather would read it.     \
     * `combine` is "replace" (any one of several wins), "add", "mul", "maximum" or "minimum". */            \
    X(SCATTER, scatter, SCATTER, ON_ANY, "tTbts")                                                            \
    /* (x, axes): the axes ascend and are dropped. Narrow floats must be widened first. */                   \
    X(SUM, sum, REDUCE, ON_SUMMAND, "tA")                                                                    \
    X(PROD, prod, REDUCE, ON_NUMBER, "tA")                                                                   \
    X(AMAX, amax, REDUCE, ON_VALUE, "tA")                                                                    \
    X(AMIN, amin, REDUCE, ON_VALUE, "tA")                                                                    \
    /* scan(combine, xs, axis) is inclusive and gives a list like xs, whose tensors have one shape.          \
     * `combine` takes the earlier elements and then the later ones, each of rank 0, and holds only          \
     * pointwise primitives. */                                                                              \
    X(SCAN, scan, SCAN, ON_VALUE, "gTa")                                                                     \
    /* recur(cell, stacks, states, weights) runs a recurrent layer. The stacks are [steps, batch, units],    \
     * the states [batch, units], and the weights [gates, units, units]. At each step and element, the       \
     * pointwise `cell` gives the next states from the stacks, the states, and states[0] @ weights[gate].mT  \
     * in f32 for each gate. The results are the states after each step. Only passes make it. */             \
    X(RECUR, recur, SCAN, ON_ANY, "gTTt")                                                                    \
    /* argsort(x, axis, descending) is stable, gives i64, and counts NaN as the largest. */                  \
    X(ARGSORT, argsort, SORT, ON_VALUE, "tab")                                                               \
    /* [M, K] by [K, N], or with one batch axis on both. Narrow floats give f32. */                          \
    X(MATMUL, matmul, CONTRACT, ON_NUMBER, "tt")                                                             \
    /* grouped_matmul(a, b, ends) cuts an axis into groups, which end at the rising i64s. [M, K] by [G, K,   \
     * N] multiplies each group of rows by its own matrix, and gives zeros past the last end. [M, K] by [K,  \
     * N] gives [G, M, N], with a sum over each group of K. ranged_matmul(a, b, first, end) is a batched     \
     * matmul that sums from first[batch] to end[batch], and reads nothing else. Only passes make it. */     \
    X(GROUPED_MATMUL, grouped_matmul, CONTRACT, ON_FLOAT, "ttt")                                             \
    X(RANGED_MATMUL, ranged_matmul, CONTRACT, ON_FLOAT, "tttt")                                              \
    /* fp8_matmul(a, b, scales, promotes) is [M, K] by [K, N] on the fp8 tensor cores, whose sums keep 14    \
     * bits. With `promotes`, the sums of each FP8_BLOCK of K are added up in f32. `scales` is then empty,   \
     * or has the f32s [M, blocks] and [blocks, N] by which they are multiplied. Only passes make it. */     \
    X(FP8_MATMUL, fp8_matmul, CONTRACT, ON_STORAGE, "ttTb")                                                  \
    /* attend(scores, qk, v, zero_masked, keeps, spared) is the softmax of the f32 scores along their last   \
     * axis, rounded to the type of v, times v. The scores are a pointwise function of `qk`, a matmul.       \
     * `spared` is empty, or has one bool like the scores: dropout zeroes the weights where it is false.     \
     * With `zero_masked` a row of -inf gives 0, else NaN. With `keeps` it also gives, for each row, the     \
     * highest score and the logarithm of the sum of exp(score - highest); both 0 for a row that is zeroed.  \
     * b2b_matmul(weights, qk, v, other) is matmul(weights, v), for weights that are a pointwise             \
     * function of the matmuls qk and `other`, which may be one. Only passes make these two. */              \
    X(ATTEND, attend, CONTRACT, ON_FLOAT, "tttbbT")                                                          \
    X(B2B_MATMUL, b2b_matmul, CONTRACT, ON_FLOAT, "tttt")                                                    \
    /* measure(x, dim) gives the dim the value of the i64 of rank 0, which must lie in its range. Its result \
     * is empty. See ir/graph/measure.h. */                                                                  \
    X(MEASURE, measure, MEASURE, ON_INT, "tn")                                                               \
    /* The collectives, with NCCL's meaning. The last argument tells the user why it is there. `op` is       \
     * "sum", "prod", "max", "min" or "avg", of no i16. Parts lie along a first axis that has one for each   \
     * rank. all_reduce(x, op), broadcast_from(x, root), and reduce_to(x, op, root), which gives zeros off   \
     * the root. all_gather(x, ranks) adds that axis, reduce_scatter(x, op) drops it, and all_to_all(x)      \
     * keeps it. */                                                                                          \
    X(ALL_REDUCE, all_reduce, COLLECTIVE, ON_NUMBER, "tss")                                                  \
    X(BROADCAST_FROM, broadcast_from, COLLECTIVE, ON_ANY, "tns")                                             \
    X(REDUCE_TO, reduce_to, COLLECTIVE, ON_NUMBER, "tsns")                                                   \
    X(ALL_GATHER, all_gather, COLLECTIVE, ON_ANY, "tns")                                                     \
    X(REDUCE_SCATTER, reduce_scatter, COLLECTIVE, ON_NUMBER, "tss")                                          \
    X(ALL_TO_ALL, all_to_all, COLLECTIVE, ON_ANY, "ts")                                                      \
    /* cuda_kernel(body, xs, file, name, parameters, grid, block, shared, zeroed) gives the list body(*xs),  \
     * from a kernel of the user's. Decomposing inlines the body for every target but cuda, and later passes \
     * leave it as it is. See ir/graph/cuda_kernel.h. */                                                     \
    X(CUDA_KERNEL, cuda_kernel, HANDWRITTEN, ON_ANY, "gTssLNNnb")                                            \
    /* Each gives a list. A function takes tensors one by one, ending with those of the list after it.       \
     * cond(test, f, xs, g, ys) is f(*xs) if the bool of rank 0 holds, else g(*ys).                          \
     * while_loop(go, carried, f, xs) repeats go, *carried = f(*carried, *xs) while go; it gives carried.    \
     * scan_loop(carried, stacks, f, xs) does *carried, *ys = f(*carried, *rows, *xs) for each position      \
     * along the first axis of the stacks; it gives carried, and then each y stacked. */                     \
    X(COND, cond, CONTROL, ON_ANY, "tgTgT")                                                                  \
    X(WHILE_LOOP, while_loop, CONTROL, ON_ANY, "tTgT")                                                       \
    X(SCAN_LOOP, scan_loop, CONTROL, ON_ANY, "TTgT")

typedef enum {
#define X(tag, name, family, accepts, signature) PRIM_##tag,
    PRIMITIVES(X)
#undef X
        PRIM_COUNT
} Prim;

typedef struct {
    const char *name;
    Family family;
    int accepts;
    const char *signature;
} PrimInfo;

const PrimInfo *prim_info(Prim prim);
bool prim_find(const char *name, Prim *prim);
bool prim_is_comparison(Prim prim);
bool prim_is_library_function(Prim prim);
bool prim_divides(Prim prim);

/* The pointwise primitive that a reduction repeats. */
Prim prim_combiner(Prim reduction);

/* The pointwise primitive that a scatter's `combine` names: PRIM_COPY for "replace", PRIM_COUNT for none. */
Prim prim_scatter_combiner(const char *combine);

/* The position of a collective's `op` in that list, or -1. */
int prim_collective_op(const char *op);

#endif
