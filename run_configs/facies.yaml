# recordmill run run_configs/facies.yaml
job: facies
models: ${WORK_DIR:-.}/channels.gslib
parameters: ${WORK_DIR:-.}/channels.csv
output_dir: ${WORK_DIR:-.}/facies
train_size: 0.9
