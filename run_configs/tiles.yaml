# recordmill run run_configs/tiles.yaml
job: tiles
slides:
  - ${WORK_DIR:-.}/slides
output_dir: ${WORK_DIR:-.}/tiles
tile_px: 299
tile_um: 302
max_rejects: all # on a schedule, list bad slides and go on
keep_versions: 7 # old versions hold the tiles of slides that changed or left
