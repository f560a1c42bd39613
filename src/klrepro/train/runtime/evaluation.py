"""Carries the dev and test answers from verl's queue into the run record."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import transfer_queue as tq

from klrepro.record.answers import Answer, check_answers, write_answers
from klrepro.record.history import MID_EPOCH_EVALUATION, Line
from klrepro.record.store import RunRecord
from klrepro.tasks.problems import EVALUATED_SPLITS, read_splits
from klrepro.tasks.strict import strict_score

_FIELDS = ("data_source", "extra_info", "reward_model", "responses", "extra_fields")


class EvaluationRecorder:
    def __init__(self, record: RunRecord, data: Path, tokenizer: Any) -> None:
        splits = read_splits(data)
        self._expected_ids = {split: {problem.id for problem in splits[split]} for split in EVALUATED_SPLITS}
        self._record, self._tokenizer = record, tokenizer
        self._answers: dict[str, list[Answer]] = defaultdict(list)

    def collect(self, batch: Any) -> None:
        rows = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(_FIELDS))
        columns = [rows[name].unbind() if name == "responses" else list(rows[name]) for name in _FIELDS]
        for split, info, reward, token_ids, extra in zip(*columns, strict=True):
            output = self._tokenizer.decode(token_ids, skip_special_tokens=True)  # the text that the reward saw
            self._answers[split].append(Answer(info["id"], reward["ground_truth"], output, extra["finish_reason"]))

    def finish(self, step: int, epoch: int | None) -> None:
        """`epoch` is None for an evaluation within one."""
        event: Line
        if epoch is None:
            event, when = {"step": step, "event": MID_EPOCH_EVALUATION}, f"step {step}"
        else:
            event, when = {"step": step, "event": "evaluation", "epoch": epoch}, f"epoch {epoch}"
        accuracy = {}
        for split, expected_ids in self._expected_ids.items():
            answers = self._answers.pop(split, [])
            check_answers(answers, expected_ids, f"{split} at {when}")
            write_answers(self._record.answers_of(split, event), answers)
            accuracy[split] = sum(strict_score(answer.output, answer.gold) for answer in answers) / len(answers)
        self._record.append_event(**event, strict=accuracy)
