/* What a kernel's threads do to find their place, meet, and move data. It is all written over the device's
 * table of operations, so it is the same code on a GPU and in the simulation. */
#ifndef TG_BACKEND_GPU_INTRINSICS_H
#define TG_BACKEND_GPU_INTRINSICS_H

#include "backend/emit/launch.h"

static inline int warp_size(const Gen *g)
{
    return g->target.warp_size;
}

/* Each of these numbers is an i32. */
Value gpu_thread(Gen *g);
Value gpu_lane(Gen *g);
Value gpu_block(Gen *g);
Value gpu_block_count(Gen *g);

/* Gives a value that is the same in all lanes in a form that ptxas knows to be so. */
Value gpu_uniform(Gen *g, Value value);
Value gpu_uniform_warp(Gen *g); /* the warp's number in its block */

/* With programmatic dependent launch, this lets the next kernel start and waits until the one before has
 * ended. Every thread calls it before it touches anything but shared memory and constant arguments. */
void gpu_grid_dependency_wait(Emitter *e);

/* Does the same, and lets the next kernel start even before the wait ends. That suits a kernel which leaves
 * it room.
 */
void gpu_grid_dependency_wait_eagerly(Emitter *e);

void gpu_sync(Emitter *e);                       /* the whole block, on barrier 0 */
void gpu_barrier(Gen *g, Value id, int threads); /* arrives and waits */
void gpu_barrier_arrive(Gen *g, Value id, int threads);
void gpu_warp_sync(Gen *g); /* without shuffles, the whole block calls it */
void gpu_fence(Gen *g);     /* orders this thread's global accesses, as the whole device sees them */
void gpu_yield(Gen *g);     /* in each round of a loop that waits for another thread */

/* Adds 1 to an i32, and gives what it was. One thread of a block calls it. A GPU promises no order among
 * blocks, so a block may wait without end only for work with a lower ticket, whose holder is sure to be
 * running. */
Value gpu_take_ticket(Gen *g, Memory counters, Value index);

/* All lanes call these, and on a target without shuffles all threads of the block. The value may have any
 * type. */
Value gpu_shuffle(Gen *g, Value value, Value lane);
Value gpu_shuffle_xor(Gen *g, Value value, int mask);
Value gpu_ballot(Gen *g, Value condition);

enum { MAX_PARTNERS = 8 };

/* Makes one step of a butterfly: takes some low bits out of `*mask`, and gives the values of the threads
 * whose numbers differ from this one's only in those. Returns how many there are. Item i and item i + count /
 * 2 must be combined first, for all the threads to get the same bits. Without shuffles, the mask may reach
 * over the whole block. */
int gpu_partners(Gen *g, Value value, int *mask, Value partners[MAX_PARTNERS]);

/* Gives each lane the total over the lanes whose numbers differ from its own only in the bits of `mask`. */
Value gpu_reduce_lanes(Gen *g, Op op, Value value, int mask);

/* Has a value of 32-bit elements computed by this point, and gives it back. */
Value gpu_pin(Gen *g, Value value);

/* Reserves shared memory, and returns its address, an i32. */
Value gpu_shared(Emitter *e, int bytes, int alignment);

/* Takes so much more shared memory that an SM has room for only `blocks` of this launch. A block that starts
 * early goes wherever there is room first, so without this some SMs get several and others none. */
void gpu_limit_occupancy(Emitter *e, int blocks);

/* A place is aligned to the value's size or to 16 bytes. Any type but i1 will do. */
Value shared_load(Gen *g, VectorType type, SharedPlace place);
void shared_store(Gen *g, SharedPlace place, Value value);
Value gpu_shared_load(Gen *g, VectorType type, Value address, int offset);
void gpu_shared_store(Gen *g, Value address, int offset, Value value);

/* Starts a cp.async of 4, 8 or 16 aligned bytes, which are zeros where the place's mask is false. */
void gpu_copy_async(Gen *g, Value target, Memory memory, Place place, int bytes);

/* Reads only the first `read` bytes, and zeroes the rest. That takes has_async_copy, unless it reads all. */
void gpu_copy_part_async(Gen *g, Value target, Memory memory, Place place, int bytes, Value read);

/* All threads of the cluster call it once its mbarriers are initialized, and before any is used. */
void mbarrier_publish(Emitter *e);

/* A mailbox hands values to other blocks of the cluster by st.async. Unlike a cluster barrier, it waits for
 * no other memory access. It is used once, and every block of the cluster gets as many bytes. */
typedef struct {
    Value barrier;
} Mailbox;

Mailbox mailbox_open(Emitter *e, int bytes);
void mailbox_send(Gen *g, Mailbox mailbox, SharedPlace place, Value message);
void mailbox_wait(Gen *g, Mailbox mailbox);

#endif
