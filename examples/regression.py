"""Predict one column of your CSV file from the others: python examples/regression.py FILE --target COLUMN"""

import argparse

import numpy as np
import table

import distnet as dn

parser = argparse.ArgumentParser(description=__doc__)
table.add_arguments(parser)
parser.add_argument("--epochs", type=int, default=300)
arguments = parser.parse_args()
try:
    frame, notes = table.read(arguments)
except (OSError, ValueError) as error:
    raise SystemExit(f"{arguments.file}: {error}") from None

frame = frame.sort_index(axis=1, key=lambda names: names.str.casefold())  # so that their order changes nothing
rows = frame.dropna(subset=arguments.target).sample(frac=1, random_state=0)  # seeded, so that all ranks agree
target = rows.pop(arguments.target).to_numpy(float)
if len(rows) < 20 or rows.columns.empty:
    raise SystemExit(f"{arguments.file}: at least 20 rows with a target, and one other column, are needed")
test, validation, training = slice(len(rows) // 5), slice(len(rows) // 5, len(rows) // 3), slice(len(rows) // 3, None)

numbers, text = rows.select_dtypes("number"), rows.select_dtypes(exclude="number")
columns = [numbers.fillna(numbers[training].median()).fillna(0), numbers.isna().loc[:, numbers.isna().any()]]
for _, column in text.items():  # a column for each of the commonest values
    columns.append(column.to_numpy()[:, None] == column[training].value_counts().index[:100].to_numpy())
x = np.hstack(columns).astype(float)
centre, spread = target[training].mean(), target[training].std() or 1
y = (target - centre) / spread

hidden = dn.Dense(x.shape[1], 64), dn.SiLU(), dn.Dense(64, 64), dn.SiLU()
# float64, because columns such as time stamps have more digits than float32 holds.
model = dn.Sequential(dn.Standardize.from_data(x[training]), *hidden, dn.Dense(64, 1)).astype(np.float64).initialize(0)
cost = dn.Cost(model, dn.MSE())
dn.fit(
    cost,
    x[training],
    y[training],
    optimizer=dn.AdamW(2e-3),
    batch_size=32,
    epochs=arguments.epochs,
    validation_data=(x[validation], y[validation]),
    callbacks=[dn.EarlyStopping(patience=20)],
)
scores = dn.evaluate(cost, x[test], y[test], metrics=["r2", "rmse"])
if dn.world().rank == 0:
    print(*notes, f"{len(rows)} rows, and {len(frame) - len(rows)} left out for lack of a target", sep="\n")
    print(f"numbers: {list(numbers.columns)}, with {numbers.isna().sum().sum()} gaps; categories: {list(text.columns)}")
    print(f"R2 {scores['r2']:.4f} and RMSE {scores['rmse'] * spread:.4g} on {len(y[test])} test rows")
