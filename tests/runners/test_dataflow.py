"""What can be checked of a Dataflow job without the service: its graph and its staged code."""

import importlib.metadata
import shutil
import site
import venv
import zipfile

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.portability.api import beam_runner_api_pb2 as model

import recordmill
from recordmill import storage
from recordmill.formats.arrays import Array
from recordmill.formats.arrays.hdf5 import Hdf5
from recordmill.formats.volumes import VolumeInfo
from recordmill.jobs.coordinates import counting
from recordmill.reading import listed_files
from recordmill.runners import cluster
from recordmill.runners.options import pipeline_options
from recordmill.storage import FileInfo
from tests.cases import CASES, make_inputs
from tests.helpers import JOBS, ROOT, run_process
from tests.test_install import OFFLINE, PIP, copy_source

DRY_RUN = [
    *("--runner=DataflowRunner", "--dry_run=True", "--project=dummy", "--region=us-central1"),
    "--temp_location=gs://dummy/temp",
]
REQUEST_LIMIT = 20e6

LOAD_EVERY_DOFN = """
import sys
from apache_beam.internal import pickler
from apache_beam.portability.api import beam_runner_api_pb2 as model
loaded = 0
for path in sys.argv[1:]:
    pipeline = model.Pipeline.FromString(open(path, "rb").read())
    for transform in pipeline.components.transforms.values():
        if transform.spec.urn == "beam:transform:pardo:v1":
            do_fn = model.ParDoPayload.FromString(transform.spec.payload).do_fn
            if do_fn.urn == "beam:dofn:pickled_python_info:v1":
                pickler.loads(do_fn.payload)
                loaded += 1
import recordmill
assert recordmill.__file__.startswith(sys.prefix), recordmill.__file__
from recordmill.engine.job import load_job
load_job("build")
print(loaded)
"""


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """Collects each job that a dry run builds. What it would stage goes to the folder `staged`."""
    built, run = [], beam.Pipeline.run
    (tmp_path / "staged").mkdir()

    def run_and_keep(pipeline, *arguments):
        result = run(pipeline, *arguments)
        built.append(result.job)
        for environment in result.job.proto_pipeline.components.environments.values():
            for artifact in environment.dependencies:
                source = model.ArtifactFilePayload.FromString(artifact.type_payload).path
                name = model.ArtifactStagingToRolePayload.FromString(artifact.role_payload)
                shutil.copy(source, tmp_path / "staged" / name.staged_name)
        return result

    monkeypatch.setattr(beam.Pipeline, "run", run_and_keep)
    return built


@pytest.mark.parametrize("source", ["installed package", "checkout"])
def test_every_dofn_loads_from_the_staged_code_alone(source, jobs, cli, tmp_path, caplog):
    make_inputs(tmp_path / "in")
    flags, cases = DRY_RUN, CASES
    if source == "checkout":
        cases = {case: CASES[case] for case in ("build", "pairs-auto")}
        flags = [*flags, f"--setup_file={copy_source(tmp_path / 'source', links=True)}/setup.py"]
    for case, command in cases.items():
        assert cli(*command("in", "out"), *flags, "--json").json["status"] == "dry run"
        (tmp_path / f"{case}.pb").write_bytes(jobs[-1].proto_pipeline.SerializeToString())
    assert f"{tmp_path}/out is a local path" in caplog.text

    (package,) = [
        file for file in (tmp_path / "staged").iterdir() if file.suffix in (".whl", ".gz")
    ]
    venv.create(prefix := tmp_path / "worker", symlinks=True)
    # The dependencies come from this environment. Its .pth files, and so the checkout, do not.
    (next(prefix.glob("lib/*/site-packages")) / "deps.pth").write_text(site.getsitepackages()[0])
    python = prefix / "bin/python"
    run_process("--python", python, "install", "--ignore-installed", *OFFLINE, package, command=PIP)
    graphs = list(tmp_path.glob("*.pb"))
    loaded = run_process("-I", "-c", LOAD_EVERY_DOFN, *graphs, command=[python], cwd=prefix)
    assert int(loaded.stdout) > 5 * len(cases)

    with open(next(prefix.glob("lib/*/site-packages/recordmill/cores.py")), "a") as module:
        module.write("# As in an image that was built from other code.\n")
    command = [python, "-I", "-c", LOAD_EVERY_DOFN]
    refusal = run_process(graphs[0], command=command, cwd=prefix, expect=1)
    assert "Build the workers' image again" in refusal.stderr


