import shutil

import pytest

from tests.support.deployed import images
from tests.support.deployed.compose import config
from tests.support.deployed.networks import Network
from tests.support.engines import MODEL


@pytest.fixture(scope="package", autouse=True)
def built():
    """The names of the images, built as Compose would."""
    images.assemble_bases()
    services = [each for each in config()["services"].values() if "build" in each]
    for each in services:
        images.build(each["build"]["dockerfile"], each["image"], each["build"]["context"])
    yield (names := [each["image"] for each in services])
    images.buildah("rm", "--all")
    images.buildah("rmi", *names)


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """A folder with the model where Compose and the chart look for it, as no hub can be reached."""
    from huggingface_hub import constants

    folder, name = tmp_path_factory.mktemp("models"), f"models--{MODEL.replace('/', '--')}"
    shutil.copytree(f"{constants.HF_HUB_CACHE}/{name}", folder / "hub" / name)
    (folder / "huggingface").symlink_to(".")
    return folder
