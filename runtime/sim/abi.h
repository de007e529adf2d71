/* The device operations as a kernel built for cuda-sim calls them.
 *
 * Each stands for the PTX instruction in its comment and acts for the simulated thread that is running.
 * Shared memory is addressed by 32-bit offsets, and a block's dynamic shared memory starts at offset 0. */
#ifndef TG_RUNTIME_SIM_ABI_H
#define TG_RUNTIME_SIM_ABI_H

#include <stdint.h>

int32_t tg_sim_thread(void);      /* %tid.x */
int32_t tg_sim_block(void);       /* %ctaid.x; the rank in a cluster is this modulo the cluster's size */
int32_t tg_sim_block_count(void); /* %nctaid.x */

typedef enum { TG_SIM_READ, TG_SIM_WRITE, TG_SIM_ATOMIC } TgSimAccess;

/* Each is called just before an access of `bytes` bytes that must be aligned to `alignment`, checks it, and
 * returns the host address to use. A global access must lie inside `buffer`, an argument of the launch. */
void *tg_sim_global(void *buffer, int64_t offset, int32_t bytes, int32_t alignment, int32_t access);
void *tg_sim_shared(int32_t offset, int32_t bytes, int32_t alignment, int32_t access);

/* Likewise for the shared memory of the block that has `rank` in the cluster (mapa, then shared::cluster). */
void *tg_sim_shared_remote(int32_t offset, int32_t rank, int32_t bytes, int32_t alignment, int32_t access);

/* atom.add of 1, by which a cluster claims its next piece of work. One of its threads calls it at a time. */
int32_t tg_sim_take_ticket(int32_t *counter);

/* Each round of a loop that waits for another thread to write memory calls this. */
void tg_sim_yield(void);

void tg_sim_barrier(int32_t id, int32_t threads);        /* bar.sync */
void tg_sim_barrier_arrive(int32_t id, int32_t threads); /* bar.arrive */
void tg_sim_warp_sync(void);                             /* bar.warp.sync, all lanes */
void tg_sim_cluster_sync(void);                          /* barrier.cluster.arrive, then .wait; all threads */
int32_t tg_sim_shuffle(int32_t value, int32_t lane);     /* shfl.sync.idx, all lanes */
int32_t tg_sim_shuffle_xor(int32_t value, int32_t mask); /* shfl.sync.bfly, all lanes */
int32_t tg_sim_ballot(int32_t predicate);                /* vote.sync.ballot, all lanes */

/* griddepcontrol.wait. A kernel that uses PDL may touch only weights and derived weights before it. */
void tg_sim_grid_wait(void);

void tg_sim_mbarrier_init(int32_t barrier, int32_t count);
void tg_sim_mbarrier_arrive(int32_t barrier);
void tg_sim_mbarrier_arrive_remote(int32_t barrier, int32_t rank); /* in that block of the cluster */
void tg_sim_mbarrier_expect(int32_t barrier, int32_t bytes);       /* mbarrier.arrive.expect_tx */
void tg_sim_mbarrier_wait(int32_t barrier, int32_t parity);        /* a loop on mbarrier.try_wait.parity */

/* st.async of `bytes` bytes into the block that has `rank`, whose mbarrier counts them. */
void tg_sim_store_async(int32_t offset, int32_t rank, const void *words, int32_t bytes, int32_t barrier);

/* cp.async.shared.global of 4, 8 or 16 `bytes`. It reads `source_bytes`, and the rest become zeros. */
void tg_sim_copy_async(int32_t target, void *buffer, int64_t offset, int32_t bytes, int32_t source_bytes);
void tg_sim_copy_async_commit(void);            /* cp.async.commit_group */
void tg_sim_copy_async_wait(int32_t pending);   /* cp.async.wait_group */
void tg_sim_copy_async_arrive(int32_t barrier); /* cp.async.mbarrier.arrive.noinc */

/* cp.async.bulk.tensor. `coordinates` has one element for each axis of the map. A nonzero `multicast` has a
 * bit for each block of the cluster that receives the box, and whose barrier is told. */
void tg_sim_tma_load(int32_t target, const void *map, const int32_t *coordinates, int32_t barrier,
                     int32_t multicast);
void tg_sim_async_fence(void); /* fence.proxy.async */

/* stmatrix.sync.aligned.m8n8.x4.shared.b16, and the same with .trans */
void tg_sim_store_matrices(int32_t row, int32_t r0, int32_t r1, int32_t r2, int32_t r3);
void tg_sim_store_transposed(int32_t row, int32_t r0, int32_t r1, int32_t r2, int32_t r3);

