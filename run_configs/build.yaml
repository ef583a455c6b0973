# recordmill run run_configs/build.yaml
job: build
inputs: ${WORK_DIR:-.}/spectra/*.npy
convert: ${WORK_DIR:-.}/mine.py:convert
output_dir: ${WORK_DIR:-.}/star-records
train_size: 0.8
validation_size: 0.1
group_by: star[0-9]+ # both spectra of a star go into one split
