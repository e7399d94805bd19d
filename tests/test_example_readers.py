"""What the examples read and compute for themselves."""

import argparse
import gzip
import runpy

import numpy as np
import pandas as pd
import pytest
from support.launching import ROOT

darcy, fashion_mnist, table = (
    argparse.Namespace(**runpy.run_path(ROOT / "examples" / f"{name}.py"))
    for name in ("darcy", "fashion_mnist", "table")
)
IMAGES = b"\0\0\x08\x03" + np.array([2, 1, 3], ">u4").tobytes() + bytes([0, 51, 255, 1, 2, 3])
LABELS = b"\0\0\x08\x01\0\0\0\x02\x09\x00"


def write_idx(folder, pattern="{}-{}-idx{}-ubyte", images=IMAGES, labels=LABELS, pack=bytes):
    for part in ("train", "t10k"):
        (folder / pattern.format(part, "images", 3)).write_bytes(pack(images))
        (folder / pattern.format(part, "labels", 1)).write_bytes(pack(labels))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("pattern", ["{}-{}-idx{}-ubyte", "{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte"])
def test_idx_files_gzipped_or_not(tmp_path, pattern, pack):
    write_idx(tmp_path, pattern, pack=pack)
    for x, y in fashion_mnist.load(tmp_path):
        assert (x.shape, x.dtype, list(y)) == ((2, 1, 3, 1), np.float32, [9, 0])
        np.testing.assert_allclose(x[0].ravel(), [0, 0.2, 1])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images": IMAGES[:-1]}, "holds 5 values"),
        ({"images": gzip.compress(IMAGES)[:-9]}, "truncated"),
        ({"images": b"<html>404</html>"}, "not an IDX file"),
        ({"images": LABELS}, "not an IDX file"),
        ({"labels": b"\0\0\x08\x01\0\0\0\x01\x09"}, "2 train images, but 1 labels"),
        ({"pattern": "{}{}{}"}, "has no train-images-idx3-ubyte"),
    ],
)
def test_bad_idx_files_are_named(tmp_path, files, message):
    write_idx(tmp_path, **files)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        fashion_mnist.load(tmp_path)


def test_the_flow_solver_matches_the_series_solution_and_conserves_mass():
    odd, centres = np.arange(1, 200, 2), (np.arange(48) + 0.5) / 48
    waves = np.sin(np.pi * np.outer(centres, odd)) / odd
    series = waves @ (16 / np.pi**4 / np.add.outer(odd**2, odd**2)) @ waves.T
    np.testing.assert_allclose(darcy.solve(np.full((48, 48), 2.0)), series / 2, atol=5e-5)
    k = np.exp(darcy.random_fields(1, 16)[0])
    outflow = 2 * k * (u := darcy.solve(k))
    assert outflow[[0, -1]].sum() + outflow[:, [0, -1]].sum() == pytest.approx(1)
    np.testing.assert_allclose(darcy.solve(k.T), u.T)


def read(folder, content, *arguments):
    (folder / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    table.add_arguments(parser := argparse.ArgumentParser())
    return table.read(parser.parse_args([str(folder / "data.csv"), "--target", "y", *arguments]))[0].reset_index(
        drop=True
    )


CLEAN = "x,kind,y\n1.5,é,1200\n,b,-3\n"


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        ("\ufeffx,kind,y\r\n1.5,é,1200\r\nNA,b,-3", ""),
        ("\nx\tkind\ty\n1.5\té\t1200\n\n\t\t\n\tb\t-3\n", ""),
        (' x , kind , y,\n 1.5 , "é", 1200 ,\n , b , -3,\n', ""),
        ("x;kind;y\n1,5;é;1.200\n;b;-3\n".encode("cp1252"), "--decimal , --thousands . --encoding cp1252"),
        (f"My table\n{CLEAN}", "--skip-lines 1"),
        (f"Y,,\n\nExported: today\ntarget,y\n{CLEAN}", ""),
        ("sep=;\nx;kind;y\n1,5;é;1200\n;b;−3\n", ""),
        ("x,kind,Y\n1.5,e\u0301,1200\n,b,-3\n", ""),
        (f"{CLEAN}1.5,Total,1197\n", ""),
        ("id,x,kind,y\n1,1.5,é,1200\nSubtotal,,,1200\n2,,b,-3\nSubtotal,,,-3\nGrand total,,,1197\n", "--drop ID"),
    ],
)
def test_a_csv_file_as_people_save_it(tmp_path, content, arguments):
    expected = pd.DataFrame({"x": [1.5, np.nan], "kind": ["é", "b"], "y": [1200, -3]})
    pd.testing.assert_frame_equal(read(tmp_path, content, *arguments.split()), expected)


def test_spellings_of_a_category_are_one_value_unless_they_are_codes(tmp_path):
    spellings = ["peat moss", "Peat  Moss", "peat moss.", "ｐｅａｔ moss", "peat moss", "clay"]
    content = "soil,y\n" + "".join(f"{spelling},1\n" for spelling in spellings)
    assert list(read(tmp_path, content)["soil"]) == ["peat moss"] * 5 + ["clay"]
    assert list(read(tmp_path, content, "--categories", "soil")["soil"]) == spellings


def test_samples_that_are_called_total_or_average_are_kept(tmp_path):
    content = "repair,grade,y\ntotal,good,5\npartial,average,2\ntotal,poor,9\npartial,good,1\ntotal,average,4\n"
    assert list(read(tmp_path, content)["y"]) == [5, 2, 9, 1, 4]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;y\n1,500;2\n2,500;3\n", "'1,500' in row 2.*--decimal"),
        ("x;y\n1,5;1.200\n", "'1.200'.*--thousands"),
        ("x;y\n1,5;2.5\n", "'1,5'.*--decimal"),
        ("x,y\na,1\nb,2\n\nc,4\nGesamt,7\n", "row 6 looks like a total"),
        ("x,y\na,1\nb,2\nc,6\nMean,3\n", "row 5 looks like a total or a mean"),
        ("x,y\nAa,1\naa,2\n", "'Aa' and 'aa'.*--categories"),
        ("", "empty"),
        ("x,y\n1,2\nlow,3\n", "column 'x' has 'low'"),
        ("x,y\n2024-01-02,2\n", "--drop"),
        ("x,y\n1,inf\n", "'inf'"),
        ("x,y\n1,2,3\n", "line 2"),
        ("x,x,y\n1,2,3\n", "name of its own"),
        ("x,z\n1,2\n", "no column 'y'"),
        ("x,y\n", "no rows"),
        (CLEAN.encode("utf-16"), "--encoding"),
    ],
)
def test_a_doubtful_csv_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)
