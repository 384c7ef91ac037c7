defaults:
  - /architecture: null
  - /logger: null
