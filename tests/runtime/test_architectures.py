"""A binary for several architectures gives the same results from the same files, whichever of them runs."""

import pytest
import torch
from safetensors.torch import load_file, save_file

SOURCE = """
weight w: bf16[96, 128]
state total: f32[40, 96]

export def step(x: bf16[40, 128]) {
    total = total + linear(x, w).float()
    return total.sum()
}
"""
WITHOUT_AVX512 = {"GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F"}


def check_runs(*runs):
    """Each run is a binary, its environment and the architecture that it must take. They hand the state on."""
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-1, 2, (rows, 128), generator=generator).bfloat16() for rows in (40, 96))
    save_file({"x": x}, "x.safetensors")
    save_file({"w": w}, "w.safetensors")
    save_file({"total": torch.ones(40, 96)}, "state0.safetensors")
    for number, (binary, env, arch) in enumerate(runs, 1):
        words = [
            "--input",
            "x.safetensors",
            "--weights",
            "w.safetensors",
            "--weights",
            f"state{number - 1}.safetensors",
        ]
        report = binary.run(*words, "--save-state", f"state{number}.safetensors", "--bench", env=env)
        assert report.endswith(f", as {arch}\n")
        assert torch.equal(load_file(f"state{number}.safetensors")["total"], 1 + number * (x.float() @ w.float().T))


def test_a_processor_takes_its_widest_vectors(build):
    binary = build(SOURCE, "--arch", "x86-64-v3,x86-64-v4")
    best = "x86-64-v4" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "x86-64-v3"
    check_runs((binary, {}, best), (binary, WITHOUT_AVX512, "x86-64-v3"), (binary, {}, best))


@pytest.mark.gpu
def test_a_gpu_takes_the_latest_that_it_runs(build):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the choices are those of Hopper")
    lists = {"sm_90a": "sm_80,sm_90a,sm_90", "sm_86": "sm_80,sm_86", "sm_80": "sm_80,sm_120"}
    check_runs(*((build(SOURCE, "--arch", archs, target="cuda"), {}, arch) for arch, archs in lists.items()))
