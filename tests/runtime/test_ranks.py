"""The launchers, and ranks that go wrong. All stay on this machine."""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from launchers import THROUGH_NCCL, free_port, launch, listening_sockets, needs_mpi, process_of_rank
from safetensors.torch import load_file, save_file

# It has no kernel, so the mock driver can run it.
COPIES = """dim N in 1..64
export def main(x: i32[4, N]) -> (greatest, shared, rooted, gathered, scattered, exchanged) {
    return (
        all_reduce(x, "max"), broadcast(x), reduce(x, 1, "max"), all_gather(x), reduce_scatter(x, "max"), all_to_all(x)
    )
}
"""
SHARDED = """weight w: f32[3, 12] shard(1)
state total: f32[3, 12] shard(1)
export def step(x: f32[3, 12] shard(1)) -> (loss) {
    total = total + w * x
    return total.sum()
}
"""
ENDLESS = """const SCALE = 2
dim N in 1..64
export def main(x: f32[N]) -> (y) {
    return all_reduce(x * SCALE)
}
"""
MOCKS = {"LD_LIBRARY_PATH": str(Path(shutil.which("tgc") or ".").parent.parent / "mock")}
OUTPUT = ("--output", "out{rank}.safetensors")

needs_toolkit = pytest.mark.skipif(
    not (shutil.which("ptxas") or Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/ptxas").exists()),
    reason="needs the CUDA Toolkit",
)


@needs_mpi
def test_state_saved_at_one_world_size_opens_at_another(build):
    one, two, three = (build(SHARDED, "--world-size", str(ranks)) for ranks in (1, 2, 3))
    one.run("--random", "--repeat", 2, "--save-state", "whole.safetensors")
    two.run("--nproc", 2, "--random", "--save-state", "parts.safetensors")
    three.run("--nproc", 3, "--random", "--weights", "parts.safetensors", "--save-state", "parts.safetensors")
    assert Path("parts.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()


@needs_mpi
def test_a_rank_reads_only_its_part_of_a_checkpoint(build):
    megabytes = 128
    save_file({"w": torch.ones(1024, megabytes * 256)}, "weights.safetensors")
    source = f"weight w: f32[1024, {megabytes * 256}] shard(1)\nexport def main() {{ return w[0].sum() }}"
    # A child of this process would count its memory too.
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    model = build(source, "--world-size", "4")
    output = model.run("--nproc", 4, "--weights", "weights.safetensors", launcher=[sys.executable, "-c", measure])
    assert "tensor(32768.)" in output
    assert int(output.split()[-1]) < megabytes * 1024


@needs_mpi
def test_a_batch_must_divide_among_the_ranks(build):
    model = build("dim B in 1..9\nexport def main(x: f32[B] shard(0)) { return x.sum() }", "--world-size", "2")
    assert "--dim B=5 does not divide among 2 ranks" in model.run("--nproc", 2, "--random", "--dim", "B=5", status=1)
    save_file({"x": torch.ones(5)}, "in.safetensors")
    assert "axis 0 is split over 2 ranks" in model.run("--nproc", 2, "--input", "in.safetensors", status=1)


@needs_mpi
def test_a_fault_on_one_rank_leaves_no_results_on_another(build):
    model = build("export def main(x: f32[1]) { return all_reduce(x[tensor(rank())]) }", "--world-size", "2")
    errors = model.run("--nproc", 2, "--random", *OUTPUT, status=1)
    assert "rank 1 failed: model.tg:1" in errors
    assert not Path("out0.safetensors").exists()


@contextlib.contextmanager
def running(build, started, **env):
    """The launcher's process, once the ranks are in an endless loop of collectives."""
    save_file({"x": torch.ones(4, 8)}, "data.safetensors")
    words = ("--data", "data.safetensors", "--steps", 10**12, *started.after)
    model = build(ENDLESS, *started.options, target=started.target)
    with model.start(*words, launcher=started.before, env=env) as launcher:
        try:
            lines = []
            for line in launcher.stderr:
                if line.startswith("step 1/"):
                    break
                lines.append(line)
            else:
                pytest.fail("".join(lines))
            yield launcher
        finally:
            launcher.terminate()


@pytest.mark.parametrize("started", [launch("cpu", "nproc", 3), launch("cuda", "nproc", 2)])
def test_nproc_listens_on_loopback_alone(build, started):
    for_a_cluster = {"NCCL_SOCKET_IFNAME": "^lo", "OMPI_MCA_btl": "self,tcp"}
    with running(build, started, **for_a_cluster) as launcher:
        addresses = listening_sockets(launcher.pid)
    assert addresses
    assert all(address.is_loopback for address, _ in addresses), addresses


@pytest.mark.parametrize("started", [launch("cpu", "nproc", 3), launch("cuda", "nproc", 2), *THROUGH_NCCL])
def test_a_killed_rank_stops_the_others(build, started):
    with running(build, started) as launcher:
        os.kill(process_of_rank(launcher.pid, 1), signal.SIGKILL)
        errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode != 0
    assert "rank 1 has died" in errors


@pytest.mark.parametrize("started", [launch("cuda", "nproc", 2)])
def test_a_rank_that_is_far_ahead_of_its_gpu_still_stops(build, started):
    model = build(ENDLESS, *started.options, target="cuda")
    with model.start("--random", "--repeat", 10**12, *started.after, launcher=started.before) as launcher:
        try:
            time.sleep(6)
            os.kill(process_of_rank(launcher.pid, 1), signal.SIGKILL)
            assert "rank 1 has died" in launcher.communicate(timeout=60)[1]
        finally:
            launcher.terminate()


@pytest.mark.parametrize("started", [launch("cpu", "nproc", 3), launch("cuda", "nproc", 2)])
def test_a_stopped_rank_stops_the_others(build, started):
    with running(build, started, TG_TIMEOUT="8" if started.target == "cuda" else "4") as launcher:
        os.kill(process_of_rank(launcher.pid, 1), signal.SIGSTOP)
        errors = launcher.communicate(timeout=60)[1]
    assert launcher.returncode != 0
    assert "(TG_TIMEOUT)" in errors


@needs_mpi
def test_the_others_outlive_rank_0_to_say_that_it_died(build):
    with running(build, launch("cpu", "nproc", 3).values[0]) as launcher:
        os.kill(process_of_rank(launcher.pid, 0), signal.SIGKILL)
        errors = launcher.communicate(timeout=60)[1]
    assert errors.count("rank 0 has died") == 2


@needs_mpi
@pytest.mark.parametrize("machines", [1, 2])
def test_slurm_without_its_own_mpi(build, machines):
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": str(machines), "SLURM_JOB_ID": str(os.getpid())}
    env |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "TG_PORT": str(free_port())}
    env |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    save_file({"x": torch.ones(1)}, "in.safetensors")
    model, words = build(ENDLESS, "--world-size", "2"), ("--input", "in.safetensors")
    with model.start(*words, env=env | {"SLURM_PROCID": "1"}) as second:
        assert "tensor([4.])" in model.run(*words, env=env | {"SLURM_PROCID": "0"})
    assert second.returncode == 0


def run_by_hand(*commands, size=2, env=None, launcher=()):
    """Starts one rank for each (executable, *words) with torchrun's variables. Returns what each said on failing."""
    shared = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "MASTER_PORT": str(os.getpid()), **(env or {})}
    ranks = [
        model.start(*words, launcher=launcher, env={"RANK": str(rank), **shared})
        for rank, (model, *words) in enumerate(commands)
    ]
    errors = [rank.communicate(timeout=60)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1] * len(ranks), errors
    return errors


