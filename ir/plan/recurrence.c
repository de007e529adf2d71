#include "ir/plan/recurrence.h"

enum {
    MOST_UNITS = 2048,
    MOST_GATES = 8,
    LEAST_WARPS = 4, /* one for each of an SM's schedulers, below which more blocks gain nothing */
    MOST_WARPS = 16,
    MOST_REGISTERS = 255,
    WORKING_REGISTERS = 84,
    PIECE_REGISTERS = 4,
    PIECE_BYTES = 16,
    PITCH_PADDING = 32, /* puts the vectors of a quad into different banks */
    WARP_BYTES = 128,   /* in which a warp gathers what it sends */
    SPARE_BYTES = 64
};

static int divided_up(int a, int b)
{
    return (a + b - 1) / b;
}

static int register_pieces(const Target *target, int warps)
{
    int neighbours = divided_up(warps, target->sm_partitions);
    int granules = target->sm_registers / target->sm_partitions / neighbours / target->register_granule;
    int registers = granules * target->register_granule / target->warp_size;
    registers = registers < MOST_REGISTERS ? registers : MOST_REGISTERS;
    return (registers - WORKING_REGISTERS) / PIECE_REGISTERS;
}

bool recurrence_shape(const Target *target, RecurrenceProblem problem, RecurrenceShape *shape)
{
    bool uses_mma = dtype_is_half(problem.dtype);
    if (!target_has_mma_sync(target) || !(uses_mma || problem.dtype == DTYPE_F32) || problem.units < 2 ||
        problem.units > MOST_UNITS || problem.gates < 1 || problem.gates > MOST_GATES)
        return false;
    int units = (int)problem.units, gates = (int)problem.gates, bytes = dtype_bytes(problem.dtype);
    *shape = (RecurrenceShape){.cluster = 1, .rows = uses_mma ? MMA_SYNC.n : MMA_SYNC.n / 2};
    while (2 * shape->cluster <= target->max_cluster &&
           2 * shape->cluster * LEAST_WARPS * RECURRENCE_WARP_UNITS <= units)
        shape->cluster *= 2;
    int slice = RECURRENCE_SLICE_BYTES / bytes, round = shape->cluster * RECURRENCE_WARP_UNITS;
    int multiple = slice > round ? slice : round, padded = divided_up(units, multiple) * multiple;
    shape->warps = padded / round;
    shape->slices = padded / slice;
    shape->state_bytes = shape->rows * padded * bytes;
    shape->vector_pitch = shape->rows * PIECE_BYTES + PITCH_PADDING;
    shape->buffer_bytes = padded * bytes / PIECE_BYTES * shape->vector_pitch;
    shape->pieces = shape->slices * (uses_mma ? divided_up(gates, 2) * 2 : gates);
    if (shape->warps > MOST_WARPS)
        return false;
    int rest = shape->pieces - register_pieces(target, shape->warps);
    shape->shared_pieces = rest > 0 ? rest : 0;
    int each_warp = shape->shared_pieces * PIECE_BYTES * target->warp_size + WARP_BYTES;
    return shape->warps * each_warp + 2 * shape->buffer_bytes + SPARE_BYTES <= target->block_shared_bytes;
}

bool recurrence_pays(const Target *target, RecurrenceProblem problem, int64_t rows)
{
    /* The shares of the peaks that a full GPU reaches, and the microseconds of a step in a loop. */
    static const double MMA_SHARE = 0.15, FMA_SHARE = 0.25, LOOP_STEP_TIME = 8;
    double rate =
        dtype_is_half(problem.dtype) ? MMA_SHARE * target->tensor_flop_rate : FMA_SHARE * target->flop_rate;
    return 2 * (double)rows * (double)(problem.gates * problem.units * problem.units) <=
           LOOP_STEP_TIME * rate;
}
