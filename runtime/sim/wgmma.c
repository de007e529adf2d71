/* Simulates wgmma. A warpgroup issues the MMA together, and shared memory and the accumulators are touched
 * only at its wait. */
#include "runtime/sim/fp8.h"
#include "runtime/sim/fragment.h"

enum { ROWS = 64, MOST_COLUMNS = 256, FIELD_MASK = 0x3fff, LEADING_AT = 16, STRIDE_AT = 32, SWIZZLE_AT = 62 };

static const uint64_t KNOWN_BITS =
    FIELD_MASK | (uint64_t)FIELD_MASK << LEADING_AT | (uint64_t)FIELD_MASK << STRIDE_AT | 3ULL << SWIZZLE_AT;

/* What every thread of the warpgroup must agree on. It has no padding. */
typedef struct {
    uint64_t a, b;
    int32_t columns, accumulates, flags, has_a_registers;
} Instruction;

typedef struct {
    float *accumulator;
    int32_t a[TG_SIM_A_REGISTERS];
} Registers;

typedef struct {
    Instruction instruction;
    Registers registers;
} Call;

typedef struct {
    int64_t group;
    Instruction instruction;
    Registers threads[TG_SIM_WARPGROUP];
} Wgmma;

/* An operand in shared memory, of `lines` rows of A or columns of B. */
typedef struct {
    int32_t start, leading, stride, swizzle_bytes, lines;
    bool is_transposed; /* MN-major: a chunk has 8 lines at one k, and not 8 k of one line */
} Operand;

static Operand decode(uint64_t descriptor, int lines, bool is_transposed)
{
    static const int SWIZZLES[] = {0, 128, 64, 32};
    return (Operand){.start = (int32_t)(descriptor & FIELD_MASK) * TG_SIM_CHUNK,
                     .leading = (int32_t)(descriptor >> LEADING_AT & FIELD_MASK) * TG_SIM_CHUNK,
                     .stride = (int32_t)(descriptor >> STRIDE_AT & FIELD_MASK) * TG_SIM_CHUNK,
                     .swizzle_bytes = SWIZZLES[descriptor >> SWIZZLE_AT],
                     .lines = lines,
                     .is_transposed = is_transposed};
}

static Operand operand_a(const Instruction *instruction)
{
    return decode(instruction->a, instruction->has_a_registers ? 0 : ROWS,
                  instruction->flags & TG_SIM_WGMMA_TRANSPOSE_A);
}

static Operand operand_b(const Instruction *instruction)
{
    return decode(instruction->b, instruction->columns, instruction->flags & TG_SIM_WGMMA_TRANSPOSE_B);
}

/* An operand is made of 8 x 8 tiles, two along K, each of 8 chunks. These are the PTX ISA's canonical
 * layouts. */
static int32_t chunk_offset(const Operand *operand, int chunk)
{
    int within = chunk % TG_SIM_TILE, k_half = chunk / TG_SIM_TILE % 2, tile = chunk / TG_SIM_DEPTH;
    int width = operand->swizzle_bytes, tiles_abreast = width / TG_SIM_CHUNK;
    int32_t offset;
    if (width == 0)
        offset = within * TG_SIM_CHUNK + k_half * operand->leading + tile * operand->stride;
    else if (operand->is_transposed)
        offset = within * width + k_half * operand->stride + tile % tiles_abreast * TG_SIM_CHUNK +
                 tile / tiles_abreast * operand->leading;
    else
        offset = within * width + k_half * TG_SIM_CHUNK + tile * operand->stride;
    return tg_sim_swizzle(operand->start + offset, width);
}

static void claim(TgSimBlock *block, Operand operand)
{
    for (int chunk = 0; chunk < 2 * operand.lines; chunk++)
        tg_sim_use_shared(block, chunk_offset(&operand, chunk), TG_SIM_CHUNK, TG_SIM_CHUNK, TG_SIM_ASYNC_LOAD,
                          "wgmma");
}

/* A TF32 takes the place of two 16-bit elements, of which the second counts as zero. */
static float element_of(const uint16_t *chunk, int number, int32_t flags)
{
    if (!(flags & TG_SIM_WGMMA_TF32))
        return tg_sim_widen(chunk[number], flags & TG_SIM_WGMMA_BF16);
    int32_t word = 0;
    if (number % 2 == 0)
        memcpy(&word, chunk + number, sizeof word);
    return tg_sim_tf32_of(word);
}

