"""Read a CSV file with pandas, and stop where a value could be taken in two ways."""

import argparse
import csv
import itertools

import numpy as np
import pandas as pd

# Dates and times, and numbers with a unit, a currency sign or separators.
_STARTS_LIKE_A_NUMBER = r"\W*\d"
# Three digits after the mark could also be a group of thousands.
_ONLY_A_FRACTION = r"[-−+]?[\d.,\s]*\d[{}](?:\d\d?|\d{{4,}})"
_SUMMARY = r"(?i)(?:grand |sub-? ?)?(?:totals?|sum|mean|average):?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a CSV file with a line that names the columns")
    parser.add_argument("--target", required=True, help="the column to predict")
    parser.add_argument("--drop", nargs="+", default=[], metavar="COLUMN", help="columns to leave out, such as ids")
    parser.add_argument(
        "--categories", nargs="+", default=[], metavar="COLUMN", help="columns of codes, to take as they are written"
    )
    parser.add_argument("--separator", help="by default it is taken from the line of names")
    parser.add_argument("--decimal", help="the decimal mark, if the numbers leave it open")
    parser.add_argument("--thousands", help="the mark between groups of digits")
    parser.add_argument("--skip-lines", type=int, default=0, help="lines to ignore at the top")
    parser.add_argument("--encoding", default="utf-8-sig")


def _folded(texts: pd.Series) -> pd.Series:
    """Without the differences that typing makes: letter case, forms of a letter, spaces and a last full stop."""
    return texts.str.normalize("NFKC").str.casefold().str.split().str.join(" ").str.removesuffix(".")


