#ifndef TG_PASSES_LAYOUT_BIASES_H
#define TG_PASSES_LAYOUT_BIASES_H

#include "passes/pipeline.h"

void lay_out_biases(Unit *unit);

/* Demands a buffer for the tensor, in which each row starts on a vector. */
Tensor *in_aligned_rows(Graph *graph, Tensor *bias);

#endif
