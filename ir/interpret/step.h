/* Evaluating one primitive. Each function returns false after it has described a fault. */
#ifndef TG_IR_INTERPRET_STEP_H
#define TG_IR_INTERPRET_STEP_H

#include "ir/interpret/array.h"
#include "ir/interpret/interpret.h"

typedef struct {
    const Node *node;
    const Array *operands;
    Array *results; /* they come with element types and sizes; step_run gives them memory */
    int64_t *dims;
    InterpretFault *fault;
} Step;

bool step_run(const Step *step);

/* Always false. */
bool step_out_of_memory(const Step *step);

/* The value argument of a scalar or a pad. */
Number step_constant(const Step *step, Arg value, DType dtype);

/* One element of a pointwise node, with its run-time check. */
bool step_apply(const Step *step, const Node *node, const Number *operands, Number *result);

/* The primitives that combine many elements, in combine.c. */
bool step_scatter(const Step *step);
bool step_reduce(const Step *step);
bool step_scan(const Step *step);
bool step_recur(const Step *step);
bool step_argsort(const Step *step);

/* contract.c runs matmuls and attention. */
bool step_matmul(const Step *step);
bool step_attend(const Step *step);

/* Evaluates a function or an operator's body. The outputs are new references, unless it fails. */
bool step_call(const Step *step, const Graph *body, const Array *inputs, Array *outputs);

/* control.c runs choices and loops. */
bool step_control(const Step *step);

/* Reads the next element of each index of a gather or a scatter, and finds that offset in `x`. */
bool step_locate(const Step *step, Cursor *indices, const Array *x, int64_t *offset);

#endif
