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
    from klrepro.cpu.server import GenerationServer

    generate = GenerationServer.generate

    async def aborting(server, prompt_ids, sampling_params, **others):
        output = await generate(server, prompt_ids, sampling_params)
        if output.extra_fields["global_steps"] == at_weights_of_step and not hasattr(server, "has_aborted"):
            server.has_aborted = True
            output.token_ids, output.log_probs = output.token_ids[:2], output.log_probs[:2]
            output.stop_reason = "aborted"
        return output

    GenerationServer.generate = aborting


def die_while_rolling_out():
    from klrepro.train import agent_loop

    agent_loop.finish_reason = lambda *_: os._exit(1)


if "KLREPRO_TEST_DEAD_WORKER" in os.environ:
    die_while_rolling_out()
if "WG_BACKEND" in os.environ:
    watch_engines()
if "KLREPRO_TEST_ABORT_AFTER_STEP" in os.environ:
    abort_one_rollout(int(os.environ["KLREPRO_TEST_ABORT_AFTER_STEP"]))
