/* Row partials: the reductions of a few neighbouring columns, which a matmul's epilogue can do. */
#ifndef TG_PASSES_FUSION_PARTIALS_H
#define TG_PASSES_FUSION_PARTIALS_H

#include "passes/util/indexing.h"

/* If the node reduces just a last axis of a partial's length, up to `most_columns`, returns what it reduces,
 * before any padding with its identity. Otherwise it returns NULL. */
const Tensor *row_partials_source(Context *ctx, const Node *node, int most_columns);

/* `source` is the source's element at each point of a matmul with these extents, and `index` receives the
 * result's. It fails unless the partials are those of the matmul's rows, in order. */
bool row_partials_place(Context *ctx, const Node *node, const Index *source, const Expr *extents,
                        Index *index);

#endif
