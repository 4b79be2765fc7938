"""Download a step with s3fs, then convert it from the disk.

usage: download_first.py URL FOLDER OUTPUT_DIR
"""

import subprocess
import sys

import s3fs

if __name__ == "__main__":
    url, folder, output = sys.argv[1:]
    s3fs.S3FileSystem().get(f"{url}/", folder, recursive=True)
    sys.exit(subprocess.call([sys.executable, "-m", "zero2hf", folder, output]))
