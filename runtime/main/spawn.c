/* --nproc: starts the ranks on this machine, and keeps their traffic on it. */
#include "runtime/main/job.h"

#include "runtime/host.h"

#include <errno.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* After one rank has failed, the others get this long to say why and end by themselves. */
enum { GRACE_SECONDS = 5, POLL_MICROSECONDS = 10000 };

/* NCCL would listen on the machine's network, or wherever settings that are meant for a cluster say. */
static void keep_nccl_on_loopback(void)
{
    setenv("NCCL_SOCKET_IFNAME", "=lo", true);
    setenv("NCCL_NET", "Socket", true);
    setenv("NCCL_IB_DISABLE", "1", true);
    setenv("NCCL_OOB_NET_ENABLE", "0", true);
    unsetenv("NCCL_COMM_ID");
    unsetenv("NCCL_RAS_ADDR");
}

static void share_processors(int ranks)
{
    cpu_set_t allowed;
    if (!getenv("TG_NUM_THREADS") && sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        tg_set_variable("TG_NUM_THREADS", CPU_COUNT(&allowed) > ranks ? CPU_COUNT(&allowed) / ranks : 1);
}

static void note_end(pid_t *children, int ranks, pid_t child, int how, int *failed_rank, TgError *error)
{
    int rank = 0;
    while (rank < ranks && children[rank] != child)
        rank++;
    children[rank] = 0;
    if (rank == ranks || how == 0 || *failed_rank != TG_NONE)
        return;
    *failed_rank = rank;
    if (WIFSIGNALED(how))
        tg_say(error, "rank %d was killed: %s", rank, strsignal(WTERMSIG(how)));
    else
        tg_say(error, "rank %d ended with status %d", rank, WEXITSTATUS(how));
}

/* `children` has one more element than there are ranks. */
static TgStatus await_ranks(pid_t *children, int ranks, int failed_rank, TgError *error)
{
    double deadline = 0;
    for (;;) {
        int how;
        pid_t child = waitpid(-1, &how, failed_rank == TG_NONE ? 0 : WNOHANG);
        if (child < 0 && errno != EINTR)
            return failed_rank == TG_NONE ? TG_OK : TG_ERROR_DEVICE;
        if (child > 0)
            note_end(children, ranks, child, how, &failed_rank, error);
        if (child != 0)
            continue;
        deadline = deadline > 0 ? deadline : tg_host_seconds() + GRACE_SECONDS;
        for (int rank = 0; rank < ranks && tg_host_seconds() > deadline; rank++)
            if (children[rank] > 0)
                kill(children[rank], SIGKILL);
        usleep(POLL_MICROSECONDS);
    }
}

static TgStatus fork_ranks(int ranks, bool *is_rank, TgError *error)
{
    pid_t *children = calloc((size_t)ranks + 1, sizeof *children);
    if (!children)
        return TG_NO_MEMORY(error);
    tg_set_variable("TG_WORLD_SIZE", ranks);
    signal(SIGCHLD, SIG_DFL);
    int failed_rank = TG_NONE;
    for (int rank = 0; rank < ranks && failed_rank == TG_NONE && !*is_rank; rank++) {
        tg_set_variable("TG_RANK", rank);
        children[rank] = fork();
        *is_rank = children[rank] == 0;
        if (children[rank] < 0) {
            tg_say(error, "cannot start rank %d: %s", rank, strerror(errno));
            failed_rank = rank;
        }
    }
    if (*is_rank)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    TgStatus status = *is_rank ? TG_OK : await_ranks(children, ranks, failed_rank, error);
    free(children);
    return status;
}

TgStatus tg_job_spawn(const TgJob *job, bool *is_rank, TgError *error)
{
    int ranks = tg_world_size(job->image);
    if (job->options.nproc && job->options.nproc != ranks)
        return TG_FAIL(error, TG_ERROR_ARGUMENT,
                       "this program was built for %d rank%s; for --nproc %" PRId64
                       ", build it with --world-size %" PRId64,
                       ranks, ranks > 1 ? "s" : "", job->options.nproc, job->options.nproc);
    *is_rank = job->options.nproc <= 1;
    if (*is_rank)
        return TG_OK;
    tg_set_variable("TG_JOB", getpid());
    keep_nccl_on_loopback();
    share_processors(ranks);
    return fork_ranks(ranks, is_rank, error);
}
