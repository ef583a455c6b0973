"""The steps of the tiles job."""

from dataclasses import dataclass

import apache_beam as beam

from recordmill.datasets.run import Run
from recordmill.schemas.tiles import TilesConfig
from recordmill.slides.cutting import cut_share, publish_slide
from recordmill.transforms.base import Collection, Transform


@dataclass
class CutSlides(Transform):
    """`(order, share)` pairs in. Publishes each slide; a receipt or a reject for each out."""

    config: TilesConfig
    run: Run

    def expand(self, shares: Collection) -> Collection:
        config, run = self.config.model_copy(update={"slides": ()}), self.run
        return (
            shares
            | "Cut"
            >> beam.MapTuple(lambda _, share: (share.slide.path, cut_share(share, config, run)))
            | beam.GroupByKey()
            | "Merge" >> beam.FlatMapTuple(lambda _, parts: publish_slide(parts, config, run))
        )
