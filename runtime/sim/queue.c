/* Queues of asynchronous operations, which complete a commit group at a time. */
#include "runtime/sim/machine.h"

#include <stdlib.h>
#include <string.h>

void *tg_sim_enqueue(TgSimMachine *machine, TgSimQueue *queue, size_t item_bytes)
{
    if (queue->count == queue->capacity) {
        char *items = realloc(queue->items, (2 * queue->capacity + 1) * item_bytes);
        if (!items)
            tg_sim_fault(machine, "the simulation is out of host memory");
        queue->items = items;
        queue->capacity = 2 * queue->capacity + 1;
    }
    return memcpy(queue->items + queue->count++ * item_bytes, &queue->commits, sizeof queue->commits);
}

size_t tg_sim_due(const TgSimQueue *queue, size_t item_bytes, int32_t pending)
{
    size_t count = 0;
    while (count < queue->count &&
           *(const int64_t *)(queue->items + count * item_bytes) < queue->commits - pending)
        count++;
    return count;
}

void tg_sim_dequeue(TgSimQueue *queue, size_t item_bytes, size_t count)
{
    queue->count -= count;
    if (count)
        memmove(queue->items, queue->items + count * item_bytes, queue->count * item_bytes);
}
