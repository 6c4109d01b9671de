from pipeline.project.config import Params
from pipeline.project.defaults import select_changed_params


def test_select_changed_params_knows_the_default_of_every_key():
    assert select_changed_params(Params().model_dump(), ()) == {}


def test_select_changed_params_returns_changed_and_unknown_keys_except_the_excluded():
    values = {"seed": 1, "model": {"method": "tim", "fce": False, "options": {"steps": 3}}}
    assert select_changed_params(values, ("model.method",)) == {"seed": 1, "model.options.steps": 3}
