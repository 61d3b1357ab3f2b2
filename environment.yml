# From the root of the checkout: conda env create -f environment.yml && conda activate rackbook
#
# This has FBGEMM's CPU build, which works with or without a GPU. To time the qebc notebook on a
# GPU, follow it with `rackbook install qebc`.
#
# conda makes one call of pip, so it installs all of these or none. If one of the optional parts
# cannot be had, put `--editable .` in place of the last three lines.
name: rackbook
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint requirements.lock
      - --editable .[qebc,serving]
      - ./scripts/fbgemm-gpu
      - torchrec==1.8.*
