# The packages that ./run installs without a GPU. For GPUs, see docs/running.md.
name: klrepro
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - -r requirements/cpu.txt
      - -e .
