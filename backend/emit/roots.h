/* What the roots of scans, sorts and matmuls compute, on every target. */
#ifndef TG_BACKEND_EMIT_ROOTS_H
#define TG_BACKEND_EMIT_ROOTS_H

#include "backend/emit/emit.h"

/* A tuple has one value for each operand of a scan. */
typedef struct {
    Value *items;
    int count;
} Tuple;

typedef struct {
    Variable *items;
    int count;
} TupleVariable;

Tuple tuple_new(Emitter *e, int count);
Tuple tuple_select(Emitter *e, Value condition, Tuple a, Tuple b);
TupleVariable tuple_variable(Emitter *e, Tuple initial);
Tuple tuple_get(Emitter *e, TupleVariable variable);
void tuple_set(Emitter *e, TupleVariable variable, Tuple value);

/* Gives any of the kernel's scan scalars, which differ only in the result that they name. */
Scalar scan_of(Context *ctx, const Kernel *kernel);

/* Gives the scan's operands, each a vector as wide as the point. */
Tuple scan_operands(Emitter *e, const Point *point);

/* Applies the scan's combining function. An f32 may be held as an f64, and then stays one through additions
 * and multiplications. */
Tuple scan_combine(Emitter *e, Tuple earlier, Tuple later);
Tuple scan_call(Emitter *e, Tuple arguments); /* the same, on all the function's arguments */
void scan_define(Emitter *e, const Point *point, Tuple results);

/* A sort's key is its operand as an i32 or an i64 that ascends in the order wanted. */
ElementType sort_key_type(Scalar sort);
Value sort_key(Emitter *e, const Point *point, Scalar sort);

/* A matmul accumulates in its own type, or in i32 for the narrower integers. */
DType matmul_type(Scalar matmul);
Value matmul_operand(Emitter *e, const Point *point, Scalar matmul, int number);
Value matmul_step(Gen *g, Value a, Value b, Value acc);

/* Gives the start (0) or the end (1) of a ranged matmul's part of K, for the point's batch. It is an i64, and
 * lies within K whatever the data say. */
Value matmul_k_limit(Emitter *e, const Point *point, Scalar matmul, int number);
void matmul_define(Emitter *e, const Point *point, Scalar matmul, Value acc);

#endif
