"""A run on gs://, against an emulator on loopback, in a network namespace that reaches nothing else."""

import subprocess
import sys

import pytest
import toy

PORT = 9023  # The namespace has its own ports.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
SCRIPT = f"""if True:
    import fsspec, subprocess, sys
    from etils import epath
    from gcp_storage_emulator.handlers import objects
    plain_download = objects.download
    def download(request, response, storage, *more, **named):  # TensorStore needs a header that it leaves out.
        plain_download(request, response, storage, *more, **named)
        if response.status < 300:
            stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = stored["generation"]
    objects.download = download
    from gcp_storage_emulator import server as emulator
    server = emulator.create_server("127.0.0.1", {PORT}, in_memory=True, default_bucket="bucket")
    server.start()
    def run(*flags, cache):
        command = ["env", f"XDG_CACHE_HOME={{sys.argv[1]}}/{{cache}}", sys.executable, "-m", "transformer", *flags]
        subprocess.run(command, check=True, timeout=120)
    try:
        run(*sys.argv[2:], "--config.train.steps=13", "--config.data.test=", cache="one host")
        epath.Path("gs://bucket/run/checkpoints/13/progress/metadata").write_text("")
        run(*sys.argv[2:], cache="another host")
        run("score", "--workdir=gs://bucket/run", cache="a third host")
        fsspec.filesystem("gcs").get("bucket/run", sys.argv[1] + "/run", recursive=True)
    finally:
        server.stop()
"""


@pytest.mark.full
def test_a_run_and_its_data_in_a_bucket(corpus, unbroken, tmp_path):
    pytest.importorskip("gcp_storage_emulator")
    if sys.platform != "linux" or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace, and iproute2")
    address = f"http://127.0.0.1:{PORT}"
    emulator = {"STORAGE_EMULATOR_HOST": address, "TENSORSTORE_GCS_HTTP_URL": address, "EPATH_USE_TF": "0"}
    no_credentials = {
        "FSSPEC_GCS_TOKEN": "anon",
        "GCE_METADATA_ROOT": f"127.0.0.1:{PORT}",
        "GCE_METADATA_HOST": f"127.0.0.1:{PORT}",
        "HOME": str(tmp_path),
    }
    flags = toy.train_flags(corpus, "gs://bucket/run", {"data.cache_dir": "gs://bucket/cache"})
    result = toy.finish(
        toy.launch([tmp_path, *flags], before=ISOLATED, program=("-c", SCRIPT), **emulator, **no_credentials)
    )
    assert result.code == 0
    assert result.err.count("Training the vocabulary") == 1
    assert "checkpoints/13 is damaged" in result.err
    assert "Resuming from step 12" in result.err
    toy.assert_same_run(tmp_path / "run", unbroken)