@needs_toolkit
def test_ranks_must_take_the_same_architecture(build):
    model = build(ENDLESS, "--world-size", "2", "--arch", "sm_80,sm_90a", target="cuda")
    by_rank = ["sh", "-c", 'MOCK_GPU=$((90 - 10 * RANK)),100 exec "$@"', "sh"]
    for errors in run_by_hand((model, "--random"), (model, "--random"), env=MOCKS, launcher=by_rank):
        assert "runs the kernels for sm_90a" in errors and "runs the kernels for sm_80" in errors


def test_wrong_launches(build):
    model, other = build(ENDLESS, "--world-size", "2"), build(ENDLESS, "--world-size", "2", "-DSCALE=3")
    assert "start it with --nproc 2, mpirun, srun or torchrun" in model.run("--random", status=1)
    assert "built for 2 ranks, but 3 were started" in run_by_hand((model, "--random"), size=3)[0]
    assert "rank 1 did not arrive within 1 s" in run_by_hand((model, "--random"), env={"TG_TIMEOUT": "1"})[0]
    for errors in run_by_hand((model, "--random"), (other, "--random")):
        assert "the ranks disagree: rank 0 runs build" in errors


@needs_mpi
def test_a_rank_that_dies_inside_mpi_init_stops_the_others(build):
    """Open MPI ends a process that is told to use a component that does not exist."""
    model = build(ENDLESS, "--world-size", "2")
    spoiling = ["sh", "-c", '[ $RANK = 0 ] || export OMPI_MCA_shmem=none; exec "$@"', "sh"]
    assert "rank 1 has died" in run_by_hand((model, "--random"), (model, "--random"), launcher=spoiling)[0]


