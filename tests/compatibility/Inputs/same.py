"""same.py GOT WANT: two .safetensors files hold the same tensors, to within rounding."""

import sys

import numpy as np
from safetensors.numpy import load_file

got, want = map(load_file, sys.argv[1:])
assert got.keys() == want.keys()
for name in want:
    np.testing.assert_allclose(got[name], want[name], rtol=1e-5, atol=1e-6, err_msg=name, strict=True)
