"""One bucket of the tests' MinIO, as seen without zero2hf."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.minio import Relay


@dataclass
class Bucket:
    name: str
    s3: object  # an s3fs that goes straight to the server
    relay: Relay  # which zero2hf goes through

    def url(self, key=""):
        return f"s3://{self.name}/{key}".rstrip("/")

    def upload(self, folder, key):
        """Returns the folder's URL."""
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        self.s3.pipe({self.url(f"{key}/{path.relative_to(folder)}"): path.read_bytes() for path in files})
        return self.url(key)

    def versions(self, key):
        """The ETag of each object under `key`, by one request."""
        page = self.s3.call_s3("list_objects_v2", Bucket=self.name, Prefix=f"{key}/")
        assert not page["IsTruncated"]
        return {each["Key"].removeprefix(f"{key}/"): each["ETag"] for each in page.get("Contents", ())}

    def read(self, key):
        return self.s3.cat_file(self.url(key), max_concurrency=1)

    def files(self, key):
        """The content of each object under `key`, hidden ones too."""
        return {name: self.read(f"{key}/{name}") for name in self.versions(key)}

    def download(self, key, folder):
        for name, data in self.files(key).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        return Path(folder)

    def unfinished_uploads(self):
        """Without a prefix, MinIO lists those of all its buckets."""
        keys = {each["Key"] for each in self.s3.list_multipart_uploads(self.name)}
        return [
            key for key in keys if "Uploads" in self.s3.call_s3("list_multipart_uploads", Bucket=self.name, Prefix=key)
        ]