/* ldmatrix.sync.aligned.m8n8.x4.shared.b16, with .trans if `transpose` is not 0, into four `registers`. */
void tg_sim_load_matrices(int32_t *registers, int32_t row, int32_t transpose);

/* mma.sync.aligned.m16n8k16.row.col.f32, on f16 unless `is_bf16`. It adds to the four registers of
 * `accumulator` the product of the four of `a` and the two of `b`. */
void tg_sim_mma(float *accumulator, const int32_t *a, const int32_t *b, int32_t is_bf16);

/* mma.sync.aligned.m16n8k8.row.col.f32 on tf32s. It ignores the 13 low bits of each operand. */
void tg_sim_mma_tf32(float *accumulator, const int32_t *a, const int32_t *b);

/* AMD's v_mfma_f32_16x16x16 and v_wmma_f32_16x16x16, on f16 unless `is_bf16`. They take 2, 8 and 4 registers
 * of each operand, and 4, 8 and 8 accumulators. */
void tg_sim_mfma(float *accumulator, const int32_t *a, const int32_t *b, int32_t is_bf16);
void tg_sim_wmma_rdna3(float *accumulator, const int32_t *a, const int32_t *b, int32_t is_bf16);
void tg_sim_wmma_rdna4(float *accumulator, const int32_t *a, const int32_t *b, int32_t is_bf16);

enum { TG_SIM_TF32_UNIT = 1 << 13 };

enum {
    TG_SIM_WGMMA_BF16 = 1,
    TG_SIM_WGMMA_TRANSPOSE_A = 2,
    TG_SIM_WGMMA_TRANSPOSE_B = 4,
    TG_SIM_WGMMA_TF32 = 8,
    TG_SIM_WGMMA_FP8 = 16, /* e4m3, unless one of the next two says otherwise */
    TG_SIM_WGMMA_E5M2_A = 32,
    TG_SIM_WGMMA_E5M2_B = 64
};

/* wgmma.mma_async.sync.aligned.m64nNkK.f32, on f16 unless `flags` names a type. `accumulator` is the thread's
 * n / 2 registers, which stay valid until the wait. Operand A is the four `a_registers`, read now, or, when
 * that is NULL, what `a_descriptor` names. */
void tg_sim_wgmma(float *accumulator, const int32_t *a_registers, uint64_t a_descriptor,
                  uint64_t b_descriptor, int32_t n, int32_t accumulate, int32_t flags);
void tg_sim_wgmma_fence(void);
void tg_sim_wgmma_commit(void);
void tg_sim_wgmma_wait(int32_t pending);

/* These compute in one thread. A word holds one 16-bit float in its low half, or a pair. */
float tg_sim_widen_f16(uint32_t word);                           /* cvt.f32.f16 */
float tg_sim_widen_low_bf16(uint32_t word);                      /* shl.b32 by 16 */
float tg_sim_widen_high_bf16(uint32_t word);                     /* and.b32 with 0xffff0000 */
uint32_t tg_sim_narrow_f16(float value);                         /* cvt.rn.f16.f32 */
uint32_t tg_sim_narrow_bf16(float value);                        /* cvt.rn.bf16.f32 */
uint32_t tg_sim_narrow_pair_f16(float low, float high);          /* cvt.rn.f16x2.f32 */
uint32_t tg_sim_narrow_pair_bf16(float low, float high);         /* cvt.rn.bf16x2.f32 */
uint32_t tg_sim_narrow_pair_f8e4m3(float low, float high);       /* cvt.rn.satfinite.e4m3x2.f32 */
uint32_t tg_sim_round_tf32(uint32_t bits);                       /* cvt.rna.tf32.f32 */
uint32_t tg_sim_and_or(uint32_t a, uint32_t b, uint32_t c);      /* lop3.b32 for (a & b) | c */
uint32_t tg_sim_permute_bytes(uint32_t word, uint32_t selector); /* prmt.b32, with a nibble for each byte */
float tg_sim_fast_exp2(float x);                                 /* ex2.approx.ftz.f32 */
float tg_sim_fast_reciprocal(float x);                           /* rcp.approx.ftz.f32 */
float tg_sim_fast_div(float a, float b);                         /* div.full.f32 */

typedef enum { TG_SIM_ADD, TG_SIM_SUB, TG_SIM_MUL, TG_SIM_MAX, TG_SIM_MIN, TG_SIM_FMA } TgSimPairOp;

/* add.rn, sub.rn, mul.rn, max.NaN, min.NaN or fma.rn, on f16x2 or bf16x2. Only the last uses `c`. */
uint32_t tg_sim_apply_to_pairs(int32_t op, int32_t is_bf16, uint32_t a, uint32_t b, uint32_t c);

#endif
