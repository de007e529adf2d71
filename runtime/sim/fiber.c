/* Stacks and switching between them, for the x86-64 System V calling convention. */
#include "runtime/sim/machine.h"

#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

/* Stacks are aligned to their size, so a thread finds itself from its stack pointer. They start at varied
 * depths, or all would share a few sets of the cache. */
enum { STACK_BYTES = 128 << 10, COLORS = 32, COLOR_BYTES = 64, THREAD_BYTES = 192, SAVED_REGISTERS = 6 };

_Static_assert(sizeof(TgSimThread) <= THREAD_BYTES, "a thread fits at the top of its stack");

__asm__(".pushsection .text.tg_sim_switch, \"ax\", @progbits\n"
        ".globl tg_sim_switch\n"
        ".hidden tg_sim_switch\n"
        ".type tg_sim_switch, @function\n"
        "tg_sim_switch:\n"
        "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "  mov %rsp, (%rdi)\n"
        "  mov %rsi, %rsp\n"
        "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "  ret\n"
        ".popsection\n");

static TgSimThread *thread_on(char *stack)
{
    uintptr_t color = (uintptr_t)stack / STACK_BYTES % COLORS;
    return (TgSimThread *)(stack + STACK_BYTES - THREAD_BYTES - color * COLOR_BYTES);
}

static char *stack_around(void *address)
{
    return (char *)address - (uintptr_t)address % STACK_BYTES;
}

TgSimThread *tg_sim_self(void)
{
    return thread_on(stack_around(__builtin_frame_address(0)));
}

TgSimThread *tg_sim_thread_at(const TgSimBlock *block, int index)
{
    return thread_on(block->stacks + (size_t)index * STACK_BYTES);
}

static size_t mapping_bytes(const TgSimBlock *block)
{
    return ((size_t)block->machine->most_threads + 1) * STACK_BYTES;
}

bool tg_sim_map_stacks(TgSimBlock *block)
{
    char *mapping = mmap(NULL, mapping_bytes(block), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return false;
    madvise(mapping, mapping_bytes(block), MADV_NOHUGEPAGE);
    block->mapping = mapping;
    block->stacks = stack_around(mapping + STACK_BYTES - 1);
    return true;
}

void tg_sim_unmap_stacks(TgSimBlock *block)
{
    ASAN_UNPOISON_MEMORY_REGION(block->mapping, mapping_bytes(block));
    munmap(block->mapping, mapping_bytes(block));
}

/* Leaves the stack as tg_sim_switch would, about to return into `body` as if that had been called. */
void tg_sim_prepare_fiber(TgSimThread *thread, void (*body)(void))
{
    ASAN_UNPOISON_MEMORY_REGION(stack_around(thread), STACK_BYTES);
    uintptr_t *top = (uintptr_t *)thread;
    top[-1] = 0;
    top[-2] = (uintptr_t)body;
    thread->stack_pointer = top - 2 - SAVED_REGISTERS;
}
