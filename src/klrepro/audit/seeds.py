"""Whether logs may count as seeds: each is another run, and those of an arm share their recipe."""

import re
from collections.abc import Sequence
from itertools import combinations

from klrepro.audit.facts import facts_of
from klrepro.audit.log import Log
from klrepro.util.errors import InputError

_FACTS = ("model", "algorithm", "kl", "data", "scorer", "batch_size", "response_tokens")
_OF_THE_MATHS = ("actor_rollout_ref.", "critic.", "algorithm.", "data.", "reward")
# Seeds, places, and what only fits a run to a machine. The model and the data are compared by their names.
_HARMLESS = re.compile(
    r"seed|path$|_dir$|_files$|_name$|offload|micro_batch|max_token_len|dynamic_bsz|memory|parallel_size|num_workers"
    r"|profil|checkpoint|max_num_|enforce_eager|free_cache|chunk|remove_padding|fused|compile|timeout|port$"
)
_MOST_NAMED = 6


def check_seeds(arms: Sequence[Sequence[tuple[str, Log]]]) -> None:
    for (first_name, first), (name, log) in combinations([run for arm in arms for run in arm], 2):
        if _are_one_run(first, log):
            raise InputError(f"{name} is the same run as {first_name}, so it is no further seed.")
    for arm in arms:
        for (first_name, first), (name, log) in combinations(arm, 2):
            if differing := _differences(first, log):
                told = [f"{key} is {one} in {first_name}, and {other} in {name}" for key, one, other in differing]
                more = f"; and {len(told) - _MOST_NAMED} more settings" if len(told) > _MOST_NAMED else ""
                listed = "; ".join(told[:_MOST_NAMED])
                raise InputError(f"An arm's runs may differ only in their seed, but {listed}{more}.")


def _are_one_run(first: Log, second: Log) -> bool:
    """One may be a later copy of the other, with further steps. All seeds share their start, so that says nothing."""
    if repr((first.steps, first.scores)) == repr((second.steps, second.scores)):
        return True
    steps, scores = first.steps.keys() & second.steps.keys(), first.scores.keys() & second.scores.keys()
    pairs = [(first.scores[key], second.scores[key]) for key in scores if key[0]]
    for one, other in ((first.steps[step], second.steps[step]) for step in steps):
        pairs += [(one[name], other[name]) for name in one.keys() & other.keys()]
    return bool(pairs) and first.config == second.config and all(repr(one) == repr(other) for one, other in pairs)


def _differences(first: Log, second: Log) -> list[tuple[str, object, object]]:
    """Of what both logs state."""
    facts = facts_of(first), facts_of(second)
    pairs = [(key, getattr(facts[0], key), getattr(facts[1], key)) for key in _FACTS]
    pairs = [(key, one, other) for key, one, other in pairs if None not in (one, other)]
    keys = sorted(key for key in first.config.keys() & second.config.keys() if key.startswith(_OF_THE_MATHS))
    pairs += [(key, first.config[key], second.config[key]) for key in keys if not _HARMLESS.search(key)]
    return [(key, one, other) for key, one, other in pairs if one != other]
