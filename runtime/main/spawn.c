/* --nproc: starts the ranks on this machine, and keeps their traffic on it. */
#include "runtime/main/job.h"

#include "runtime/host.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* After one rank has failed, the others get this long to say why and end by themselves. */
enum { GRACE_SECONDS = 5, POLL_MICROSECONDS = 10000, NUMBER_BYTES = 24 };

/* Each keeps a value that the user has set. */
static const char *const SETTINGS[][2] = {
    {"NCCL_SOCKET_IFNAME", "=lo"},
    {"NCCL_IB_DISABLE", "1"},
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "^tcp,openib,ofi,uct,usnic"},
    {"OMPI_MCA_oob_tcp_if_include", "lo"},
    {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
    {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
    {"OMPI_MCA_hwloc_base_binding_policy", "none"},
    {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
    {"HYDRA_IFACE", "lo"},
    {"UCX_TLS", "self,sm"},
};

static void set_number(const char *name, int64_t value)
{
    char text[NUMBER_BYTES];
    snprintf(text, sizeof text, "%" PRId64, value);
    setenv(name, text, true);
}

/* Only MPI's own launcher can start its ranks. */
static TgStatus become_mpirun(int ranks, int argc, char **argv, TgError *error)
{
    char self[PATH_MAX], count[NUMBER_BYTES];
    if (!realpath("/proc/self/exe", self))
        return TG_FAIL(error, TG_ERROR_FILE, "cannot find this program's own file: %s", strerror(errno));
    snprintf(count, sizeof count, "%d", ranks);
    char *start[] = {"mpirun", "-n", count, self};
    char **words = calloc(sizeof start / sizeof *start + (size_t)argc, sizeof *words);
    if (!words)
        return TG_NO_MEMORY(error);
    memcpy(mempcpy(words, start, sizeof start), argv + 1, ((size_t)argc - 1) * sizeof *argv);
    unsetenv("RANK");
    execvp(words[0], words);
    tg_say(
        error,
        "this program's collectives need MPI, whose mpirun can't be started (%s); install Open MPI or MPICH",
        strerror(errno));
    free(words);
    return TG_ERROR_DEVICE;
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
    set_number("TG_WORLD_SIZE", ranks);
    signal(SIGCHLD, SIG_DFL);
    int failed_rank = TG_NONE;
    for (int rank = 0; rank < ranks && failed_rank == TG_NONE && !*is_rank; rank++) {
        set_number("TG_RANK", rank);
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

TgStatus tg_job_spawn(const TgJob *job, int argc, char **argv, bool *is_rank, TgError *error)
{
    int ranks = tg_world_size(job->image);
    if (job->options.nproc && job->options.nproc != ranks)
        return TG_FAIL(error, TG_ERROR_ARGUMENT,
                       "this program was built for %d rank%s; for --nproc %" PRId64
                       ", build it with --world-size %" PRId64,
                       ranks, ranks > 1 ? "s" : "", job->options.nproc, job->options.nproc);
    *is_rank = job->options.nproc <= 1 || getenv("TG_JOB");
    if (*is_rank)
        return TG_OK;
    set_number("TG_JOB", getpid());
    for (size_t i = 0; i < sizeof SETTINGS / sizeof *SETTINGS; i++)
        setenv(SETTINGS[i][0], SETTINGS[i][1], false);
    return job->image->target == TG_TARGET_CUDA ? fork_ranks(ranks, is_rank, error)
                                                : become_mpirun(ranks, argc, argv, error);
}
