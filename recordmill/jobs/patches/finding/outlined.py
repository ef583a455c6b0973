"""The sources whose masks are drawn from a labelling tool's outlines."""

from recordmill import storage
from recordmill.dataset.parent import Parent
from recordmill.engine.result import Result
from recordmill.engine.split_outputs import split_destination
from recordmill.errors import InputError
from recordmill.formats import arrays
from recordmill.formats.files import stat_input
from recordmill.jobs.annotated.finding import find_annotated, images_in
from recordmill.jobs.patches.finding.inputs import Found, source_input
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.volumes import Volume


def find_outlined(config: PatchesConfig, result: Result) -> Found:
    if config.image_dir:
        folder = config.image_dir
        wanted = [config.image_suffix] if config.image_suffix else arrays.SUFFIXES
        images = images_in(folder, wanted, config.image_glob, result)
    else:
        folder, name = storage.split(config.image[0].path)
        images = {name: stat_input(config.image[0].path, or_folder=True)}
    parent, lender = (
        Parent(split_destination(each or config.output_dir, config, ()))
        for each in (None, config.settings_from)
    )
    annotated = find_annotated(images, folder, config, parent, result, classes_of=lender)
    sources = []
    for each in annotated.inputs:
        image, *own_files = each.files
        volumes = config.image or [Volume(path=image.path, dataset=config.image_dataset or "")]
        try:
            source = source_input(each.name, volumes, None, {image.path: image}, **each.row or {})
        except InputError as error:
            result.reject(each.name, error.reject)
        else:
            sources.append(source._replace(files=(*source.files, *own_files)))
    config = annotated.for_masks(config)
    found = Found(config, sources, annotated.listing.files)
    found.layout, found.memo = annotated.layout, annotated.classes.memo
    return found
