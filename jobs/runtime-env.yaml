# For `ray job submit --working-dir .`: the driver and the workers import objdisc from the uploaded working directory.
env_vars:
  PYTHONPATH: lib
# Ray refuses an upload over 100 MiB. Without the leading slash, `data` and `report` would match the package's own too.
excludes: [/benchmarks/, /data/, /docs/, /report/, /runbooks/, /runs/, /submission.zip, /tests/]
