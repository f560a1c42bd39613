"""verl's reward manager for DAPO, which unlike its others keeps an agent loop's extra fields from the reward."""

from typing import Any

from verl.experimental.reward_loop.reward_manager.dapo import DAPORewardManager

from klrepro.tasks.graders.base import Ending


class DapoWithEndings(DAPORewardManager):
    """Puts the answer's ending in `extra_info`, where verl's naive manager has it too."""

    async def run_single(self, data: Any) -> Any:
        columns = data.non_tensor_batch
        extra_fields = columns["tool_extra_fields"][-1]
        ending = {name: extra_fields[name] for name in Ending._fields}
        columns["extra_info"][-1] = columns["extra_info"][-1] | ending
        return await super().run_single(data)
