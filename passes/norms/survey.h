/* Decides which norms of a graph are folded into the matmuls around them, and how. */
#ifndef TG_PASSES_NORMS_SURVEY_H
#define TG_PASSES_NORMS_SURVEY_H

#include "passes/norms/match.h"
#include "passes/pipeline.h"

/* A matmul that takes over the work of the norm in its left operand. */
typedef struct {
    Normalized operand;
    bool scales_weights; /* they take the gains at load; otherwise the epilogue that makes x applies them */
} Fold;

/* Each array goes by node id. */
typedef struct {
    const Fold **folds;   /* of a matmul, or NULL */
    const Norm **norms;   /* of each sum of a norm that is folded, or NULL */
    int *partial_columns; /* of those sums */
    const bool *is_fixed; /* by tensor id */
} NormSurvey;

NormSurvey survey_norms(const Unit *unit, const Graph *graph);

#endif
