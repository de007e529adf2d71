/* Fuses the work around a GEMV. A GEMV is a reduction with many rows, and the steps around it are so small
 * that their launches are all that they cost.
 *
 * A reduction of the vector, such as a norm, is repeated by the GEMV's kernel. What follows, such as gating,
 * a rotation or a write to a cache, becomes a row epilogue: the row whose result it needs does it. If it
 * needs two results, the kernel takes the rows in pairs. After a GEMM the same steps become slice epilogues
 * (slices.c). */
#include "passes/fusion/merge.h"

enum { MIN_ROWS = 16, MAX_ROW_EPILOGUES = 8, MAX_REPEATED_COLUMNS = 16384 };

/* Finds the first and the last of a reduction's results that the first point of a row epilogue needs. */
typedef struct {
    Inliner inliner;
    const Materialized *materialized;
    const Group *host, *epilogue;
    int64_t first, last;
} Probe;

static Scalar probe_fetch(Inliner *inliner, const Tensor *tensor, const Index *index, Expr mask)
{
    Probe *probe = (Probe *)inliner;
    if (!probe->materialized->contains[tensor->id] || tensors_hold(probe->epilogue->members, tensor) ||
        group_epilogues_hold(probe->host, tensor))
        return NULL;
    Scalar load = inline_load(inliner->ctx, tensor->id, probe->materialized->layout[tensor->id], index, mask);
    if (tensors_hold(probe->host->members, tensor) && expr_is_constant(load->index)) {
        int64_t row = load->index->constant;
        probe->first = row < probe->first ? row : probe->first;
        probe->last = row > probe->last ? row : probe->last;
    }
    return load;
}

static Probe probe_epilogue(const Grouper *grouper, const Group *host, const Group *epilogue,
                            const Domain *first_point)
{
    Probe probe = {.inliner = {.ctx = grouper->ctx, .fetch = probe_fetch},
                   .materialized = grouper->materialized,
                   .host = host,
                   .epilogue = epilogue,
                   .first = INT64_MAX,
                   .last = -1};
    VEC_EACH (member, epilogue->members) {
        const Node *node = (*member)->node;
        const Place *place = map_get(&first_point->places, *member);
        const Tensor *value = node->prim == PRIM_SCATTER ? node->args[3].tensor : *member;
        inline_tensor(&probe.inliner, value, &place->index, expr_int(grouper->ctx, 1));
    }
    return probe;
}

/* Returns the constant number of rows of a reduction that stores only by row, or else 0. */
static int64_t count_rows(const Grouper *grouper, const Group *group, Expr *columns)
{
    const Node *node = group_root(group);
    Domain domain;
    if (!node || !node_is(node, FAMILY_REDUCE) ||
        !group_domain(grouper->materialized, group, NULL, &domain) ||
        !expr_is_constant(domain.extents[ROLE_ROW]))
        return 0;
    *columns = domain.extents[ROLE_COLUMN];
    VEC_EACH (member, group->members)
        if (!((const Place *)map_get(&domain.places, *member))->is_by_row)
            return 0;
    return domain.extents[ROLE_ROW]->constant;
}

/* A scatter's first operand is copied before the host runs, and its result is whole only afterwards. */
static bool scatters_allow(const Grouper *grouper, const Group *host, const Group *epilogue)
{
    VEC_EACH (read, epilogue->reads)
        if ((*read)->node->prim == PRIM_SCATTER && grouper->group_of[(*read)->id] == host)
            return false;
    const Node *scatter = group_root(epilogue);
    if (!scatter || shape_is_empty(&scatter->args[3].tensor->type->shape))
        return !scatter;
    const Tensor *start = scatter->operands[0];
    Group copy = {.copied = start, .copy_layout = grouper->materialized->layout[scatter->results[0]->id]};
    KernelCandidate candidate;
    group_to_kernel(grouper->materialized, &copy, NULL, &candidate);
    VEC_EACH (tensor, candidate.tensors)
        if (grouper->group_of[(*tensor)->id] == host)
            return false;
    return true;
}

/* Rows run in any order, and on the CPU their updates of one element are not even atomic. */
static bool needs_order(const Target *target, const Kernel *kernel)
{
    VEC_EACH (store, kernel->stores)
        if (store->combiner != PRIM_COPY || store->index->has_value)
            return !target->is_gpu || target->is_deterministic;
    return false;
}

