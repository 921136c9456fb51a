from parenchyma.training.labels import LabelledCase, read_labels, write_cases


def test_a_formula_is_written_as_text_and_read_back_as_typed(tmp_path):
    (picture := tmp_path / "a.png").touch()
    row = LabelledCase(2, (picture.resolve(),), "-17", True, {"site": "=1+1"})
    write_cases(tmp_path / "cases.csv", [(row, {})])
    assert ",'-17,1,'=1+1" in (tmp_path / "cases.csv").read_text(encoding="utf-8")
    assert read_labels(tmp_path / "cases.csv") == [row]
