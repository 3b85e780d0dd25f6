# From the root of the checkout: conda env create -f environment.yml
name: ranktrace
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Unpinned, the solver settles on an old torch.
  - python=3.11
  - pytorch=2.13.0
  - lightning>=2.2
  - torchmetrics>=1
  - click>=8.1,<9
  - jinja2>=3.1,<4
  - matplotlib-base>=3.7,<4
  - msgspec>=0.18,<1
  - numpy>=1.24
  - psutil>=5.9,<8
  - rapidfuzz>=3,<5
  - ipykernel>=7,<8
  - ipywidgets>=8.1,<9
  - jupyterlab>=4.1,<5
  - nbconvert-core>=7.10,<8
  - papermill>=2.5,<3
  - pygments>=2.14,<3
  - py-spy>=0.4,<1
  - pip
  - pip:
      - --editable .
