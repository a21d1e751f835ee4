"""Queries on a federation on tables."""

import json

from support.projects import command, query


def test_a_table_model_is_traced_to_its_round_however_its_json_is_spaced(tmp_path):
    config = tmp_path / "federation.toml"
    sites = ", ".join(f'{{ name = "{name}", data = "{name}.csv" }}' for name in "abc")
    config.write_text(f'algorithm = "linear"\nrounds = 2\nsites = [{sites}]\n[table]\nlabel = "y"')
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text(
            "x,y\n" + "".join(f"{row},{int(row % 9 < row / 6)}\n" for row in range(50))
        )
    command("run", config, "--out", tmp_path / "run")
    command("fetch", tmp_path / "run", "--round", 1, "--out", tmp_path / "first.json")
    model = json.loads((tmp_path / "first.json").read_bytes())
    (tmp_path / "saved.json").write_text(json.dumps(model, indent=4), newline="\r\n")
    assert query("model", tmp_path / "run", tmp_path / "saved.json")["round"] == 1
    (tmp_path / "edited.json").write_text(json.dumps(model | {"edited": True}))
    assert "no round" in command("audit", "model", tmp_path / "run", tmp_path / "edited.json", status=1).stderr
