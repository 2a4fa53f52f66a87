"""What `link` returns or prints is valid as its labelled pairs."""

import pytest

import fusedindex_cli
from fusedindex import InputError, link

NAMES = ["sony tv", "bose hifi", "sony t.v.", "canon eos", "Sony TV", "Bose HiFi"]


@pytest.mark.parametrize("output_format", ["csv", "json"])
@pytest.mark.parametrize("ids", [range(10, 16), ["a", "b", "007", "7", "=e", "f"]])
def test_printed_groups_are_read_back(tmp_path, capsys, ids, output_format):
    table_path, groups_path = tmp_path / "shop.csv", tmp_path / f"groups.{output_format}"
    table_path.write_text("id,name\n" + "".join(map("{},{}\n".format, ids, NAMES, strict=True)))
    command = ["link", str(table_path), "--format", output_format]
    assert not fusedindex_cli.main(command)
    groups_path.write_text(capsys.readouterr().out)

    assert not fusedindex_cli.main([*command, "--pairs", str(groups_path)])
    messages = capsys.readouterr().err
    assert "3 labelled pairs" in messages and "skipped" not in messages
    expected = {(ids[0], ids[2], True), (ids[0], ids[4], True), (ids[1], ids[5], True)}
    assert set(link(table_path, pairs=groups_path).pairs) == expected


def test_returned_groups_are_read_back():
    groups = link({"name": NAMES}).to_arrow()
    for pairs in (groups, groups.to_pandas()):
        actual = link({"name": NAMES}, pairs=pairs).pairs
        assert sorted(actual) == [(0, 2, True), (0, 4, True), (1, 5, True)]
    with pytest.raises(InputError, match="groups within one table"):
        link({"name": NAMES}, {"name": NAMES}, pairs=groups)
