"""Where Hydra finds an option: among the user's files, and then among ours."""

import pytest
from helpers import ROOT
from hydra import compose, initialize_config_dir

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
def test_a_users_file_wins_over_ours(addnorm, mine, finding):
    assert "ordering:\n  name: theirs\nnorm" in shown(addnorm, *finding, "ordering=parallel")
    assert "name: theirs" in shown(addnorm, *finding, "ordering=pre")
    assert "name: mhc\n  streams: 4" in shown(addnorm, *finding, "ordering=mhc")


def test_hydra_compose_finds_ours_behind_a_users_own_config(mine):
    (mine / "own.yaml").write_text("defaults: [config, _self_]\nhydra: {searchpath: ['pkg://blocks.configs']}\n")
    with initialize_config_dir(str(mine), version_base="1.3"):
        config = compose("own", ["experiment=compare", "ordering=parallel", "norm=rms1p", "logger=tensorboard"])
    assert (config.ordering.name, config.norm.name, config.logger.name) == ("theirs", "rms1p", "tensorboard")


def test_a_users_main_config_is_used_only_when_it_is_named(addnorm, mine):
    (mine / "config.yaml").write_text((ROOT / "configs/config.yaml").read_text().replace("seed: 0", "seed: 5"))
    assert "config.yaml would replace our main config" in addnorm("-cd", "mine").refused()
    assert "seed: 5" in shown(addnorm, "-cd", "mine", "-cn", "config")


def test_a_users_config_may_build_on_ours_and_have_its_own_search_path(addnorm, mine, tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/own.yaml").write_text(
        "defaults: [config, _self_]\nseed: 5\nhydra: {searchpath: ['file://mine']}\n"
    )
    output = shown(addnorm, "-cd", "top", "--config-na", "own", "ordering=parallel", "norm=rms1p")
    assert all(line in output for line in ("seed: 5", "name: theirs", "name: rms1p"))


def test_a_users_folder_may_be_the_config_path(addnorm, mine):
    (mine / "own.yaml").write_text("defaults: [config, _self_]\nseed: 5\n")
    output = shown(addnorm, "-cp", mine, "-cn", "own", "ordering=pre", "norm=rms1p")
    assert all(line in output for line in ("seed: 5", "name: theirs", "name: rms1p"))


def test_flags_may_stand_on_either_side_of_the_overrides(addnorm):
    assert "alpha" not in addnorm("--resolve", "~norm.alpha", "norm=dyt", "--cfg", "job").succeeded()


def test_the_shell_completes_an_option(addnorm, monkeypatch):
    monkeypatch.setenv("COMP_LINE", "addnorm experiment=compare ordering=m")
    assert "ordering=mhc" in addnorm("-sc", "query=bash").succeeded()


def test_a_search_path_that_is_no_list_is_named(addnorm):
    assert "takes a list" in addnorm("hydra.searchpath=mine").refused()