static Group *latest_source(const Grouper *grouper, const Group *group)
{
    Group *latest = NULL;
    VEC_EACH (read, group->reads) {
        Group *source = grouper->group_of[(*read)->id];
        if (source && (!latest || source->position > latest->position))
            latest = source;
    }
    return latest;
}

/* Adds the epilogue to `trial`, which is a copy of its host, and tells whether that makes a good kernel. */
static bool fits_gemv(const Grouper *grouper, Group *trial, const Group *epilogue, const Probe *probe,
                      Expr points)
{
    Expr columns;
    int64_t rows = count_rows(grouper, trial, &columns);
    if (rows < MIN_ROWS || !expr_is_constant(points) || probe->first + points->constant > rows)
        return false;
    VEC_PUSH(&grouper->ctx->arena, trial->epilogues, (RowEpilogue){epilogue, .start = probe->first});
    KernelCandidate candidate;
    return !(trial->pair_distance && rows % (2 * trial->pair_distance)) &&
           group_to_kernel(grouper->materialized, trial, NULL, &candidate) &&
           !needs_order(&grouper->unit->target, &candidate.kernel);
}

static bool become_epilogue(Grouper *grouper, const Group *epilogue)
{
    const Node *skeleton = group_root(epilogue);
    Group *host = latest_source(grouper, epilogue);
    if ((skeleton && skeleton->prim != PRIM_SCATTER) ||
        grouper->materialized->is_joined[epilogue->members.items[0]->id] || !host ||
        host->epilogues.count == MAX_ROW_EPILOGUES || grouper_measures_between(grouper, host, epilogue))
        return false;
    const Node *root = group_root(host);
    Domain domain;
    bool is_gemm = root && (root->prim == PRIM_MATMUL || root->prim == PRIM_FP8_MATMUL);
    if (!root || !(is_gemm || node_is(root, FAMILY_REDUCE)) || !scatters_allow(grouper, host, epilogue) ||
        !group_domain(grouper->materialized, epilogue, expr_int(grouper->ctx, 0), &domain) ||
        expr_is(domain.extents[ROLE_ROW], 0))
        return false;
    Probe probe = probe_epilogue(grouper, host, epilogue, &domain);
    if (probe.last < 0 || probe.first < 0)
        return false;
    Group trial = *host;
    if (!trial.pair_distance)
        trial.pair_distance = probe.last - probe.first;
    Expr points = domain.extents[ROLE_ROW];
    if (!(is_gemm ? grouper_fits_slice(grouper, &trial, host, (RowEpilogue){epilogue, .start = probe.first},
                                       points)
                  : fits_gemv(grouper, &trial, epilogue, &probe, points)))
        return false;
    trial.boundary = epilogue->boundary;
    *host = trial;
    VEC_EACH (member, epilogue->members)
        grouper->group_of[(*member)->id] = host;
    return true;
}

static bool reduces_one_row(const Group *group, Expr columns, Context *ctx)
{
    const Node *node = group_root(group);
    if (!node || !node_is(node, FAMILY_REDUCE) ||
        !expr_is(shape_elements(ctx, &node->results[0]->type->shape), 1))
        return false;
    return shape_elements(ctx, &node->operands[0]->type->shape) == columns &&
           columns->max <= MAX_REPEATED_COLUMNS;
}

static void repeat_sources(const Grouper *grouper, Group *host)
{
    Expr columns;
    if (count_rows(grouper, host, &columns) < MIN_ROWS)
        return;
    Group trial = *host;
    VEC_EACH (read, host->reads) {
        const Group *source = grouper->group_of[(*read)->id];
        if (!source || tensors_hold(trial.repeated, *read) || !reduces_one_row(source, columns, grouper->ctx))
            continue;
        int first = group_root(source)->results[0]->id;
        VEC_EACH (member, source->members)
            if ((*member)->id >= first)
                VEC_PUSH(&grouper->ctx->arena, trial.repeated, *member);
    }
    KernelCandidate candidate;
    if (trial.repeated.count && group_to_kernel(grouper->materialized, &trial, NULL, &candidate))
        *host = trial;
}

void grouper_fuse_gemvs(Grouper *grouper)
{
    VEC_EACH (group, grouper->groups)
        if (*group && become_epilogue(grouper, *group))
            *group = NULL;
    /* On the CPU a step costs less than repeating it would. */
    VEC_EACH (group, grouper->groups)
        if (*group && grouper->unit->target.is_gpu)
            repeat_sources(grouper, *group);
}