def many_volumes(monkeypatch, folder, count):
    """The files are imagined, since opening them would take the test minutes."""
    shape = (500, 500, 500)
    volumes = [f"v{number}:gs://bucket/volumes/{number}.h5:af" for number in range(count)]
    array = Array(
        Hdf5(path="", shape=shape, dtype=np.dtype("u1"), chunks=(64,) * 3, volume=None, linked=[]),
        "zyx",
    )

    def imagined(volume, *_):
        return VolumeInfo(volume, shape, (64, 64, 64), array, (FileInfo(volume.path, 1, 1),))

    monkeypatch.setattr(counting, "inspect_volume", imagined)
    imagine_files(monkeypatch, lambda _: [])
    return recordmill.CoordinatesConfig(
        partition_volumes=volumes,
        coordinate_output=folder / "c@99999",
        margin="0,0,0",
        max_voxels=10**15,
    )


def many_blocks(monkeypatch, folder, count):
    import h5py

    with h5py.File(folder / "vast.h5", "w") as file:
        file.create_dataset(
            "stack", (256 * round(count ** (1 / 3)),) * 3, "u8", chunks=(64, 64, 64)
        )
    return recordmill.PartitionsConfig(
        input_volume=f"{folder}/vast.h5:stack",
        output_volume=f"{folder}/af.h5:af",
        thresholds=[0.5],
        lom_radius=(9, 9, 9),
        id_whitelist=range(count),
        max_voxels=10**15,
        check_disk=False,
    )


def imagine_records(monkeypatch, folder, count):
    files = [FileInfo(f"{folder}/in/{number}.tfrecords", 1, 1) for number in range(count)]
    monkeypatch.setattr(listed_files, "find_records", lambda paths: listed_files.Found(files))
    return [file.path for file in files]


def many_record_files(monkeypatch, folder, count):
    return recordmill.IndexConfig(paths=imagine_records(monkeypatch, folder, count))


def imagine_files(monkeypatch, names):
    """`names` gives those in a folder."""

    def walk(folder, **_):
        # Files of one size would be compared, to find copies.
        sizes = enumerate(names(folder), 1000)
        return storage.Tree({name: FileInfo(f"{folder}/{name}", size, 1) for size, name in sizes})

    def stat(path, stat=storage.stat):
        return None if storage.is_url(path) else stat(path)

    monkeypatch.setattr(storage, "walk", walk)
    monkeypatch.setattr(storage, "stat", stat)


