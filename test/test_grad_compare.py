"""`paddle-ext grad-compare`, on dumps written here in mstt's format."""

import csv
import re

import numpy as np
import pytest

from paddle_ext._commands.cli import main

GRAD = np.linspace(-1, 1, 100)


def dump(folder, changes=(), steps=3, names=("a.weight", "b.weight")):
    for rank, step in np.ndindex(2, steps):
        (directions := folder / f"rank{rank}/step{step}").mkdir(parents=True)
        rows = [["param_name", "max", "min", "norm", "shape"]]
        for name in names:
            g = dict(changes).get((step, rank, name), GRAD)
            np.save(directions / f"{name}.npy", g > 0)
            rows.append([name, g.max(), g.min(), np.linalg.norm(g), list(g.shape)])
        with (directions.parent / f"grad_summary_{step}.csv").open(
            "w", encoding="utf-8-sig", newline=""
        ) as file:
            csv.writer(file).writerows(rows)
    return folder


@pytest.fixture
def compare(tmp_path, capsys):
    def run(other, first=None):
        main(
            [
                "grad-compare",
                str(first or dump(tmp_path / "a")),
                str(other),
                "-o",
                str(tmp_path / "out"),
            ]
        )
        return capsys.readouterr().out

    return run


def similarities(folder):
    return (folder / "similarities.csv").read_text("utf-8-sig").splitlines()


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        (np.roll(GRAD, 2), "b.weight: its directions' similarity is 0.9600."),
        (GRAD * 2, "b.weight: its norm is 5.83153 against 11.6631."),
        (GRAD[:99], "b.weight: its shape is [100] against [99]."),
        (
            np.where(GRAD < 1, GRAD, np.nan),
            "B first stops being finite at step 1, rank 1, b.weight",
        ),
    ],
)
def test_the_first_difference_is_named(compare, tmp_path, changed, said):
    output = compare(dump(tmp_path / "b", {(1, 1, "b.weight"): changed, (2, 0, "a.weight"): -GRAD}))
    assert "The runs first part at step 1, rank 1, b.weight" in output
    assert said in output
    assert similarities(tmp_path / "out/rank0") == [
        "step,0,1,2",
        "a.weight,1.0,1.0,0.0",
        "b.weight,1.0,1.0,1.0",
        "summary,1.0,1.0,0.5",
    ]
    assert len(list(tmp_path.glob("out/rank*/similarities_picture/*_similarities.png"))) == 6


def test_what_only_one_run_has_is_listed(compare, tmp_path):
    output = compare(dump(tmp_path / "b", steps=4, names=["a.weight", "=c"]))
    for line in (
        "Steps of rank 1 that only B has: 3.",
        "only A has in some step: b.weight.",
        "do not part",
    ):
        assert line in output
    compare(tmp_path / "b", tmp_path / "b")
    assert similarities(tmp_path / "out/rank0")[2].startswith("_x3D_c,")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "My dump\n\n" + text.replace("\n", "\n,,,,\n"),
        lambda text: text.replace(",", ";").replace(".", ",").replace(",weight", ".weight"),
        lambda text: re.sub(r"(?m)^([^,]*),(.*)$", r"\2,\1", text),
        lambda text: text.replace("param_name,max", '"Param_Name", MAX'),
    ],
)
def test_a_summary_is_read_as_a_spreadsheet_saves_it(compare, tmp_path, resave):
    path = dump(tmp_path / "b") / "rank0/grad_summary_0.csv"
    path.write_text(resave(path.read_text("utf-8-sig")))
    assert "12 gradients in common.\nThe runs do not part." in compare(tmp_path / "b")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("grad_summary_1.csv", "", "has no header"),
        ("grad_summary_1.csv", "param_name,max\na.weight,big", "the max of 'a.weight' is 'big'"),
        ("step1/a.weight.npy", "", "a.weight.npy is not a whole"),
    ],
)
def test_a_broken_file_is_named(compare, tmp_path, name, text, message):
    (dump(tmp_path / "b") / "rank0" / name).write_text(text)
    with pytest.raises(SystemExit, match=message):
        compare(tmp_path / "b")


def test_a_folder_with_no_dump_is_named(compare, tmp_path):
    with pytest.raises(SystemExit, match="nothing holds no dump"):
        compare(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("checksum", "agree"), [("00AB00AB", True), ("11111111", False), ("", False)]
)
def test_without_directions_only_equal_bits_show_that_runs_agree(
    compare, tmp_path, checksum, agree
):
    for run, cell in (("a", "00ab00ab"), ("b", checksum)):
        (tmp_path / run / "rank0").mkdir(parents=True)
        (tmp_path / run / "rank0/grad_summary_7.csv").write_text(
            f"param_name,MD5,max,min,norm,shape\nw,{cell},1,-1,2,[4]"
        )
    output = compare(tmp_path / "b", tmp_path / "a")
    assert ("do not part" in output) == agree
    assert ("directions of 1 gradients could not be compared" in output) != agree


def test_a_lost_file_of_directions_is_counted(compare, tmp_path):
    (dump(tmp_path / "b") / "rank1/step2/a.weight.npy").unlink()
    assert "directions of 1 gradients could not be compared" in compare(tmp_path / "b")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(dump(tmp_path / "a").parent))
    main(["grad-compare", "~/a", "~/a", "--output=~/out"])
    assert (tmp_path / "out/rank0/similarities.csv").exists()


def test_level_zero_dumps_show_where_bits_first_differ(compare, tmp_path):
    for run, checksum in (("a", "00ab00ab"), ("b", "00ab00ac")):
        (tmp_path / run / "rank0").mkdir(parents=True)
        (tmp_path / run / "rank0/grad_summary_7.csv").write_text(
            f"param_name,MD5,max,min,norm,shape\nw,{checksum},1,0,1,[2]"
        )
    assert "bits first differ at step 7, rank 0, w" in compare(tmp_path / "b", tmp_path / "a")
