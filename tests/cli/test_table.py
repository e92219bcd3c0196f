import csv
import io

from gflow.cli import table


def test_clipping_counts_columns_and_keeps_colour_balanced():
    assert table.clipped("ab训练c", 5) == "ab训"
    assert table.clipped(f"a{table.coloured('bcd', '1;32')}e", 2) == "a\x1b[1;32mb\x1b[0m"


def test_csv_cells_cannot_become_formulas_or_rows():
    text = table.render_csv([["=a", " @b", "-", "-1.5", "c\r=d"], ["e\n", "", "", "", "f"]])
    assert list(csv.reader(io.StringIO(text, newline=""))) == [
        ["'=a", "' @b", "-", "-1.5", "c\r=d"],
        ["e\n", "", "", "", "f"],
    ]
    assert text.endswith(",f\n")
