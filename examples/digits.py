"""Classify scikit-learn's 8x8 handwritten digits, which need no download.

mpiexec -n 2 python examples/digits.py
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import distnet as dn

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=0.2, stratify=labels, random_state=0)

model = dn.Sequential(dn.Dense(64, 128), dn.ReLU(), dn.Dense(128, 10)).initialize(seed=0)
cost = dn.Cost(model, dn.CrossEntropy(), regularizers={"*.weight": dn.L2(1e-4)})
dn.fit(cost, x, y, optimizer=dn.Adam(1e-2), batch_size=64, epochs=15)

accuracy = dn.evaluate(cost, x_test, y_test)["accuracy"]
if dn.world().rank == 0:
    print(f"test accuracy: {accuracy:.1%} on {len(y_test)} digits, trained on {dn.world().size} ranks")
