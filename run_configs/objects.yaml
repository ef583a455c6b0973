# recordmill run run_configs/objects.yaml
job: objects
image_dir: ${WORK_DIR:-.}/outlined
annotations: ${WORK_DIR:-.}/outlined/instances.json
output_dir: ${WORK_DIR:-.}/detections
masks: true
train_size: 0.8
validation_size: 0.1
