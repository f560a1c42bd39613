"""Generation outside verl: one interface over vLLM and the CPU decoder."""
