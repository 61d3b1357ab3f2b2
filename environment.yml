# From the root of the checkout: conda env create -f environment.yml && conda activate rackbook
name: rackbook
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint requirements.lock
      - --editable .
