import pytest

from klrepro.verify.study import verify_study


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.slow)])
def test_the_start_of_another_model_is_measured_here_and_verifies(workspace, model_folder, engine):
    settings = "set=data.name=generated data.train=16 data.dev=2 data.test=4 rollout.max_response_tokens=8"
    outcome = workspace.reproduce("study=start", f"model={model_folder}", f"{settings} rollout.engine={engine}")
    assert outcome.exit_code == 0, outcome.output
    summary, folder = workspace.summary("start"), workspace.folder / "results/start"
    assert (summary["claims"][0]["verdict"], summary["baseline"]["n"]) == ("not tested", 4)
    assert [epoch["n"] for epoch in summary["runs"][0]["epochs"]] == [4]
    assert (verify_study(folder).faults, workspace.contacts()) == ([], [])

    record = workspace.record("start/untrained/seed-1")
    record.write_answers("test", 0, record.read_answers("test", 0)[1:])
    assert any("is missing" in fault for fault in verify_study(folder).faults)
