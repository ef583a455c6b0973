# recordmill run run_configs/repack.yaml
job: repack
paths: [tiles]
output: mixed/train@4
shuffle: true
