"""Constructed run records, for testing what reads them."""

from klrepro.recipe.plan import make_plan
from klrepro.record.answers import Answer
from klrepro.record.manifest import Manifest, Source
from klrepro.record.store import RunRecord


def write_record(results, study="mini", arm="kl_ppo", seed=1, strict=(2, 6), problems=10, **changed):
    """`strict` gives the number of right answers at each epoch. One more is right but wrongly formatted."""
    (run,) = make_plan(study, {"arms": arm, "first_seed": seed, "seeds": 1}).runs
    record = RunRecord(results / study / run.folder)
    for epoch, right in enumerate(strict):
        outputs = ["#### 7"] * right + ["It is 7."] + ["#### 8"] * (problems - right - 1)
        record.write_answers("test", epoch, [Answer(f"p{i}", "7", text, "stop") for i, text in enumerate(outputs)])
    record.append_metrics(1, {"actor/reward_kl_penalty": 0.01})
    facts = {
        "study": study,
        "purpose": "a test",
        "arm": arm,
        "seed": seed,
        "status": "complete",
        "steps": 1,
        "epochs": len(strict) - 1,
        "problems": {"train": 1, "dev": 1, "test": problems},
        "model": Source(name=run.recipe.model.name, revision="1"),
        "dataset": Source(name=run.recipe.data.name, revision="1"),
        "config": run.config,
        "config_hash": "1",
        "changes": [],
        "protocol_hash": "1",
        "versions": {"verl": "0.9.1"},
        "hardware": {"gpus": [], "cores": 2, "processor": "a processor"},
        "commit": None,
        "started": "2026-01-01T00:00:00+00:00",
        "files": record.checksums(),
    }
    record.write_manifest(Manifest(**facts | changed))
    return record
