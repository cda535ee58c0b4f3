"""A third-party metric on generated samples. It works with any recipe that has a sampler."""

import zlib

from runner.plugin import MetricSpec


class SampleSize(MetricSpec):
    def names(self, manifest):
        return "bytes", "checksum", "never"

    def build(self, manifest, assets, device):
        from runner.plugin import SampleMetric, Score

        class Metric(SampleMetric):
            def score(self, batch):
                return [
                    Score({"bytes": (len(data), 1), "checksum": (zlib.crc32(data), 1)}, {"caption": item.row["text"]})
                    for item in batch
                    for data in [item.sample.contents]
                ]

        return Metric()