def _header(options: argparse.Namespace) -> tuple[int, str]:
    """The number of lines above the fullest one that names the target, and its separator."""
    target, candidates = _folded(pd.Series([options.target]))[0], []
    with open(options.file, encoding=options.encoding) as file:
        for above, line in itertools.islice(enumerate(file), options.skip_lines, options.skip_lines + 100):
            separator = options.separator or max(",;\t|", key=line.count)
            if names := [name for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if name]:
                candidates.append(((target in set(_folded(pd.Series(names))), len(names)), above, separator))
    if not candidates:
        raise ValueError("it is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _cells(options: argparse.Namespace) -> tuple[pd.DataFrame, str]:
    """The text, indexed by row as in a spreadsheet, and the separator."""
    try:
        above, separator = _header(options)
        # Without a header, pandas refuses rows that are too long; with one, it would shift their columns.
        settings = {"header": None, "dtype": str, "skipinitialspace": True, "skip_blank_lines": False}
        cells = pd.read_csv(options.file, sep=separator, encoding=options.encoding, skiprows=above, **settings)
    except UnicodeError as error:
        raise ValueError(f"it is not {options.encoding} text; give --encoding, such as cp1252 or utf-16") from error
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{str(error).strip()}; see --skip-lines and --separator") from error
    cells = cells.set_axis(cells.index + above + 1).apply(lambda column: column.str.strip().str.normalize("NFC"))
    cells = cells.replace("", np.nan).dropna(how="all").dropna(how="all", axis=1)
    if len(cells) < 2:
        raise ValueError("it has no rows of data")
    return cells.iloc[1:].set_axis(list(cells.iloc[0].fillna("")), axis=1), separator


def _column_name(asked: str, names: list[str]) -> str:
    matches = pd.Series(names)[_folded(pd.Series(names)) == _folded(pd.Series([asked]))[0]]
    if asked not in names and len(matches) != 1:
        raise ValueError(f"there is no column {asked!r} among {names}; see --skip-lines and --separator")
    return asked if asked in names else matches.item()


def _decimal_mark(cells: pd.DataFrame, separator: str) -> str:
    comma, point = (cells.stack().str.fullmatch(_ONLY_A_FRACTION.format(mark)).any() for mark in ",.")
    return "," if comma and not point and separator != "," else "."


def _numbers(column: pd.Series, decimal: str, thousands: str | None) -> pd.Series:
    digits = column.str.replace(r"\s", " ", regex=True).str.replace(thousands, "") if thousands else column
    return pd.to_numeric(digits.str.translate(str.maketrans(f"{decimal}.−", f".{decimal}-")), "coerce")


def _is_near(shown: pd.Series | float, exact: pd.Series | float) -> pd.Series | bool:
    return abs(shown - exact) < 1e-3 * abs(exact)  # a spreadsheet adds before it rounds


def _totals(cells: pd.DataFrame, target: pd.Series) -> pd.Index:
    """Rows that are called totals and are the sum of the rest. One that is only either is refused."""
    words = cells.where(cells.apply(lambda column: column.str.fullmatch(_SUMMARY)))
    is_named = words.notna().any(axis=1)
    amounts = target.mask(is_named, 0).fillna(0)
    subtotals = amounts.groupby(is_named.shift(fill_value=False).cumsum()).cumsum()
    if is_named.any() and (_is_near(target, subtotals) | _is_near(target, amounts.sum()))[is_named].all():
        return cells.index[is_named]
    target = target.dropna()
    for row in target.index[[0, -1]] if len(target) > 3 else ():
        rest = target.drop(row)
        is_sum = _is_near(target[row], rest.sum()) and target[row] not in rest.array
        if is_sum or (is_named[row] and not words.drop(row).eq(words.loc[row]).any(axis=None)):
            raise ValueError(
                f"row {row} looks like a total or a mean of the others: {', '.join(cells.loc[row].dropna())}. "
                "Delete it, or move it among the others if it is a sample"
            )
    return cells.index[:0]


def _categories(column: pd.Series, notes: list[str]) -> pd.Series:
    """Each value in its commonest spelling."""
    spellings = pd.Series(column.value_counts().index)
    are_symbols = spellings.str.len().max() < 3  # where case has a meaning, as in Co and CO, or Aa and aa
    for _, same in spellings.groupby(_folded(spellings)):
        if len(same) > 1 and are_symbols:
            raise ValueError(
                f"column {column.name!r} has {' and '.join(map(repr, same))}, which differ only in letter case or "
                "form; write them alike, or keep them apart with --categories"
            )
        if len(same) > 1:
            notes.append(f"in column {column.name!r}, {' and '.join(map(repr, same))} count as one value")
            column = column.replace(list(same), same.iloc[0])
    return column


def read(options: argparse.Namespace) -> tuple[pd.DataFrame, list[str]]:
    """Columns of numbers and of text, where empty cells are NaN, and notes on what was changed."""
    cells, separator = _cells(options)
    names = list(cells.columns)
    target = _column_name(options.target, names)
    dropped, codes = ([_column_name(name, names) for name in asked] for asked in (options.drop, options.categories))
    if target in dropped + codes:
        raise ValueError(f"the target {target!r} cannot be given to --drop or --categories")
    kept = cells.drop(columns=dropped)
    if kept.columns.has_duplicates or "" in kept.columns:
        raise ValueError(f"each column needs a name of its own, but they are {names}; rename them, or see --drop")

    decimal = options.decimal or _decimal_mark(kept.drop(columns=codes), separator)
    totals = _totals(cells.set_axis(range(len(names)), axis=1), _numbers(kept[target], decimal, options.thousands))
    columns, notes = {}, [f"row {row} is a total, and is left out" for row in totals]
    for name, column in kept.drop(totals).items():
        numbers = _numbers(column, decimal, options.thousands)
        unread = column[column.notna() & ~np.isfinite(numbers)]
        if name in codes or unread.empty:
            columns[options.target if name == target else name] = column if name in codes else numbers
        elif name == target or len(unread) < column.count() or unread.str.match(_STARTS_LIKE_A_NUMBER).any():
            raise ValueError(
                f"column {name!r} has {unread.iloc[0]!r} in row {unread.index[0]}, which is not a number; correct "
                "it, delete a row that holds no sample, or see --decimal, --thousands, --categories and --drop"
            )
        else:
            columns[name] = _categories(column, notes)
    return pd.DataFrame(columns), notes
