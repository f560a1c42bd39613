"""Our decoder as a rollout backend of verl, on any device. klrepro.decoder.plugin registers it."""
