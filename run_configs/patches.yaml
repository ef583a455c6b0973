job: patches
image_dir: stacks
mask_suffix: _mask.tif
output_dir: patches
patch_size: 16,32,32
train_size: 0.7
validation_size: 0.15
class_names: background,cell,nucleus
