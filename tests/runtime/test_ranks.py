"""Several ranks: each collective's values, the launchers, and ranks that go wrong. All stay on this machine."""

import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

COLLECTIVES = """dim N in 0..1000000
export def main(x: f32[12, N], k: i32[12], h: bf16[12]) -> (
    total, product, greatest, least, mean, wrapped, halves, shared, rooted, gathered, scattered, exchanged
) {
    return (
        all_reduce(x), all_reduce(x, "prod"), all_reduce(x, "max"), all_reduce(k, "min"), all_reduce(x, "avg"),
        all_reduce(k), all_reduce(h), broadcast(x, 1), reduce(x, 1), all_gather(x), reduce_scatter(x), all_to_all(x),
    )
}
"""
# It has no kernel, so the mock driver can run it.
COPIES = """dim N in 1..64
export def main(x: f32[4, N]) -> (greatest, shared, rooted, gathered, scattered, exchanged) {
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
MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_rmaps_base_oversubscribe": "1"}
LOOPBACK = {
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}
RANK_FILES = ("--input", "in{rank}.safetensors", "--output", "out{rank}.safetensors")

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs MPI")
needs_toolkit = pytest.mark.skipif(
    not (shutil.which("ptxas") or Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/ptxas").exists()),
    reason="needs the CUDA Toolkit",
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def check_collectives(model, ranks, length, *words, **options):
    torch.manual_seed(0)
    x = torch.randint(-9, 9, (ranks, 12, length)).float() * ranks
    k = torch.randint(2**30, 2**31, (ranks, 12), dtype=torch.int32)
    h = torch.randint(-9, 9, (ranks, 12)).bfloat16()
    for rank in range(ranks):
        save_file({"x": x[rank], "k": k[rank], "h": h[rank]}, f"in{rank}.safetensors")
    model.run(*RANK_FILES, "--repeat", 3, *words, **options)
    for rank in range(ranks):
        expected = {
            "total": x.sum(0),
            "product": x.prod(0),
            "greatest": x.amax(0),
            "least": k.amin(0),
            "mean": x.sum(0) / ranks,
            "wrapped": k.sum(0).int(),
            "halves": h.sum(0),
            "shared": x[1],
            "rooted": x.sum(0) * (rank == 1),
            "gathered": x.flatten(0, 1),
            "scattered": x.sum(0).chunk(ranks)[rank],
            "exchanged": x.chunk(ranks, 1)[rank].flatten(0, 1),
        }
        torch.testing.assert_close(load_file(f"out{rank}.safetensors"), expected, rtol=0, atol=0)


@needs_mpi
@pytest.mark.parametrize(
    ("target", "ranks", "length"), [("cpu", 2, 50000), ("cpu", 2, 0), ("cuda-sim", 3, 5), ("cpu", 4, 1)]
)
def test_collectives_on_the_host(build, target, ranks, length):
    check_collectives(build(COLLECTIVES, "--world-size", str(ranks), target=target), ranks, length, "--nproc", ranks)


@pytest.mark.parametrize("mpirun", ["mpirun.openmpi", "mpirun.mpich"])
def test_either_mpi(build, mpirun):
    if not shutil.which(mpirun):
        pytest.skip(f"needs {mpirun}")
    env = MPI | LOOPBACK | {"HYDRA_IFACE": "lo", "UCX_TLS": "self,sm"}
    check_collectives(build(COLLECTIVES, "--world-size", "2"), 2, 7, launcher=[mpirun, "-n", 2], env=env)


@pytest.mark.gpu
@pytest.mark.parametrize("launcher", ["nproc", pytest.param("mpirun", marks=needs_mpi), "torchrun"])
def test_collectives_through_nccl(build, launcher):
    own_host = ["sh", "-c", 'NCCL_HOSTID=host$RANK$OMPI_COMM_WORLD_RANK$PMI_RANK exec "$@"', "sh"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    launchers = {
        "nproc": [],
        "mpirun": ["mpirun", "-n", 2, *own_host],
        "torchrun": [*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *own_host],
    }
    env = MPI | LOOPBACK | {"TG_GRAPHS": "2", "TG_TIMEOUT": "60"}
    for library in Path(torch.__file__).parent.parent.glob("nvidia/nccl/lib/libnccl.so.2"):
        env["TG_NCCL_LIBRARY"] = str(library)
    words = [] if launchers[launcher] else ["--nproc", 2]
    model = build(COLLECTIVES, "--world-size", "2", target="cuda")
    check_collectives(model, 2, 1000, *words, launcher=launchers[launcher], env=env)


@needs_mpi
def test_state_saved_at_one_world_size_opens_at_another(build):
    one, two, three = (build(SHARDED, "--world-size", str(ranks)) for ranks in (1, 2, 3))
    one.run("--random", "--repeat", 2, "--save-state", "whole.safetensors")
    two.run("--nproc", 2, "--random", "--save-state", "parts.safetensors")
    three.run("--nproc", 3, "--random", "--weights", "parts.safetensors", "--save-state", "parts.safetensors")
    assert Path("parts.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()


def descendants(pid):
    children = [
        int(word) for task in Path(f"/proc/{pid}/task").iterdir() for word in (task / "children").read_text().split()
    ]
    return [pid, *(each for child in children for each in descendants(child))]


@needs_mpi
@pytest.mark.parametrize(
    ("sent", "message"),
    [(signal.SIGKILL, "rank 1 has died"), (signal.SIGSTOP, "(TG_TIMEOUT)")],
    ids=["killed", "stopped"],
)
def test_a_lost_rank_stops_the_others(build, sent, message):
    save_file({"x": torch.ones(4, 8)}, "data.safetensors")
    words = ("--nproc", 3, "--data", "data.safetensors", "--steps", 10**12)
    with build(ENDLESS, "--world-size", "3").start(*words, env={"TG_TIMEOUT": "4"}) as launcher:
        try:
            assert launcher.stderr.readline().startswith("step 1/")
            for pid in descendants(launcher.pid):
                variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
                if b"OMPI_COMM_WORLD_RANK=1" in variables or b"PMI_RANK=1" in variables:
                    os.kill(pid, sent)
            errors = launcher.communicate(timeout=60)[1]
        finally:
            launcher.terminate()
    assert launcher.returncode != 0
    assert message in errors


def run_by_hand(*commands, size=2, env=None):
    """Starts one rank for each (executable, *words) with torchrun's variables. Returns what each said on failing."""
    shared = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "MASTER_PORT": str(os.getpid()), **(env or {})}
    ranks = [model.start(*words, env={"RANK": str(rank), **shared}) for rank, (model, *words) in enumerate(commands)]
    errors = [rank.communicate(timeout=60)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1] * len(ranks), errors
    return errors


