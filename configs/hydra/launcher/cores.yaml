# joblib with one job a core. An option of its own, because other launchers would reject these keys.
defaults:
  - joblib

n_jobs: -1
batch_size: 1