/* Element (line, k) goes to values[line * line_step + k * k_step]. */
static void fetch(TgSimBlock *block, Operand operand, int32_t flags, float *values, int line_step, int k_step)
{
    for (int chunk = 0; chunk < 2 * operand.lines; chunk++) {
        int32_t offset = chunk_offset(&operand, chunk);
        uint16_t bits[TG_SIM_TILE];
        memcpy(bits, block->shared + offset, sizeof bits);
        tg_sim_release_shared(block, offset, TG_SIM_CHUNK, TG_SIM_ASYNC_LOAD);
        float *first = values +
                       TG_SIM_TILE * (chunk / TG_SIM_DEPTH * line_step + chunk / TG_SIM_TILE % 2 * k_step) +
                       chunk % TG_SIM_TILE * (operand.is_transposed ? k_step : line_step);
        for (int i = 0; i < TG_SIM_TILE; i++)
            first[i * (operand.is_transposed ? line_step : k_step)] = element_of(bits, i, flags);
    }
}

/* Four lanes share a row. Register 4 j + 2 h + e holds column 8 j + e past the lane's own, of row 8 h past
 * it. This gives register 2 h. */
static float *registers_of_row(const Wgmma *wgmma, int row, int lane)
{
    int first_thread = row / TG_SIM_WARP_ROWS * TG_SIM_WARP + row % TG_SIM_TILE * 4;
    return wgmma->threads[first_thread + lane].accumulator + row / TG_SIM_TILE % 2 * 2;
}

static void add_row(const Wgmma *wgmma, int row, const float *sums)
{
    for (int lane = 0; lane < 4; lane++) {
        float *registers = registers_of_row(wgmma, row, lane);
        for (int j = 0; j < wgmma->instruction.columns / TG_SIM_TILE; j++)
            for (int e = 0; e < 2; e++)
                registers[4 * j + e] = (wgmma->instruction.accumulates ? registers[4 * j + e] : 0) +
                                       sums[TG_SIM_TILE * j + tg_sim_lane_column(lane) + e];
    }
}

static TgSimFp8Line fetch_fp8_line(TgSimBlock *block, const Operand *operand, int number, bool is_e5m2)
{
    TgSimFp8Line line = {0};
    for (int half = 0; half < 2; half++) {
        int32_t offset = chunk_offset(operand, number / TG_SIM_TILE * TG_SIM_DEPTH + half * TG_SIM_TILE +
                                                   number % TG_SIM_TILE);
        for (int i = 0; i < TG_SIM_CHUNK; i++)
            tg_sim_fp8_set(&line, half * TG_SIM_CHUNK + i, (uint8_t)block->shared[offset + i], is_e5m2);
        tg_sim_release_shared(block, offset, TG_SIM_CHUNK, TG_SIM_ASYNC_LOAD);
    }
    return line;
}

static void multiply_fp8(TgSimBlock *block, const Wgmma *wgmma)
{
    const Instruction *instruction = &wgmma->instruction;
    Operand a = operand_a(instruction), b = operand_b(instruction);
    TgSimFp8Line rows[ROWS];
    for (int row = 0; row < ROWS; row++)
        rows[row] = fetch_fp8_line(block, &a, row, instruction->flags & TG_SIM_WGMMA_E5M2_A);
    for (int column = 0; column < instruction->columns; column++) {
        TgSimFp8Line line = fetch_fp8_line(block, &b, column, instruction->flags & TG_SIM_WGMMA_E5M2_B);
        for (int row = 0; row < ROWS; row++) {
            float *sum = registers_of_row(wgmma, row, column / 2 % 4) + column / TG_SIM_TILE * 4 + column % 2;
            *sum = tg_sim_fp8_dot(&rows[row], &line, instruction->accumulates ? *sum : 0);
        }
    }
}

static void multiply(TgSimBlock *block, const Wgmma *wgmma)
{
    const Instruction *instruction = &wgmma->instruction;
    bool is_bf16 = instruction->flags & TG_SIM_WGMMA_BF16;
    float a[ROWS * TG_SIM_DEPTH], b[TG_SIM_DEPTH * MOST_COLUMNS];
    fetch(block, operand_a(instruction), instruction->flags, a, TG_SIM_DEPTH, 1);
    fetch(block, operand_b(instruction), instruction->flags, b, 1, MOST_COLUMNS);
    for (int i = 0; i < TG_SIM_WARPGROUP && instruction->has_a_registers; i++)
        tg_sim_spread_a((float (*)[TG_SIM_DEPTH])a + i / TG_SIM_WARP * TG_SIM_WARP_ROWS, i % TG_SIM_WARP,
                        wgmma->threads[i].a, is_bf16);
    for (int row = 0; row < ROWS; row++) {
        float sums[MOST_COLUMNS];
        for (int column = 0; column < instruction->columns; column++) {
            float sum = 0;
            for (int k = 0; k < TG_SIM_DEPTH; k++)
                sum += a[row * TG_SIM_DEPTH + k] * b[k * MOST_COLUMNS + column];
            sums[column] = sum;
        }
        add_row(wgmma, row, sums);
    }
}

