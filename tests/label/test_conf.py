import pytest

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label.conf import parse_conf, wrapped_app
from monai_ddp_ext.options import Options

MODELS = ["spleen", "Unet-v1.2", "mode"]


@pytest.mark.parametrize("value", ["true", "True", "TRUE", " true ", "yes", "1", "on", True])
def test_ways_to_say_true(value):
    assert parse_conf({"ddp_ext": value}, MODELS).enabled("spleen")


@pytest.mark.parametrize("value", ["false", "False", " FALSE\r", "no", "0", "off", False])
def test_ways_to_say_false(value):
    assert not parse_conf({"ddp_ext": value}, MODELS).enabled("spleen")


def test_defaults_and_other_keys():
    conf = parse_conf({"models": "all", "deepedit_ext": "x"}, MODELS)
    assert conf.enabled("spleen")
    assert conf.options("spleen") == Options(cases="skip")


@pytest.mark.parametrize("models", [MODELS, None])
def test_a_models_own_keys_win(models):
    conf = parse_conf(
        {
            "ddp_ext.unet-V1.2.workers": " 3",
            "DDP-EXT.Workers ": "2",
            "ddp_ext.max-restarts": "0",
            "ddp_ext.spleen.mode": "Find-Unused",
            "ddp_ext.hang_timeout": "1.5",
            "ddp_ext": "false",
            "ddp_ext.Unet-v1.2": "true",
        },
        models,
    )
    assert conf.options("Unet-v1.2") == Options(workers=3, max_restarts=0, hang_timeout=1.5, cases="skip")
    assert conf.options("spleen") == Options(
        workers=2, max_restarts=0, hang_timeout=1.5, mode="find_unused", cases="skip"
    )
    assert (conf.enabled("Unet-v1.2"), conf.enabled("spleen")) == (True, False)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("ddp_ext.wokers", "2", "Did you mean 'ddp_ext.workers'?"),
        ("ddp_ext.splen.workers", "2", "Did you mean 'ddp_ext.spleen.workers'?"),
        ("ddp_ext.spleen.stor", "off", "Did you mean 'ddp_ext.spleen.store'?"),
        ("ddp_ext.splen", "false", "Did you mean 'ddp_ext.spleen'?"),
        ("ddp_ext_workers", "2", "Did you mean 'ddp_ext.workers'?"),
        ("ddpext.workers", "2", "Did you mean 'ddp_ext.workers'?"),
        ("dpp_ext", "true", "Did you mean 'ddp_ext'?"),
        ("ddp_ext", "ture", "Did you mean 'true'?"),
        ("ddp_ext.spleen.store", "repiar", "ddp_ext.spleen.store cannot be 'repiar'. Did you mean 'repair'?"),
        ("ddp_ext.workers", "0", "a whole number from 1"),
        ("ddp_ext.workers", "1.5", "a whole number from 1"),
        ("ddp_ext.max_restarts", "-1", "0 or more"),
        ("ddp_ext.hang_timeout", "nan", "a number of seconds"),
    ],
)
def test_a_mistake_is_refused_with_the_right_spelling(key, value, message):
    with pytest.raises(UsageError) as refusal:
        parse_conf({key: value}, MODELS)
    assert message in str(refusal.value)


def test_the_wrapped_app():
    assert wrapped_app({"DDP_EXT.App": " My Apps/x "}) == "My Apps/x"
    with pytest.raises(UsageError, match="which app to run"):
        wrapped_app({})
    with pytest.raises(UsageError, match=r"Did you mean 'ddp_ext\.app'"):
        wrapped_app({"ddp_ext.ap": "radiology"})
