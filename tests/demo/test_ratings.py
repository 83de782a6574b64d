import pytest

from opspack.demo import ratings

ROWS = [("196", "242", "3.5", "881250949"), ("186", "302", "4", "891717742"), ("196", "302", "5", "878887116")]


def text(separator, header="", order=(0, 1, 2, 3)):
    return header + "".join(separator.join(row[i] for i in order) + "\n" for row in ROWS)


CSV = text(",", "userId,movieId,rating,timestamp\n")
FILES = {
    "u.data": text("\t").encode(),
    "ratings.dat": text("::").encode(),
    "ratings.csv": CSV.encode(),
    "RecBole": text("\t", "user_id:token\titem_id:token\trating:float\ttimestamp:float\n").encode(),
    "spaces": text("  ").encode(),
    "Windows": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CSV.encode("utf-16"),
    "decimal commas": ("sep=;\n" + CSV.replace(",", ";").replace(".", ",")).encode(),
    "title and empty rows": ("My ratings,,,\n,,,\n" + CSV + "\n,,,\n").encode(),
    "quotes": CSV.replace("196", '"196"').encode(),
    "other order": text(",", "Rating,Timestamp,Movie ID,User ID\n", (2, 3, 1, 0)).encode(),
    "exponents": CSV.replace("3.5", "3.5e+00").encode(),
    "dates": CSV.replace("881250949", "1997-12-04 15:55:49").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_forms(tmp_path, name):
    (tmp_path / "file").write_bytes(FILES[name])
    found = [column.tolist() for column in ratings.read(tmp_path / "file")]
    assert found == [[0, 1, 0], [0, 1, 1], [0, 1, 1], [881250949, 891717742, 878887116]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no ratings"),
        (CSV + "1,2,3\n", "line 5: '1,2,3' has 3 fields, not 4"),
        (CSV + "1,2,3,5,99\n", "line 5: .* has 5 fields, not 4"),
        (CSV + "\n1,2,good,7\n", "line 6: the rating 'good' is not a number"),
        (CSV + "1,2,10,7\n", "line 5: the rating '10' is not a number from 0 to 5"),
        (CSV + "1,2,3,01/02/2024\n", "line 5: the timestamp '01/02/2024'"),
        (CSV + ",2,3,7\n", "line 5: the user is empty"),
        ("userId,movieId,tag,timestamp\n1,2,funny,7\n", "line 1: the header has no rating column"),
        ("PK\x03\x04", "is an archive"),
    ],
)
def test_errors_name_the_line_and_cause(tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    with pytest.raises(ratings.RatingsError, match=message):
        ratings.read(tmp_path / "file")


@pytest.mark.parametrize("separator", [",", "\t", "::", " "])
@pytest.mark.parametrize(
    "mark", ["NaN", "-nan", "#N/A", "#REF!", "#DIV/0!", "#NAME?", "NULL", "None", "<NA>", r"\N", "?"]
)
def test_a_missing_value_is_no_id(tmp_path, separator, mark):
    for column, fields in ("user", [mark, "2", "3", "7"]), ("item", ["1", mark, "3", "7"]):
        line = separator.join(fields) + "\n"
        for number, content in (1, line + text(separator)), (4, text(separator) + line):
            (tmp_path / "file").write_text(content)
            with pytest.raises(ratings.RatingsError) as caught:
                ratings.read(tmp_path / "file")
            assert f"line {number}: the {column} {mark!r} stands for a missing value" in str(caught.value)


def test_names_and_comments_are_not_taken_for_missing_values(tmp_path):
    (tmp_path / "file").write_text("#### Ratings ####\n# user,item\n#1,2,3,4\n####\nnancy,Nullarbor,4,7\nA1,#5,2,8\n")
    assert ratings.read(tmp_path / "file").users.tolist() == [0, 1]
