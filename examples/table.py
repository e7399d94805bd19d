"""Read a CSV file with pandas, and stop where a value could be taken in two ways."""

import argparse

import numpy as np
import pandas as pd

# Dates and times, and numbers with a unit, a currency sign or separators.
_STARTS_LIKE_A_NUMBER = r"\W*\d"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a CSV file whose first line names the columns")
    parser.add_argument("--target", required=True, help="the column to predict")
    parser.add_argument("--drop", nargs="+", default=[], metavar="COLUMN", help="columns to leave out, such as ids")
    parser.add_argument("--categories", nargs="+", default=[], metavar="COLUMN", help="columns of codes, not amounts")
    parser.add_argument("--separator", help="by default it is taken from the first line")
    parser.add_argument("--decimal", default=".", help="the decimal mark")
    parser.add_argument("--thousands", help="the mark between groups of digits")
    parser.add_argument("--skip-lines", type=int, default=0, help="lines above the columns' names")
    parser.add_argument("--encoding", default="utf-8-sig")


def _cells(options: argparse.Namespace) -> pd.DataFrame:
    try:
        with open(options.file, encoding=options.encoding) as file:
            lines = (line for number, line in enumerate(file) if number >= options.skip_lines and line.strip())
            separator = options.separator or max(",;\t|", key=next(lines, "").count)
        # Without a header, pandas refuses rows that are too long; with one, it would shift their columns.
        settings = {"header": None, "dtype": str, "skiprows": options.skip_lines, "skipinitialspace": True}
        cells = pd.read_csv(options.file, sep=separator, encoding=options.encoding, **settings)
    except UnicodeError as error:
        raise ValueError(f"it is not {options.encoding} text; give --encoding, such as cp1252 or utf-16") from error
    except pd.errors.ParserError as error:
        raise ValueError(f"{str(error).strip()}; see --skip-lines and --separator") from error
    cells = cells.apply(lambda column: column.str.strip()).replace("", np.nan)
    cells = cells.dropna(how="all").dropna(how="all", axis=1)
    if len(cells) < 2:
        raise ValueError("it has no rows of data")
    return cells[1:].set_axis(cells.iloc[0].fillna(""), axis=1)


def _typed(column: pd.Series, options: argparse.Namespace) -> pd.Series:
    digits = column.str.replace(options.thousands, "") if options.thousands else column
    numbers = pd.to_numeric(digits.str.translate(str.maketrans(options.decimal + ".", "." + options.decimal)), "coerce")
    unread = column[column.notna() & ~np.isfinite(numbers)]
    if unread.empty:
        return numbers
    if column.name == options.target or len(unread) < column.count() or unread.str.match(_STARTS_LIKE_A_NUMBER).any():
        raise ValueError(
            f"column {column.name!r} has {unread.iloc[0]!r} in row {unread.index[0]}, which is not a number; "
            "correct it, or see --decimal, --thousands, --categories and --drop"
        )
    return column


def read(options: argparse.Namespace) -> pd.DataFrame:
    """Columns of numbers and of text. Empty cells are NaN."""
    cells = _cells(options)
    names = list(cells.columns)
    if absent := [name for name in (options.target, *options.drop, *options.categories) if name not in names]:
        raise ValueError(f"there is no column {absent[0]!r} among {names}; see --skip-lines and --separator")
    cells = cells.drop(columns=options.drop)
    if cells.columns.has_duplicates or "" in cells.columns:
        raise ValueError(f"each column needs a name of its own, but they are {names}; rename them, or see --drop")
    return pd.DataFrame(
        {name: column if name in options.categories else _typed(column, options) for name, column in cells.items()}
    )
