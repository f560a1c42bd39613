"""A verl plug-in that notes what happens inside the workers, and can make rollouts fail."""

import json
import os
from pathlib import Path


def note(**facts):
    with Path(os.environ["KLREPRO_TEST_NOTES"]).open("a") as notes:
        notes.write(json.dumps(facts) + "\n")


def watch_engines():
    from verl.workers.engine import FSDPEngine

    initialize, optimizer_step = FSDPEngine.initialize, FSDPEngine.optimizer_step

    def noting_head(engine):
        initialize(engine)
        if engine.model_config.model_type == "value_model":
            head = engine.module.score.weight.full_tensor()[0, :4].tolist()
            note(critic_head=head, home=os.environ["HOME"])

    def noting_update(engine):
        note(update=engine.model_config.model_type)
        return optimizer_step(engine)

    FSDPEngine.initialize, FSDPEngine.optimizer_step = noting_head, noting_update


def abort_one_rollout(at_weights_of_step):
    from klrepro import decoding

    decode, aborted = decoding.decode, []

    def aborting(model, prompts, sampling, seeds):
        completions = decode(model, prompts, sampling, seeds)
        if seeds[0][1] == at_weights_of_step and not aborted:
            aborted.append(True)
            completions[0] = decoding.Completion([40, 41], [-1.0, -1.0])
        return completions

    decoding.decode = aborting


def die_while_rolling_out():
    from klrepro.train import agent_loop

    agent_loop.finish_reason = lambda *_: os._exit(1)


if "KLREPRO_TEST_DEAD_WORKER" in os.environ:
    die_while_rolling_out()
if "WG_BACKEND" in os.environ:
    watch_engines()
if "KLREPRO_TEST_ABORT_AFTER_STEP" in os.environ:
    abort_one_rollout(int(os.environ["KLREPRO_TEST_ABORT_AFTER_STEP"]))
