/* The simulated GPU. Each of its threads is a fiber that runs until it must wait for another. */
#ifndef TG_RUNTIME_SIM_MACHINE_H
#define TG_RUNTIME_SIM_MACHINE_H

#include "runtime/call/context.h"
#include "runtime/sim/abi.h"

enum {
    TG_SIM_HOPPER = 90,
    TG_SIM_WARP = 32,
    TG_SIM_WARPGROUP = 128,
    TG_SIM_MOST_THREADS = 1024,
    TG_SIM_MOST_WARPS = TG_SIM_MOST_THREADS / TG_SIM_WARP,
    TG_SIM_MOST_CLUSTER = 16,
    TG_SIM_MOST_SMS = 256,
    TG_SIM_MOST_RESIDENTS = 16, /* clusters */
    TG_SIM_NAMED_BARRIERS = 16,
    TG_SIM_MOST_MBARRIERS = 128,
    TG_SIM_WORD = 4,  /* the bytes of shared memory that one TgSimWord describes */
    TG_SIM_CHUNK = 16 /* the bytes that a swizzle moves together */
};

typedef struct TgSimThread TgSimThread;
typedef struct TgSimBlock TgSimBlock;
typedef struct TgSimMachine TgSimMachine;

/* For each warp of a block, its last wait at an mbarrier that is sure to have come before. */
typedef struct {
    uint32_t times[TG_SIM_MOST_WARPS];
} TgSimClock;

/* Threads that wait until enough others have come. */
typedef struct {
    TgSimThread *waiters;
    int count, wanted;
    const char *operation;
} TgSimMeeting;

/* Asynchronous operations in the order of issue. Each starts with the int64_t number of its commit group. */
typedef struct {
    char *items;
    size_t count, capacity;
    int64_t commits;
} TgSimQueue;

struct TgSimThread {
    void *stack_pointer;
    TgSimBlock *block;
    TgSimThread *next; /* among those that wait for the same thing */
    int index;
    const char *waits_at; /* for the report of a deadlock; NULL once the thread has exited */
    int waits_at_number;  /* or TG_NONE */
    void *operands;       /* of the warp-wide or warpgroup-wide operation that it is in */
    bool has_wgmma_fence;
    TgSimQueue copies;
};

typedef struct {
    int32_t offset, count, pending, phase;
    int32_t seen_phases;   /* that a thread has waited for */
    int32_t remote_phases; /* up to the last in which another block arrived */
    int64_t bytes;         /* expected and not yet delivered */
    TgSimThread *waiters;
    TgSimClock arrived, completed; /* what its arrivals and copies follow: now, and when a phase last ended */
    TgSimClock passed;             /* the waits that have passed it */
} TgSimMbarrier;

/* What is in flight at a word of shared memory. */
typedef struct {
    uint32_t fence; /* the block's fence with this number is the first after the last ordinary store */
    uint16_t readers;
    bool is_awaited; /* an asynchronous copy will write it */
    bool is_mbarrier;
} TgSimWord;

typedef struct TgSimCluster {
    TgSimBlock *blocks[TG_SIM_MOST_CLUSTER];
    TgSimMeeting meeting;
    int running_blocks;
    bool has_met;
} TgSimCluster;

struct TgSimBlock {
    TgSimMachine *machine;
    TgSimBlock *next;       /* among all that the machine has made */
    char *mapping, *stacks; /* the threads lie at the tops of their stacks */
    char *shared;
    TgSimWord *words;
    TgSimQueue deliveries; /* that will complete on one of its mbarriers */
    TgSimQueue wgmmas[TG_SIM_MOST_THREADS / TG_SIM_WARPGROUP];

    /* The rest starts anew with each block of a launch. */
    struct TgSimLife {
        TgSimCluster *cluster; /* NULL while the block is free; else that of the cluster's first block */
        TgSimCluster own_cluster;
        int32_t index;
        int running_threads, mbarrier_count;
        uint32_t fences;
        bool has_grid_wait;
        TgSimMeeting warps[TG_SIM_MOST_WARPS];
        TgSimMeeting warpgroups[TG_SIM_MOST_THREADS / TG_SIM_WARPGROUP];
        TgSimMeeting barriers[TG_SIM_NAMED_BARRIERS];
        TgSimClock clocks[TG_SIM_MOST_WARPS], barrier_clocks[TG_SIM_NAMED_BARRIERS], cluster_clock;
    } life;
    TgSimMbarrier mbarriers[TG_SIM_MOST_MBARRIERS];
};

/* Global memory that a launch may touch. */
typedef struct {
    char *address;
    int64_t bytes;
    const TgBuffer *buffer; /* NULL for the faults */
    bool is_written, is_constant;
} TgSimRegion;

/* A tensor map with its sizes evaluated. Axes past its rank have one element. */
typedef struct {
    const TgSimRegion *region;
    char *address; /* NULL if the map has no elements */
    int rank, swizzle_bytes, box_bytes;
    int64_t sizes[TG_MAX_MAP_RANK], strides[TG_MAX_MAP_RANK];
    int32_t box[TG_MAX_MAP_RANK];
    bool rounds_to_tf32;
} TgSimMap;

struct TgSimMachine {
    TgContext *context;
    uint64_t random;
    int capability; /* 90 for sm_90a, and 0 for AMD's GPUs */
    int warp_size;
    int most_threads, most_shared_bytes; /* of any kernel, which each block has room for */
    TgSimBlock *blocks;
    TgSimThread **runnable;
    TgSimRegion *regions; /* parallel to the step's arguments; those of sizes are empty */
    TgSimMap *maps;       /* parallel to the step's arguments */
    void *stack_pointer;  /* the scheduler's, while a thread runs */

