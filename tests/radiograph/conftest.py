import numpy as np
import pytest
from PIL import Image

from analyzers.phantom.files import project_radiograph
from analyzers.protocol import Options


@pytest.fixture(scope="session")
def picture(phantom):
    """A small radiograph of the phantom. It spans black to white, so contrast stretching changes nothing."""
    small = np.asarray(Image.fromarray(project_radiograph(phantom)).resize((240, 216)))
    return np.interp(small, np.percentile(small, (1, 99)), (0, 1)).astype(np.float32)


@pytest.fixture(scope="session")
def lateral(phantom):
    thickness = (phantom.inspiration.hu[::-1] + 1000.0).sum(2)
    return np.asarray(Image.fromarray((thickness / thickness.max()).astype(np.float32)).resize((200, 240)))


@pytest.fixture(scope="session")
def knee():
    y, x = np.mgrid[-1:1:240j, -1:1:200j]
    bone = (np.abs(x) < 0.2 + 0.2 * np.exp(-20 * y**2)) & (np.abs(y) > 0.03)
    return (np.sqrt((0.36 - x**2).clip(0)) + 0.35 * bone).astype(np.float32)


@pytest.fixture(scope="session")
def options(tmp_path_factory):
    """A small PA-only model with random weights, which sees the middle of the picture."""
    from analyzers.models.card import Card, InputSpec
    from analyzers.models.inference import build_network
    from parenchyma.training.model_folder import write_model

    spec = InputSpec(kind="radiograph", shape=(64, 64), accepted_views=("PA",), margins=(0, 0.25, 0.125, 0))
    folder, card = (
        tmp_path_factory.mktemp("model"),
        Card(name="tiny", task="cf_ild", input=spec, basis="None."),
    )
    write_model(folder, card, build_network(spec).state_dict())
    return Options(device="cpu", models={"cf_ild": folder})
