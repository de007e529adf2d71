/* Gives light pointwise work to the idle warps of a large matmul that it has nothing to do with, such as the
 * cast of a later layer's weights, or an optimizer's step for a layer whose gradient is done. The one waits
 * for memory and the other for the tensor cores, so together they take little longer than the matmul. */
#include <stdlib.h>

#include "ir/plan/access.h"
#include "ir/plan/matmul_limits.h"
#include "ir/target/cost.h"
#include "passes/fusion/merge.h"

enum {
    LEAST_BYTES = 4 << 20,
    SMALL_TILE_ELEMENTS = 128 * 256,
    MAX_ELEMENTS = 1 << 29,
    MAX_LOADS = 4,       /* for each element, as the few registers of those warps allow */
    MAX_OPERATIONS = 24, /* for each element */
    NEAR_HOSTS = 8       /* further back, a new result would take memory for too long */
};

/* While a matmul multiplies at its peak, memory may be this busy, and side work may take this share of it. */
static const double BUSIEST_MEMORY = 1.2, LARGEST_SIDE_SHARE = 0.55;

typedef struct {
    Group *group;
    double spare_bytes;
    Expr elements; /* of its side work, or NULL */
    int loads;
    bool has_small_tiles; /* it takes one wave without the largest, which would leave no registers */
} Host;

typedef struct {
    const Group *group;
    Expr elements;
    double bytes;
    int loads, earlier_hosts;
    bool computes; /* it is more than casts */
    bool updates;  /* it writes over old values, and takes no new memory */
} Job;

static double bytes_time(const Target *target, double bytes)
{
    return cost_bound(target, (Work){.bytes = bytes}).time;
}

/* Only the wgmma GEMM has idle warps, and only where TMA brings all its operands. */
static bool has_idle_warps(Context *ctx, const Target *target, const Kernel *kernel)
{
    ScalarList matmuls = kernel_find(ctx, kernel, SCALAR_MATMUL);
    bool holds = expr_is(kernel->extents[ROLE_KEY], 1) && expr_is_constant(kernel_flops(ctx, kernel)) &&
                 expr_is(kernel_takes_wgmma(ctx, target, kernel), 1);
    VEC_EACH (matmul, matmuls) {
        for (int i = 0; i < 2 && holds; i++) {
            Scalar operand = (*matmul)->operands[i];
            MatrixView view;
            holds = dtype_is_half(operand->dtype) &&
                    matrix_view(ctx, operand, kernel_var(ctx, kernel, i ? ROLE_COLUMN : ROLE_ROW),
                                kernel_var(ctx, kernel, ROLE_K), &view);
        }
    }
    return holds;
}

/* A trial kernel stores every member, and the real one only those that something else needs. */
static double unstored_bytes(const Grouper *grouper, const Group *group)
{
    double bytes = 0;
    VEC_EACH (member, group->members) {
        bool is_stored = false;
        VEC_EACH (reader, grouper->readers[(*member)->id])
            is_stored |= grouper->group_of[(*reader)->id] != group;
        VEC_EACH (user, (*member)->users)
            is_stored |= (*user)->kind == NODE_OUTPUT;
        if (!is_stored)
            bytes += (double)shape_elements(grouper->ctx, &(*member)->type->shape)->max *
                     dtype_bytes((*member)->type->dtype);
    }
    return bytes;
}

/* Gives the bytes that side work may move in the group's kernel, which is not positive for most. */
static double spare_bytes(const Grouper *grouper, const Group *group)
{
    const Target *target = &grouper->unit->target;
    const Node *root = group_root(group);
    KernelCandidate candidate;
    if (!root || root->prim != PRIM_MATMUL ||
        !group_to_kernel(grouper->materialized, group, NULL, &candidate) ||
        !has_idle_warps(grouper->ctx, target, &candidate.kernel))
        return 0;
    Work work = kernel_work(grouper->ctx, &candidate.kernel);
    double own = work.bytes - unstored_bytes(grouper, group);
    work.bytes = 0;
    double all = cost_bound(target, work).time / bytes_time(target, 1);
    double spare = BUSIEST_MEMORY * all - own, most = LARGEST_SIDE_SHARE * all;
    return spare < most ? spare : most;
}

static bool is_light(Scalar s)
{
    return s->kind == SCALAR_LOAD || s->kind == SCALAR_CONSTANT ||
           (s->kind == SCALAR_APPLY && s->dtype != DTYPE_F64 && !prim_is_library_function(s->prim));
}

