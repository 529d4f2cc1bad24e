from examples.diagnose_a_run import main


def test_following_the_advice_cures_the_run(tmp_path, capsys):
    verdicts = main(tmp_path)
    assert verdicts == {"healthy": "gaussian", "unhealthy": "drifting", "cured": "gaussian"}
    assert "Collect later" in capsys.readouterr().out
    assert (tmp_path / "diagnose_a_run.png").read_bytes().startswith(b"\x89PNG")
