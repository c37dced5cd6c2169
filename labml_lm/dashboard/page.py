"""The scripts and styles that labml-app's page takes from CDNs. They are fetched once, and then served from here."""

import hashlib
import http.client
import io
import re
import tarfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from ..storage import atomic, user_cache

_REGISTRY = "https://registry.npmjs.org"
_MAX_BYTES = 10**7


class Package(NamedTuple):
    name: str  # on npm
    version: str
    sha256: str
    entry: str  # the file that the page loads
    cdn: str  # the host that labml-app would get it from

    @property
    def path(self) -> Path:
        return user_cache() / "dashboard" / f"{self.name.rpartition('/')[2]}-{self.version}.tgz"

    @property
    def url(self) -> str:
        return f"{_REGISTRY}/{self.name}/-/{self.path.name}"

    def is_intact(self, archive: bytes) -> bool:
        return hashlib.sha256(archive).hexdigest() == self.sha256

    def is_at_hand(self) -> bool:
        return self.path.is_file() and self.is_intact(self.path.read_bytes())


PACKAGES = [
    Package(
        "bootstrap", "5.0.0-beta2", "e6f28b012d828d64cb809ebb9b713d7c43f289f841049cbedae3c15f12327168",
        "dist/css/bootstrap.min.css", "cdn.jsdelivr.net",
    ),
    Package(
        "d3", "6.7.0", "0f4883d05b20b1ec95ad57e38bd3df5e4856c6366cd3e6efb294fe7c695250a9", "dist/d3.min.js", "d3js.org"
    ),
    Package(
        "@fortawesome/fontawesome-free", "5.9.0", "4fb89e4ab5b0292e724a425c13416648619be8fd9589e42c975994ca54ec1598",
        "css/all.css", "cdnjs.cloudflare.com",
    ),
]  # fmt: skip


def fetch() -> None:
    """Download the packages that are not at hand."""
    for package in (package for package in PACKAGES if not package.is_at_hand()):
        try:
            with urllib.request.urlopen(package.url, timeout=10) as response:
                archive = response.read(_MAX_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"Cannot download {package.url}: {error}.") from None
        if not package.is_intact(archive):
            raise UserError(f"The download of {package.url} has the wrong checksum.")
        with atomic(package.path) as partial:
            partial.write_bytes(archive)


def what_is_missing() -> str | None:
    if not (urls := [package.url for package in PACKAGES if not package.is_at_hand()]):
        return None
    return (
        "The dashboard's scripts and styles are missing, so it cannot show its page. Start it once with an internet "
        f"connection. Or put these files into {PACKAGES[0].path.parent}, and start it again:\n" + "\n".join(urls)
    )


def local_files() -> dict[str, bytes]:
    """The files that the page needs, by their addresses on our server."""
    files = {}
    for package in PACKAGES:
        with tarfile.open(fileobj=io.BytesIO(package.path.read_bytes())) as archive:
            for member in archive:
                name = member.name.removeprefix("package/")
                if (name == package.entry or name.endswith(".woff2")) and (file := archive.extractfile(member)):
                    files[f"/packages/{package.name}/{name}"] = file.read()
    return files


def without_cdns(index: str) -> str:
    for package in PACKAGES:
        index = re.sub(f'https://{re.escape(package.cdn)}/[^"]*', f"/packages/{package.name}/{package.entry}", index)
    return index
