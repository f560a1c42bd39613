"""A reproducible test of one claim about KL-regularised PPO in verl."""

import sys

from klrepro.moved import OldPaths

sys.meta_path.insert(0, OldPaths())