static void check(TgSimMachine *machine, const Instruction *instruction)
{
    if (instruction->columns < TG_SIM_TILE || instruction->columns > MOST_COLUMNS ||
        instruction->columns % TG_SIM_TILE)
        tg_sim_fault(machine, "wgmma has no shape m64n%dk16", instruction->columns);
    if ((instruction->a | instruction->b) & ~KNOWN_BITS)
        tg_sim_fault(machine, "a wgmma descriptor has a base offset or reserved bits");
    if (instruction->has_a_registers && instruction->flags & TG_SIM_WGMMA_TRANSPOSE_A)
        tg_sim_fault(machine, "wgmma can't transpose an operand in registers");
    if (instruction->flags & TG_SIM_WGMMA_TF32 &&
        (instruction->flags != TG_SIM_WGMMA_TF32 || instruction->has_a_registers))
        tg_sim_fault(machine, "a wgmma of TF32 must have both operands K-major in shared memory");
    if (instruction->flags & TG_SIM_WGMMA_FP8 &&
        (instruction->flags & (TG_SIM_WGMMA_TRANSPOSE_A | TG_SIM_WGMMA_TRANSPOSE_B) ||
         instruction->has_a_registers))
        tg_sim_fault(machine, "a wgmma of 8-bit floats must have both operands K-major in shared memory");
}

static void issue(TgSimBlock *block, int first_thread, void **operands)
{
    Call **calls = (Call **)operands;
    Wgmma *wgmma =
        tg_sim_enqueue(block->machine, &block->wgmmas[first_thread / TG_SIM_WARPGROUP], sizeof *wgmma);
    wgmma->instruction = calls[0]->instruction;
    for (int i = 0; i < TG_SIM_WARPGROUP; i++) {
        if (memcmp(&calls[i]->instruction, &wgmma->instruction, sizeof(Instruction)) != 0)
            tg_sim_fault(block->machine, "threads %d and %d give one wgmma different descriptors or options",
                         first_thread, first_thread + i);
        wgmma->threads[i] = calls[i]->registers;
    }
    check(block->machine, &wgmma->instruction);
    claim(block, operand_a(&wgmma->instruction));
    claim(block, operand_b(&wgmma->instruction));
}

void tg_sim_wgmma(float *accumulator, const int32_t *a_registers, uint64_t a_descriptor,
                  uint64_t b_descriptor, int32_t n, int32_t accumulate, int32_t flags)
{
    TgSimThread *thread = tg_sim_self();
    if (!thread->has_wgmma_fence)
        tg_sim_fault(thread->block->machine, "the first wgmma needs a wgmma.fence before it");
    Call own = {
        {a_registers ? 0 : a_descriptor, b_descriptor, n, accumulate != 0, flags, a_registers != NULL},
        {.accumulator = accumulator}};
    if (a_registers)
        memcpy(own.registers.a, a_registers, sizeof own.registers.a);
    tg_sim_converge(TG_SIM_WARPGROUP, "wgmma", &own, issue);
}

void tg_sim_wgmma_fence(void)
{
    TgSimThread *thread = tg_sim_self();
    tg_sim_require(thread->block->machine, TG_SIM_HOPPER, "wgmma");
    thread->has_wgmma_fence = true;
}

/* One thread commits for all: each earlier wgmma has been issued, and no later one can be without it. */
void tg_sim_wgmma_commit(void)
{
    TgSimThread *thread = tg_sim_self();
    if (thread->index % TG_SIM_WARPGROUP == 0)
        thread->block->wgmmas[thread->index / TG_SIM_WARPGROUP].commits++;
}

static void complete(TgSimBlock *block, int first_thread, void **operands)
{
    TgSimQueue *queue = &block->wgmmas[first_thread / TG_SIM_WARPGROUP];
    size_t count = tg_sim_due(queue, sizeof(Wgmma), *(const int32_t *)operands[0]);
    for (size_t i = 0; i < count; i++) {
        const Wgmma *wgmma = (const Wgmma *)queue->items + i;
        (wgmma->instruction.flags & TG_SIM_WGMMA_FP8 ? multiply_fp8 : multiply)(block, wgmma);
    }
    tg_sim_dequeue(queue, sizeof(Wgmma), count);
}

void tg_sim_wgmma_wait(int32_t pending)
{
    tg_sim_converge(TG_SIM_WARPGROUP, "wgmma.wait_group", &pending, complete);
}
