# recordmill run run_configs/pairs.yaml
job: pairs
image_dir: ${WORK_DIR:-.}/micrographs
mask_suffix: _mask.png
output_dir: ${WORK_DIR:-.}/cells
train_size: 0.8
validation_size: 0.1
group_by: patient[0-9]+
keep_versions: 7 # older ones are deleted after each run
max_shrink: 5%
class_ids: {0: 0, 120-135: 1, 250-255: 2} # put colours in quotes: "#3c1098": 0