@needs_mpi
def test_a_missing_mpi_library_is_named(build):
    errors = build(ENDLESS, "--world-size", "2").run(
        "--random", "--nproc", 2, status=1, env={"TG_MPI_LIBRARY": "libnone.so"}
    )
    assert "need MPI, which can't be loaded (libnone.so" in errors


@needs_toolkit
@pytest.mark.skipif(not Path(MOCKS["LD_LIBRARY_PATH"], "libnccl.so.2").exists(), reason="needs the whole build")
class TestWithMockNccl:
    @pytest.fixture
    def model(self, build):
        return build(COPIES, "--world-size", "2", target="cuda")

    @staticmethod
    def check_values(x):
        for rank, part in enumerate(x.chunk(2)):
            expected = {"greatest": x, "shared": x, "rooted": x * rank, "gathered": x.repeat(2, 1)}
            expected |= {"scattered": part, "exchanged": part.repeat(2, 1)}
            torch.testing.assert_close(load_file(f"out{rank}.safetensors"), expected)

    def test_nproc(self, model):
        save_file({"x": (x := torch.randint(-99, 99, (4, 3), dtype=torch.int32))}, "in.safetensors")
        model.run("--nproc", 2, "--input", "in.safetensors", *OUTPUT, "--repeat", 3, env=MOCKS | {"TG_GRAPHS": "2"})
        self.check_values(x)

    def test_slurm_on_two_machines(self, model):
        save_file({"x": (x := torch.randint(-99, 99, (4, 3), dtype=torch.int32))}, "in.safetensors")
        env = MOCKS | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0"}
        env |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2],127.0.0.9", "TG_PORT": str(free_port())}
        words = ("--input", "in.safetensors", *OUTPUT)
        with model.start(*words, env=env | {"SLURM_PROCID": "1"}) as second:
            model.run(*words, env=env | {"SLURM_PROCID": "0"})
        assert second.returncode == 0
        self.check_values(x)

    def test_other_sizes(self, model):
        for errors in run_by_hand((model, "--random", "--dim", "N=3"), (model, "--random", "--dim", "N=5"), env=MOCKS):
            assert "rank 0 calls 'main' with N = 3, but rank 1 calls 'main' with N = 5" in errors

    def test_ranks_must_all_use_graphs_or_none(self, model):
        differing = ["sh", "-c", 'TG_GRAPHS=$RANK exec "$@"', "sh"]
        for errors in run_by_hand((model, "--random"), (model, "--random"), env=MOCKS, launcher=differing):
            assert "rank 0 starts NCCL with TG_GRAPHS=0, but rank 1 starts NCCL" in errors

    def test_an_asynchronous_error_aborts_every_rank(self, model):
        errors = model.run("--nproc", 2, "--random", status=1, env=MOCKS | {"MOCK_NCCL_FAILS": "1"})
        assert errors.count("NCCL failed on rank 1: system error: planted") == 2
        assert errors.count(" aborts\n") == 2

    def test_a_missing_library_is_named(self, model):
        errors = model.run("--nproc", 2, "--random", status=1, env=MOCKS | {"TG_NCCL_LIBRARY": "libnone.so"})
        assert "need NCCL, which can't be loaded (libnone.so" in errors

    def test_timing(self, model):
        output = model.run("--nproc", 2, "--random", "--bench", "--profile", env=MOCKS)
        assert output.count("main: 1000.0 us median") == 1
        assert "all_to_all (model.tg:" in output
