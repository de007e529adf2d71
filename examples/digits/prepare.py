"""Writes train.safetensors and test.safetensors in the current folder, from the 1,797 digits that scikit-learn ships.

They are from the Optical Recognition of Handwritten Digits data set of E. Alpaydin and C. Kaynak.
It needs `pip install scikit-learn safetensors`.
"""

import numpy as np
from safetensors.numpy import save_file
from sklearn.datasets import load_digits

TRAINING_ROWS = 1440
WHITE = 16

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
for name, rows in (("train", order[:TRAINING_ROWS]), ("test", order[TRAINING_ROWS:])):
    images, labels = (digits.images[rows] / WHITE).astype(np.float32), digits.target[rows].astype(np.int64)
    save_file({"images": images, "labels": labels}, f"{name}.safetensors")
    print(f"{name}.safetensors: {len(rows)} digits")