def many_pair_files(monkeypatch, folder, count):
    ends = (".jpg", "_mask.jpg")
    imagine_files(
        monkeypatch, lambda _: [f"{number}{end}" for number in range(count // 2) for end in ends]
    )
    return recordmill.PairsConfig(
        image_dir="gs://bucket/pairs", train_size=0.8, validation_size=0.1, output_dir=folder
    )


def many_boxes(monkeypatch, folder, count):
    names = [f"{number}.jpg" for number in range(count)]
    imagine_files(monkeypatch, lambda _: names)
    rows = "".join(f"{name},cell,1,1,5,5\n" for name in names)
    (folder / "boxes.csv").write_text(f"filename,class,xmin,ymin,xmax,ymax\n{rows}")
    return recordmill.ObjectsConfig(
        image_dir="gs://b/in", annotations=folder / "boxes.csv", output_dir=folder / "out"
    )


def many_protein_files(monkeypatch, folder, count):
    imagine_files(
        monkeypatch, lambda path: [f"p{at}A.{path.rpartition('/')[2]}" for at in range(count // 4)]
    )
    return recordmill.ProteinsConfig(data_dir="gs://bucket", output_dir=folder)


def many_images(monkeypatch, folder, count):
    imagine_files(monkeypatch, lambda _: [f"{number % 3}/{number}.png" for number in range(count)])
    return recordmill.PyramidsConfig(image_dir="gs://b/in", folder_labels=True, output_dir=folder)


def many_stacks(monkeypatch, folder, count):
    imagine_files(monkeypatch, lambda _: [f"{number}.tif" for number in range(count)])
    return recordmill.PatchesConfig(image_dir="gs://b/in", patch_size="8,8,8", output_dir=folder)


def many_spectra(monkeypatch, folder, count):
    imagine_files(monkeypatch, lambda _: [f"{number}.npy" for number in range(count)])
    table = list(range(count))
    return recordmill.BuildConfig(inputs="gs://b/in", convert=lambda _: table, output_dir=folder)


def many_models(monkeypatch, folder, count):
    np.save(folder / "grid.npy", np.zeros((count // 1000 + 3, 503), np.uint8))
    return recordmill.FaciesConfig(
        models=folder / "grid.npy", resolution=4, stride=1, output_dir=folder
    )


def many_slides(monkeypatch, folder, count):
    imagine_files(monkeypatch, lambda _: [f"{number}.svs" for number in range(count)])
    return recordmill.TilesConfig(slides="gs://b/in", tile_px=299, tile_um=302, output_dir=folder)


def many_shards(monkeypatch, folder, count):
    paths = imagine_records(monkeypatch, folder, count)
    return recordmill.RepackConfig(
        paths=paths, output=f"{folder}/x@9", shuffle=True, drop_duplicates=True
    )


VAST = {
    "repack": many_shards,
    "build": many_spectra,
    "tiles": many_slides,
    "pyramids": many_images,
    "facies": many_models,
    "proteins": many_protein_files,
    "patches": many_stacks,
    "pairs": many_pair_files,
    "objects": many_boxes,
    "coordinates": many_volumes,
    "partitions": many_blocks,
    "index": many_record_files,
}


@pytest.mark.parametrize("job", JOBS)
def test_the_graph_does_not_grow_with_the_inputs(job, jobs, monkeypatch, tmp_path):
    sizes = []
    for count in (1000, 30_000):
        (folder := tmp_path / str(count)).mkdir()
        recordmill.run(VAST[job](monkeypatch, folder, count), DRY_RUN)
        sizes.append(jobs[-1].proto_pipeline.ByteSize() + len(jobs[-1].json()))
    print(f"{job}: {sizes} bytes")
    assert sizes[1] < sizes[0] + 5000
    assert sizes[1] < REQUEST_LIMIT / 50


def test_the_profile(jobs, cli, tmp_path, monkeypatch):
    make_inputs(tmp_path / "in")
    job = "job: coordinates\npartition_volumes: b:in/b.h5:af\ncoordinate_output: c\nmargin: 0,0,0"
    (tmp_path / "job.yaml").write_text(job)
    for name, value in {
        "GCP_PROJECT": "dummy",
        "GCP_REGION": "us-central1",
        "GCS_BUCKET": "dummy",
    }.items():
        monkeypatch.setenv(name, value)
    profile = ROOT / "run_configs/runners/dataflow.yaml"
    assert "not submitted" in cli("run", "job.yaml", profile, "--dry_run=True").out
    assert jobs[0].options.get_all_options()["max_num_workers"] == 8


def test_the_staged_wheel_pins_this_machines_versions(tmp_path):
    with zipfile.ZipFile(cluster.build_wheel(str(tmp_path))) as wheel:
        metadata = wheel.read(f"recordmill-{recordmill.__version__}.dist-info/METADATA").decode()
    for name in ("apache-beam", "numpy", "isal"):
        assert f"Requires-Dist: {name}=={importlib.metadata.version(name)}\n" in metadata


@pytest.mark.parametrize(
    "flags",
    [
        ["--runner=DataflowRunner", "--sdk_container_image=registry.invalid/recordmill"],
        ["--runner=FlinkRunner", "--flink_master=127.0.0.1:1", "--environment_type=EXTERNAL"],
    ],
)
def test_an_image_of_ones_own_and_remote_paths_need_nothing(flags, tmp_path, caplog):
    options = pipeline_options(flags)
    cluster.prepare(options, ["gs://b/out", "s3://b/in"], str(tmp_path))
    assert not options.get_all_options()["extra_packages"]
    assert "local path" not in caplog.text


def test_the_dockerfile_has_the_pinned_beam():
    assert f"_sdk:{beam.__version__} AS beam" in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize(
    ("path", "words"), [("s3://b/in", "no AWS credentials"), ("/data/in", "is a local path")]
)
def test_paths_that_the_stock_workers_cannot_reach(path, words, tmp_path):
    options = pipeline_options(["--runner=DataflowRunner"])
    with pytest.raises(recordmill.UsageError, match=f"{path} .*{words}.*--sdk_container_image"):
        cluster.prepare(options, ["gs://b/out", path], str(tmp_path))


@pytest.mark.parametrize("location", ["gs://My Bucket/temp", "s3://dummy/temp", "/tmp"])
def test_a_wrong_temp_location_does_not_make_beam_create_a_bucket(location, tmp_path):
    options = pipeline_options(["--runner=DataflowRunner", f"--temp_location={location}"])
    with pytest.raises(recordmill.UsageError, match="--temp_location"):
        cluster.prepare(options, ["gs://dummy/out"], str(tmp_path))
