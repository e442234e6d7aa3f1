import logging
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from pipeline.report import pictures
from pipeline.settings.groups import Groups
from pipeline.tracking import relocation, store
from pipeline.tracking.store import ENVIRONMENT
from pipeline.training import build

os.environ |= ENVIRONMENT | {"SDL_VIDEODRIVER": "dummy", "PLAYER_PYTHON": sys.executable}
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(name, None)
# Commands that the tests start must find the toy environments and the examples.
HERE = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE), str(HERE.parent / "examples")])

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    phases=[Phase.generate],  # Shrinking a seed takes minutes and tells nothing.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def composed_once():
    """No test edits `conf/`, so each set of its choices is composed once."""
    original, composed = Groups.__init__, {}

    def share(groups, config_dir=None, snapshot=None):
        original(groups, config_dir, snapshot)
        if config_dir is None and snapshot is None:
            groups._composed = composed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Groups, "__init__", share)
        yield


@pytest.fixture(autouse=True, scope="session")
def one_blank_store(tmp_path_factory):
    """MLflow takes seconds to make its tables, so each new store is a copy of the first."""
    blank, create = tmp_path_factory.mktemp("blank") / store.STORE, store._create

    def copy(file):
        if not blank.exists():
            create(blank)
        shutil.copyfile(blank, file)
        roots = ((each.parent / relocation.ARTIFACTS).as_uri() for each in (blank, file))
        with relocation._opened(file) as database:
            relocation._readdress(database, *roots)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_create", copy)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_trial_export_of_built_in_networks():
    """It would take a tenth of the tests' time, and `test_export.py` covers those networks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "to_onnx", lambda policy: None)
        yield


@pytest.fixture(autouse=True)
def no_learning_curve(request, monkeypatch):
    """Drawing it takes longer than most of these runs train. Commands in a process still do."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(pictures, "draw_learning_curve", lambda _, __, path: path.touch())


@pytest.fixture
def said(caplog, monkeypatch):
    """What the user is told."""
    logger = logging.getLogger("pipeline")
    monkeypatch.setattr(logger, "propagate", False)  # Or the root would record it again.
    logger.addHandler(caplog.handler)
    logger.setLevel(logging.INFO)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def shared_data():
    folder = HERE.parent.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.add_argument("--headless")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if sys.platform != "win32" and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as made:
        screen = {"width": 1280, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        made.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        yield made