    /* The launch in progress. */
    const TgStep *step;
    const TgKernel *kernel;
    int32_t block_count;
    int resident_clusters;
    size_t runnable_count;
    TgSimThread *current; /* NULL in the scheduler */
    TgSimThread *spinners;
    TgSimThread *held[TG_SIM_MOST_RESIDENTS]; /* one for each cluster that has just taken a ticket */
    int held_count;
    int64_t progress; /* counts what may end a spin loop */
    bool has_grid_wait;
    TgStatus status;
    TgError *error;
};

/* ---- fiber.c */

/* The thread whose stack this call is on. */
TgSimThread *tg_sim_self(void);
TgSimThread *tg_sim_thread_at(const TgSimBlock *block, int index);
bool tg_sim_map_stacks(TgSimBlock *block);
void tg_sim_unmap_stacks(TgSimBlock *block);

/* Makes the thread start in `body`, which never returns, when it is next switched to. */
void tg_sim_prepare_fiber(TgSimThread *thread, void (*body)(void));
void tg_sim_switch(void **saved_stack_pointer, void *stack_pointer);

/* ---- schedule.c */

TgStatus tg_sim_run_grid(TgSimMachine *machine);
void tg_sim_free_blocks(TgSimMachine *machine);

/* Ends the launch. Called by a thread, it never returns; called by the scheduler, it does. */
__attribute__((format(printf, 2, 3))) void tg_sim_fault(TgSimMachine *machine, const char *format, ...);

/* Sleeps until the list is woken. */
void tg_sim_sleep(TgSimThread *thread, TgSimThread **list, const char *what, int number);
void tg_sim_wake(TgSimThread **list);

/* ---- streams.c */

/* Faults where two launches of the bound call share memory and no event orders them. */
TgStatus tg_sim_check_streams(const TgContext *context, TgError *error);

/* ---- sync.c */

static inline int tg_sim_warp_size(void)
{
    return tg_sim_self()->block->machine->warp_size;
}

/* tg_sim_converge runs an operation of a whole warp or warpgroup. It waits for the other threads, all of
 * which must be at `operation`. The last to arrive runs `act`, unless that is NULL, with the `operands` of
 * each. */
typedef void (*TgSimAction)(TgSimBlock *block, int first_thread, void **operands);
void tg_sim_converge(int size, const char *operation, void *operands, TgSimAction act);

void tg_sim_require(TgSimMachine *machine, int capability, const char *operation);

/* Returns another block of the cluster, which must be running. */
TgSimBlock *tg_sim_peer(TgSimBlock *block, int32_t rank);

TgSimClock *tg_sim_clock(const TgSimThread *thread);
void tg_sim_join_clock(TgSimClock *clock, const TgSimClock *other);

/* A warp whose time is later in `clock` than in `other`, or TG_NONE. */
int tg_sim_warp_ahead(const TgSimClock *clock, const TgSimClock *other);

/* ---- mbarrier.c */

/* Returns the mbarrier for an arrival or a copy of the running thread. The phase cannot end without that, so
 * the mbarrier takes in the thread's vector clock. */
TgSimMbarrier *tg_sim_signal_mbarrier(TgSimBlock *block, int32_t offset);
void tg_sim_advance_mbarrier(TgSimBlock *block, TgSimMbarrier *barrier, int arrivals,
                             int64_t delivered_bytes);

/* ---- memory.c */

typedef enum { TG_SIM_LOAD, TG_SIM_STORE, TG_SIM_ASYNC_LOAD, TG_SIM_ASYNC_STORE } TgSimUse;

/* Checks a use of shared memory by `operation`, and notes it. An asynchronous one lasts until it is released.
 */
char *tg_sim_use_shared(TgSimBlock *block, int32_t offset, int32_t bytes, int32_t alignment, TgSimUse use,
                        const char *operation);
void tg_sim_release_shared(TgSimBlock *block, int32_t offset, int32_t bytes, TgSimUse use);

/* Checks that the running thread may read or write the region at this time. */
void tg_sim_use_region(TgSimBlock *block, const TgSimRegion *region, bool writes);

/* A swizzle of 32, 64 or 128 bytes flips the low bits of a chunk's number by those of its 128-byte row. */
static inline int32_t tg_sim_swizzle(int32_t offset, int swizzle_bytes)
{
    return swizzle_bytes ? offset ^ (offset >> 3 & (swizzle_bytes - TG_SIM_CHUNK)) : offset;
}

/* ---- copy.c and map.c */

/* Returns room for one more item, with its commit group filled in. */
void *tg_sim_enqueue(TgSimMachine *machine, TgSimQueue *queue, size_t item_bytes);

/* The number of items that must complete to leave at most `pending` groups. */
size_t tg_sim_due(const TgSimQueue *queue, size_t item_bytes, int32_t pending);
void tg_sim_dequeue(TgSimQueue *queue, size_t item_bytes, size_t count);

/* Completes the copies into the block whose mbarriers have waiters, and says if there were any. */
bool tg_sim_deliver(TgSimBlock *block);
void tg_sim_finish_copies(TgSimThread *thread);

/* Faults where cuTensorMapEncodeTiled would refuse the map, or it reaches outside its buffer. */
void tg_sim_make_map(TgSimMachine *machine, const TgTensorMap *source, const TgSimRegion *region,
                     TgSimMap *map);

/* Copies a box from global memory to the shared memory at `offset`. */
void tg_sim_load_box(TgSimBlock *block, int32_t offset, const TgSimMap *map, const int32_t *corner);

#endif
