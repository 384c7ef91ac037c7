"""Where Hydra finds an option: among the first release's files, then the user's, then those added since."""

import shutil

import pandas as pd
import pytest
from helpers import HERE, ROOT, settings_for

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine/ordering").mkdir(parents=True)
    for name in "parallel", "pre":
        (tmp_path / f"mine/ordering/{name}.yaml").write_text("name: theirs\n")
    return tmp_path / "mine"


def shown(addnorm, *arguments):
    return addnorm(*arguments, "--cfg", "job").succeeded()


@pytest.mark.parametrize("finding", [["--config-dir", "mine"], ["hydra.searchpath=[file://mine]"]], ids=["dir", "path"])
def test_a_users_file_wins_over_an_added_option(addnorm, mine, finding):
    assert "ordering:\n  name: theirs\nnorm" in shown(addnorm, *finding, "ordering=parallel")
    assert "name: pre" in shown(addnorm, *finding, "ordering=pre")  # As it was released.
    assert "name: mhc\n  streams: 4" in shown(addnorm, *finding, "ordering=mhc")


def test_a_users_file_wins_in_hydra_compose(mine):
    (mine / "ordering/parallel.yaml").write_text("name: sandwich\n")
    path = f"hydra.searchpath=[file://{mine},pkg://blocks.added_configs]"
    settings = settings_for(path, "experiment=compare", "ordering=parallel", "logger=tensorboard")
    assert (settings.ordering.name, settings.compare.seeds, settings.logger["name"]) == ("sandwich", 5, "tensorboard")


def test_a_users_config_may_build_on_ours_and_have_its_own_search_path(addnorm, mine, tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/own.yaml").write_text(
        "defaults: [config, _self_]\nseed: 5\nhydra: {searchpath: ['file://mine']}\n"
    )
    output = shown(addnorm, "-cd", "top", "--config-na", "own", "ordering=parallel", "norm=rms1p")
    assert all(line in output for line in ("seed: 5", "name: theirs", "name: rms1p"))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["-cd", "mine"], ["-cp", "{}/mine"]], ids=["dir", "path"])
@pytest.mark.parametrize("release", [1, 2])
@pytest.mark.filterwarnings("default")
def test_a_users_copy_of_a_releases_config(addnorm, tmp_path, flags, release):
    shutil.copytree(ROOT / "configs", tmp_path / "mine")
    config = (ROOT / f"tests/stored/config{release}.yaml").read_text()
    (tmp_path / "mine/own.yaml").write_text(config.replace("seed: 0", "seed: 5"))
    addnorm(*(flag.format(tmp_path) for flag in flags), "-cn", "own", *HERE, "norm=layer,rms1p").succeeded()
    assert list(pd.read_csv("sweep/runs.csv").seed) == [5, 5]


def test_flags_may_stand_on_either_side_of_the_overrides(addnorm):
    assert "alpha" not in addnorm("--resolve", "~norm.alpha", "norm=dyt", "--cfg", "job").succeeded()


def test_the_shell_completes_an_added_option(addnorm, monkeypatch):
    monkeypatch.setenv("COMP_LINE", "addnorm experiment=compare ordering=m")
    assert "ordering=mhc" in addnorm("-sc", "query=bash").succeeded()


def test_a_search_path_that_is_no_list_is_named(addnorm):
    assert "takes a list" in addnorm("hydra.searchpath=mine").refused()