def test_wrong_launches(build):
    model, other = build(ENDLESS, "--world-size", "2"), build(ENDLESS, "--world-size", "2", "-DSCALE=3")
    assert "start it with --nproc 2, mpirun, srun or torchrun" in model.run("--random", status=1)
    assert "built for 2 ranks, but 3 were started" in run_by_hand((model, "--random"), size=3)[0]
    assert "rank 1 did not arrive within 1 s" in run_by_hand((model, "--random"), env={"TG_TIMEOUT": "1"})[0]
    for errors in run_by_hand((model, "--random"), (other, "--random")):
        assert "the ranks disagree: rank 0 runs build" in errors
    assert "need MPI, whose mpirun can't be started" in model.run("--random", "--nproc", 2, status=1, env={"PATH": "."})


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
        save_file({"x": (x := torch.randn(4, 3))}, "in.safetensors")
        model.run(
            "--nproc", 2, "--input", "in.safetensors", *RANK_FILES[2:], "--repeat", 3, env=MOCKS | {"TG_GRAPHS": "2"}
        )
        self.check_values(x)

    def test_slurm_on_two_machines(self, model):
        save_file({"x": (x := torch.randn(4, 3))}, "in.safetensors")
        env = MOCKS | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0"}
        env |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2],127.0.0.9", "TG_PORT": str(free_port())}
        words = ("--input", "in.safetensors", *RANK_FILES[2:])
        with model.start(*words, env=env | {"SLURM_PROCID": "1"}) as second:
            model.run(*words, env=env | {"SLURM_PROCID": "0"})
        assert second.returncode == 0
        self.check_values(x)

    def test_other_sizes(self, model):
        for errors in run_by_hand((model, "--random", "--dim", "N=3"), (model, "--random", "--dim", "N=5"), env=MOCKS):
            assert "rank 0 calls 'main' with N = 3, but rank 1 calls 'main' with N = 5" in errors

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
