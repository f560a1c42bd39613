"""verl plug-ins for machines without a GPU. Set VERL_USE_EXTERNAL_MODULES=klrepro.cpu.plugin to load them."""
