#include "ir/plan/resident_matmul.h"

#include "ir/plan/matmul_limits.h"
#include "ir/plan/skinny_matmul.h"

enum {
    COLUMNS = ROW_PARTIAL_COLUMNS,
    DYNAMIC_ROWS = 128,               /* the most that a launch takes of a wide range */
    LEAST_STREAMED_WEIGHTS = 1 << 22, /* from which the time of a few rows is that of memory */
    ROW_STEP = 16,
    K_STEP = 64,
    MAX_SPLITS = 4,
    LEAST_PRODUCTS = 1 << 25, /* of static rows with fewer than LEAST_SKINNY_WEIGHTS */
    ELEMENT_BYTES = 2,
    SUM_BYTES = 5,      /* of the inbox, with its padding */
    OTHER_BYTES = 1024, /* of shared memory */
    /* These give the time of a block in clocks, apart from what all tilings have. */
    SPLIT_CLOCKS = 900,
    LOADED_BYTES_PER_CLOCK = 64,
    WEIGHT_SHARE = 2 /* weights count this much less, as they mostly come while the kernel before runs */
};

static int64_t tiles_of(int64_t size, int64_t tile)
{
    return (size + tile - 1) / tile;
}

/* Rows that splits share must make whole pairs, and a power of two of them. */
static bool fits(const Target *target, ResidentTiling tiling, const int64_t *sizes, int matmuls)
{
    int64_t blocks = tiles_of(sizes[0], tiling.rows) * tiles_of(sizes[1], COLUMNS) * tiling.splits;
    int64_t bytes =
        (matmuls * COLUMNS + tiling.rows) * (sizes[2] / tiling.splits) * ELEMENT_BYTES + OTHER_BYTES;
    int sms = target->sm_count;
    if (tiling.splits > 1) {
        bytes += matmuls * tiling.rows * COLUMNS * SUM_BYTES;
        sms = sms / target->gemm_rates->cluster_group_sms * target->gemm_rates->cluster_filled_sms;
    }
    return blocks <= sms && bytes <= target->block_shared_bytes && sizes[2] % (tiling.splits * K_STEP) == 0 &&
           (tiling.splits == 1 || SKINNY_ROWS % tiling.rows == 0);
}

static int64_t clocks(ResidentTiling tiling, int64_t k, int matmuls)
{
    int64_t lines = tiling.rows + matmuls * COLUMNS / WEIGHT_SHARE;
    return lines * (k / tiling.splits) * ELEMENT_BYTES / LOADED_BYTES_PER_CLOCK +
           (tiling.splits > 1) * SPLIT_CLOCKS;
}

static ResidentTiling best_tiling(const Target *target, const int64_t *sizes, int matmuls, int most_splits)
{
    ResidentTiling best = {0};
    for (ResidentTiling each = {.rows = SKINNY_ROWS, .most_rows = (int)sizes[0]}; each.rows;
         each.rows -= ROW_STEP)
        for (each.splits = 1; each.splits <= most_splits; each.splits *= 2)
            if (fits(target, each, sizes, matmuls) &&
                (!best.rows || clocks(each, sizes[2], matmuls) < clocks(best, sizes[2], matmuls)))
                best = each;
    return best;
}

static bool is_in_range(const Target *target, Expr rows, Expr columns, Expr k, int matmuls)
{
    double weights = (double)columns->max * (double)k->max * matmuls;
    return target->wgmma && expr_is_constant(columns) && expr_is_constant(k) && k->constant <= INT32_MAX &&
           rows->min <= target->sm_count * SKINNY_ROWS &&
           (weights >= LEAST_SKINNY_WEIGHTS ||
            (expr_is_constant(rows) && weights * (double)rows->max >= LEAST_PRODUCTS));
}

/* Up to SKINNY_ROWS rows, only small weights and a known count of several tiles of rows gain. */
static bool is_better_streamed(Expr rows, double weights)
{
    return rows->max <= SKINNY_ROWS &&
           (!expr_is_constant(rows) || rows->max <= ROW_STEP || weights >= LEAST_STREAMED_WEIGHTS);
}

ResidentTiling matmul_resident_tiling(const Target *target, Expr rows, Expr columns, Expr k, int matmuls)
{
    int64_t most = rows->min <= DYNAMIC_ROWS && rows->max > DYNAMIC_ROWS ? DYNAMIC_ROWS : rows->max;
    if (!is_in_range(target, rows, columns, k, matmuls) || most > target->sm_count * SKINNY_ROWS ||
        is_better_streamed(rows, (double)columns->max * (double)k->max * matmuls))
        return (ResidentTiling){0};
    return best_tiling(target, (int64_t[]){most, columns->constant, k->constant}, matmuls, MAX_SPLITS);
}

ResidentTiling patches_resident_tiling(const Target *target, Expr rows, Expr columns, Expr k, int matmuls)
{
    if (!expr_is_constant(rows) || !is_in_range(target, rows, columns, k, matmuls))
        return (ResidentTiling){0};
    return best_tiling(target, (int64_t[]){rows->constant, columns->constant, k->constant}, matmuls,
                       target->max_cluster);
}
