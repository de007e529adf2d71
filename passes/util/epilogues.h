/* Finds the tensors that the kernel of a 16-bit matmul could compute, element by element and in the
 * matmul's order. */
#ifndef TG_PASSES_UTIL_EPILOGUES_H
#define TG_PASSES_UTIL_EPILOGUES_H

#include "ir/graph/graph.h"

typedef struct {
    const Tensor *latest; /* the last root that it depends on, or NULL */
    const Tensor *matmul; /* `latest` if that is a matmul with the tensor in its epilogue, else NULL */
} Origin;

/* Returns the origin of each tensor, by its id. A matmul too small to gain by reducing in its epilogue counts
 * as having no epilogue. */
const Origin *find_origins(const Graph *graph);

/* Returns the origins with the epilogue of every matmul, however small. */
const Origin *find_all_origins(const Graph *graph);

#endif
