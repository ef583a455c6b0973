"""An update of a dataset in a bucket stores only its new shards."""

from recordmill.engine import kept_shards
from tests.cases import build
from tests.lab import Lab


def test_an_update_stores_only_the_new_shard(s3_bucket, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(kept_shards, "SMALL_SHARD_BYTES", 1)
    lab = Lab("build", cli, tmp_path)
    command = build(lab.folder, f"{s3_bucket.url}/out", "--compression=gzip", "--json")

    def stored_shards():
        stored = s3_bucket.snapshot("out/.recordmill/build/shards/")
        named = s3_bucket.snapshot("out/")
        shards = {data for name, data in named.items() if not name.startswith(".recordmill/")}
        return {name for name, data in stored.items() if data in shards}

    cli(*command)
    before = stored_shards()
    lab.add()
    assert cli(*command).json["records"] == 72
    assert len(stored_shards()) == len(before) + 1
    assert before < stored_shards()
    cli("verify", f"{s3_bucket.url}/out")