/* Side work runs straight through its tensors, in whole vectors. */
static bool describe_job(const Grouper *grouper, const Group *group, Job *job)
{
    Context *ctx = grouper->ctx;
    KernelCandidate candidate;
    Expr elements = shape_elements(ctx, &group->members.items[0]->type->shape);
    if (group_root(group) || group->is_alias || !expr_is_constant(elements) ||
        elements->constant < LEAST_BYTES / MATRIX_ALIGNMENT_BYTES || elements->constant > MAX_ELEMENTS ||
        !expr_is_multiple(elements, MATRIX_ALIGNMENT_BYTES) ||
        !group_to_kernel(grouper->materialized, group, NULL, &candidate) || candidate.kernel.checks.count ||
        kernel_is_copy(&candidate.kernel))
        return false;
    /* Its host would have to wait for a collective that can run beside it. */
    VEC_EACH (read, group->reads)
        if (node_is((*read)->node, FAMILY_COLLECTIVE))
            return false;
    const Kernel *kernel = &candidate.kernel;
    Expr row = kernel_var(ctx, kernel, ROLE_ROW);
    *job = (Job){group, elements, (double)kernel_bytes(ctx, kernel)->max, .updates = true};
    int operations = 0;
    VEC_EACH (item, kernel->scalars) {
        Scalar s = *item;
        if (!is_light(s) || (s->kind == SCALAR_LOAD && s->roles && (s->index != row || !expr_is(s->mask, 1))))
            return false;
        job->loads += s->kind == SCALAR_LOAD && s->roles;
        job->computes |= s->kind == SCALAR_APPLY && s->prim != PRIM_CONVERT;
        operations += s->kind == SCALAR_APPLY && s->roles;
    }
    VEC_EACH (store, kernel->stores)
        if (store->index != row || !expr_is(store->mask, 1))
            return false;
    VEC_EACH (member, group->members)
        job->updates &= grouper->materialized->replaces[(*member)->id] != NULL;
    return job->bytes >= LEAST_BYTES && job->loads && job->loads <= MAX_LOADS && operations <= MAX_OPERATIONS;
}

/* The two run at the same time, so neither may read what the other writes. */
static bool is_independent(const Grouper *grouper, const Group *group, const Group *host)
{
    VEC_EACH (read, group->reads)
        if (grouper->group_of[(*read)->id] == host)
            return false;
    return grouper_can_rise(grouper, group, host) && grouper_last_old_use(grouper, group) < host->position;
}

static bool has_room(const Host *host, const Job *job)
{
    return job->bytes <= host->spare_bytes && (!host->elements || host->elements == job->elements) &&
           host->loads + job->loads <= MAX_LOADS && (!job->computes || host->has_small_tiles);
}

static void join(Grouper *grouper, const Job *job, Host *host)
{
    const Group *group = job->group;
    Arena *arena = &grouper->ctx->arena;
    host->spare_bytes -= job->bytes;
    host->elements = job->elements;
    host->loads += job->loads;
    VEC_PUSH(arena, host->group->epilogues, (RowEpilogue){group, .is_side_work = true});
    VEC_EACH (read, group->reads)
        if (!tensors_hold(host->group->reads, *read))
            VEC_PUSH(arena, host->group->reads, *read);
    grouper->groups.items[group->position] = NULL;
    VEC_EACH (member, group->members)
        grouper->group_of[(*member)->id] = host->group;
}

typedef VEC(Host) HostList;

/* An update goes as early as it can, which frees what it reads, and any other job as late. */
static Host *choose_host(const Grouper *grouper, HostList hosts, const Job *job)
{
    Host *chosen = NULL;
    int first = job->updates || job->earlier_hosts < NEAR_HOSTS ? 0 : job->earlier_hosts - NEAR_HOSTS;
    for (int i = job->earlier_hosts - 1; i >= first && (job->updates || !chosen); i--) {
        if (!is_independent(grouper, job->group, hosts.items[i].group))
            break;
        chosen = has_room(&hosts.items[i], job) ? &hosts.items[i] : chosen;
    }
    return chosen;
}

static int largest_first(const void *a, const void *b)
{
    const Job *x = a, *y = b;
    return x->bytes != y->bytes ? (x->bytes < y->bytes) - (x->bytes > y->bytes)
                                : x->group->position - y->group->position;
}

void grouper_fuse_side_work(Grouper *grouper)
{
    if (!grouper->unit->target.wgmma)
        return;
    HostList hosts = {0};
    VEC(Job) jobs = {0};
    VEC_EACH (group, grouper->groups) {
        Host host = {*group, .spare_bytes = *group ? spare_bytes(grouper, *group) : 0};
        Job job;
        if (host.spare_bytes >= LEAST_BYTES) {
            host.has_small_tiles =
                shape_elements(grouper->ctx, &group_root(*group)->results[0]->type->shape)->max <=
                (int64_t)SMALL_TILE_ELEMENTS * grouper->unit->target.sm_count;
            VEC_PUSH(&grouper->ctx->arena, hosts, host);
        } else if (*group && hosts.count && describe_job(grouper, *group, &job)) {
            job.earlier_hosts = hosts.count;
            VEC_PUSH(&grouper->ctx->arena, jobs, job);
        }
    }
    if (jobs.count)
        qsort(jobs.items, (size_t)jobs.count, sizeof(Job), largest_first);
    VEC_EACH (job, jobs) {
        Host *host = choose_host(grouper, hosts, job);
        if (host)
            join(grouper, job, host);
    }
}
