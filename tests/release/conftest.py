import pytest

from tests.support.releases import FOLDER, RELEASES, listed


@pytest.fixture
def new_release(request):
    """The folder that `--record-release` names, or None."""
    version = request.config.getoption("--record-release")
    return version and FOLDER / version


@pytest.fixture
def assert_kept(new_release):
    """Takes today's names by kind, and fails if a release had one that is not among them."""

    def check(**names):
        for kind, today in names.items() if new_release else ():
            (new_release / f"{kind}.txt").write_text("".join(f"{n}\n" for n in sorted(set(today))))
        gone = [
            f"{release.name}/{kind}.txt: {name}"
            for release in RELEASES
            for kind, today in names.items()
            for name in sorted(listed(release, kind).difference(today))
        ]
        if gone:
            pytest.fail("\n".join(["These released names have gone:", *gone]), pytrace=False)

    return check
