"""GlaS from a MinIO server on loopback, against a finished run of `studies/glas.toml` from disk.

Usage: python benchmarks/glas_from_s3.py FOLDER_OF_THAT_RUN. It needs `minio` on the PATH.
"""

import os
import shutil
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from string import Template

import duckdb
from common import DATA, HERE, WORK, call, fresh_study, timed

from wsi_assets_tests.support.minio import Minio


def probabilities(study):
    with duckdb.connect(study / "results.duckdb", read_only=True) as database:
        rows = database.sql("SELECT fold, part, slide_id, class, probability FROM probabilities").fetchall()
    return {row[:-1]: row[-1] for row in rows}


from_disk = probabilities(Path(sys.argv[1]))
text = (HERE / "studies/glas.toml").read_text().replace("$data/glas/images", "s3://lab/glas")
study = fresh_study("glas_from_s3", Template(text).substitute(data=DATA) + '\n[compute]\nscratch = "scratch"\n')
shutil.rmtree(WORK / "minio", ignore_errors=True)
with closing(Minio(WORK / "minio")) as minio:
    minio.start()
    minio.files.mkdir("lab")
    minio.upload(DATA / "glas/images", "lab/glas")
    os.environ |= minio.environment
    seconds, _ = timed(lambda: call(study, "run", quietly=True))
    objects, times = len(minio.files.find("lab")), dict(Counter(minio.downloads.values()))
    print(f"First run: {seconds:.0f} s. Of {objects} objects, by how often each was downloaded: {times}.")

    minio.downloads.clear()
    shutil.rmtree(study / "scratch")
    seconds, _ = timed(lambda: call(study, "run", quietly=True))
    print(f"Second run, with the scratch emptied: {seconds:.0f} s, and {minio.downloads.total()} downloads.")

from_s3 = probabilities(study)
if from_s3.keys() != from_disk.keys():
    sys.exit("The two runs predict different slides.")
largest = max(abs(from_s3[row] - from_disk[row]) for row in from_disk)
print(f"The {len(from_disk)} probabilities differ from those from disk by {largest:g} at most.")
