# recordmill run run_configs/build.yaml
job: build
inputs: ${INPUTS:-spectra/*.npy}
convert: ${CONVERT:-mine.py:convert}
output_dir: spectra-records
train_size: 0.8
validation_size: 0.1
group_by: star[0-9]+ # both spectra of a star go into one split
